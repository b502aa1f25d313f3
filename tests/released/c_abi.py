"""The C ABI as lines of text, and the changes that would break a program built against such lines."""

import re
from pathlib import Path

import cffi

INCLUDE = Path(__file__).parents[2] / "csrc" / "include"


def headers():
    return "".join((INCLUDE / name).read_text() for name in ("fusestep.h", "fusestep_cuda.h"))


def _kind(ctype):
    return ctype.cname if ctype.kind == "function" else ctype.kind


def describe(source):
    """Offsets are the same on x86-64 and AArch64."""
    source = re.sub(r"#ifdef __cplusplus.*?#endif|/\*.*?\*/", "", source, flags=re.DOTALL)
    # cffi is not shown these, and a pragma may change every offset.
    directives = re.findall(r"^# *((?:define (?!FUSESTEP_API)\w+\S* +\S|pragma).*?) *$", source, re.MULTILINE)
    source = re.sub(r"^#.*$", "", source, flags=re.MULTILINE)
    ffi = cffi.FFI()
    ffi.cdef(source.replace("FUSESTEP_API", ""))
    typedefs, structs, _ = ffi.list_types()

    lines = [*directives, *(f"typedef {name}: {_kind(ffi.typeof(name))}" for name in typedefs)]
    for name in re.findall(r"enum (\w+) {", source):
        constants = ffi.typeof(f"enum {name}").relements
        lines += [f"enum {name}.{key} = {constants[key]}" for key in sorted(constants, key=constants.get)]
    for name in structs:
        struct = ffi.typeof(f"struct {name}")
        lines += [f"field {name}.{key} at {field.offset}: {field.type.cname}" for key, field in struct.fields]
        # cffi's types lose `const`, without which a caller's constant data no longer compiles.
        body = re.search(rf"struct {name} {{(.*?)}}", source, re.DOTALL)[1]
        lines += [
            f"const {name}.{key}: {kind.strip()}" for kind, key in re.findall(r"(const [^;]*?)(\w+);", body)
        ]
        lines.append(f"sizeof {name} = {ffi.sizeof(struct)}")
    for result, name, parameters in re.findall(r"FUSESTEP_API ([^(]*?)(\w+)\(([^;]*)\);", source):
        # Unlike cffi's types, this keeps `const`.
        types = [re.sub(r" ?(?<=[ *])\w+$", "", " ".join(each.split())) for each in parameters.split(",")]
        lines.append(f"function {name}({', '.join(types)}): {result.strip()}")
    return lines


def function_names(source):
    return re.findall(r"^FUSESTEP_API [^(]*?(\w+)\(", source, re.MULTILINE)


def breaks(released, current):
    found = [f"gone or changed: {line}" for line in released if line not in current and "sizeof" not in line]
    found += [
        f"may move fields: {line}" for line in current if line.startswith("pragma") and line not in released
    ]
    sizes = {name: int(size) for name, size in re.findall(r"sizeof (\w+) = (\d+)", "\n".join(released))}
    for line in current:
        field = re.match(r"field (\w+)\.\w+ at (\d+)", line)
        # An older program's `size` covers its padding, which may hold anything.
        if field and line not in released and int(field[2]) < sizes.get(field[1], 0):
            found.append(f"lies within the released struct: {line}")
    return found
