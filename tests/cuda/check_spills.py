"""Compiles the CUDA library for every architecture that it ships for, and fails if a usual kernel spills.

A spill puts registers in device memory, whose bandwidth is all that these kernels are short of. Only the
general kernels, which take every rare dtype and layout, may spill.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build/check-cuda"
OBJECTS = [f"csrc/cuda/{name}.o" for name in ("common_kernels", "chunk_kernels_f32", "row_kernels")]
MAY_SPILL = ("update", "cast")
ENTRY = re.compile(
    r"Compiling entry function '(\w+)' for '(\w+)'\n.*Function properties for \1\n"
    r".* (\d+) bytes spill stores, (\d+) bytes spill loads\n.*Used (\d+) registers"
)


def main():
    subprocess.run(
        ["meson", "setup", "--wipe", BUILD, "-Dcuda=enabled"], cwd=ROOT, check=True, stdout=subprocess.DEVNULL
    )
    verbose = os.environ | {"NVCC_APPEND_FLAGS": "-Xptxas=-v"}
    report = subprocess.check_output(["ninja", "-C", BUILD, *OBJECTS], env=verbose, text=True)
    entries = ENTRY.findall(report)
    if not entries or len(entries) != report.count("Compiling entry function"):
        return f"ptxas's report is not in the form that this check reads:\n{report}"
    names = subprocess.check_output(["c++filt", *(entry[0] for entry in entries)], text=True).splitlines()
    spills = [
        f"{name} for {architecture}: {registers} registers, {stored} bytes spilled"
        for name, (_, architecture, stored, loaded, registers) in zip(names, entries, strict=True)
        if int(stored) + int(loaded) and name.partition("(")[0] not in MAY_SPILL
    ]
    architectures = ", ".join(sorted({entry[1] for entry in entries}))
    print(f"{len(entries)} kernels for {architectures}; {len(spills)} of the usual ones spill")
    return "\n".join(spills) or 0


if __name__ == "__main__":
    sys.exit(main())
