"""Build step: turns the C headers into a cffi module, so that an import parses nothing."""

import re
import sys
from pathlib import Path

import cffi

# An inline function's body ends on the line where it opens, or else with a brace that starts a line.
_INLINE_FUNCTION = r"^FS_INLINE [^{]*\{(?:[^\n]*\}$|.*?^\})"


def declarations(header: str) -> str:
    without_cplusplus = re.sub(r"#ifdef __cplusplus.*?#endif", "", header, flags=re.DOTALL)
    without_functions = re.sub(_INLINE_FUNCTION, "", without_cplusplus, flags=re.DOTALL | re.MULTILINE)
    return re.sub(r"^#.*$|FUSESTEP_API", "", without_functions, flags=re.MULTILINE)


if __name__ == "__main__":
    *headers, output = sys.argv[1:]
    ffi = cffi.FFI()
    ffi.cdef("".join(declarations(Path(header).read_text()) for header in headers))
    ffi.set_source("fusestep.kernels._ffi", None)
    ffi.emit_python_code(output)
