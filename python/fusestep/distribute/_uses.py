"""Private: reads from a function's bytecode how far it can look into each thing that it names.

Code that only ever says `x.a.b` depends on that attribute. Whatever else it does with `x`, such as passing it
on, comparing it or formatting it, may read all of it. So does any instruction that is not known here.
"""

import dis
import functools
import sys
import types
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple, TypeAlias

# The attributes that are read, each with its own use. None stands for the whole object.
Use: TypeAlias = "dict[str, Use] | None"
# Attributes in a row, of which the last is used whole.
_Path = tuple[str, ...]

CALLED: Use = {"__call__": None}

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
_ARGUMENT_STARTS = ("LOAD", "PUSH_NULL", "BUILD", "PRECALL", "CALL")
# A call has a slot for `self`, which before Python 3.13 lay below the function.
_SLOT_IS_ABOVE = sys.version_info >= (3, 13)
# With these, code reaches variables that it does not name.
_BLIND_BUILTINS = ("globals", "locals", "eval", "exec", "__import__")
_BLIND_ATTRIBUTES = ("import_module", "__globals__", "__self__", "f_globals", "f_locals")


class Uses(NamedTuple):
    """Of one function, with the functions that are nested in it."""

    globals: dict[str, Use]
    variables: dict[str, Use]  # arguments, locals and the closure
    imports: dict[str, Use]  # by the module's name, which may be relative
    blind_spots: tuple[str, ...]
    asks_for_a_class: bool

    def blind_spot(self, defined: Container[str]) -> str | None:
        """How it reaches what it does not name, if it does. A `defined` global hides a builtin."""
        return next((x for x in self.blind_spots if x not in _BLIND_BUILTINS or x not in defined), None)


def _is_called(instructions: Sequence[dis.Instruction], start: int) -> bool:
    """Whether the value on top of the stack before `start` is the function of a call, and not an argument."""
    load = instructions[start - 1]
    if _SLOT_IS_ABOVE and load.opname == "LOAD_GLOBAL" and dis.stack_effect(load.opcode, load.arg) > 1:
        return True
    if not instructions[start].opname.startswith(_ARGUMENT_STARTS):
        return False
    depth = 0
    for at in range(start, len(instructions)):
        instruction = instructions[at]
        depth += dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        if instruction.opname in ("PRECALL", "KW_NAMES"):
            continue
        if depth <= 0:
            return instruction.opname in _CALLS and depth == (0 if _SLOT_IS_ABOVE else -1)
    return False


def _path_from(instructions: Sequence[dis.Instruction], at: int) -> _Path:
    """What the instructions from `at` on do with the value that has just been loaded."""
    instruction = instructions[at]
    if instruction.opname in ("STORE_ATTR", "LOAD_SUPER_ATTR"):
        return (instruction.argval,)
    if instruction.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
        return ("__call__",) if _is_called(instructions, at) else ()
    is_method = dis.stack_effect(instruction.opcode, instruction.arg) > 0
    return (instruction.argval, *(("__call__",) if is_method else _path_from(instructions, at + 1)))


def _merged(paths: Iterable[_Path]) -> Use:
    rests = defaultdict(list)
    for path in paths:
        if not path:
            return None
        rests[path[0]].append(path[1:])
    return {name: _merged(rest) for name, rest in rests.items()}


class _Reader:
    def __init__(self) -> None:
        self.globals: defaultdict[str, list[_Path]] = defaultdict(list)
        self.variables: defaultdict[str, list[_Path]] = defaultdict(list)
        # A module, the path to what is taken from it, and the variable that gets that, if it is a local one.
        self.imports: list[tuple[str, _Path, str | None]] = []
        self.names: dict[str, None] = {}
        self.calls_vars_alone = False

    def read(self, code: types.CodeType) -> None:
        instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
        self.names |= dict.fromkeys(code.co_names)
        for at, instruction in enumerate(instructions):
            if instruction.opname == "IMPORT_NAME":
                self._read_import(instructions, at)
            elif "LOAD" in instruction.opname:
                self._read_load(code, instructions, at)
        for nested in code.co_consts:
            if isinstance(nested, types.CodeType):
                self.read(nested)

    def _read_load(self, code: types.CodeType, instructions: Sequence[dis.Instruction], at: int) -> None:
        opname, operand = instructions[at].opname, instructions[at].argval
        if opname in _GLOBAL_LOADS:
            self.globals[operand].append(_path_from(instructions, at + 1))
            self.calls_vars_alone |= operand == "vars" and instructions[at + 1].opname in ("PRECALL", "CALL")
        elif opname.endswith("DEREF"):
            self.variables[operand].append(_path_from(instructions, at + 1))
        elif "LOAD_FAST" in opname:
            # It may name two locals at once, or pass a cell to a nested function, which is read by itself.
            *below, top = operand if isinstance(operand, tuple) else (operand,)
            paths = [(name, ()) for name in below if opname.startswith("LOAD")]
            for name, path in (*paths, (top, _path_from(instructions, at + 1))):
                if name not in code.co_cellvars + code.co_freevars:
                    self.variables[name].append(path)

    def _read_import(self, instructions: Sequence[dis.Instruction], at: int) -> None:
        level, taken, name = (x.argval for x in instructions[at - 2 : at + 1])
        module = "." * level + name if taken else name.partition(".")[0]
        path: _Path = ()
        remaining = len(taken or [name])
        for instruction in instructions[at + 1 :]:
            if instruction.opname == "IMPORT_FROM":
                path = (*(() if taken else path), instruction.argval)
            elif instruction.opname.startswith("STORE"):
                is_local = instruction.opname in ("STORE_FAST", "STORE_DEREF")
                self.imports.append((module, path, instruction.argval if is_local else None))
                if not (remaining := remaining - 1):
                    return

    def blind_spots(self) -> tuple[str, ...]:
        found = [name for name in _BLIND_BUILTINS if name in self.globals]
        found += [name for name in _BLIND_ATTRIBUTES if name in self.names]
        found += ["vars()"] * self.calls_vars_alone
        found += ["sys.modules"] * ("sys" in self.names and "modules" in self.names)
        return tuple(found)


@functools.lru_cache(4096)
def uses_in(code: types.CodeType) -> Uses:
    reader = _Reader()
    reader.read(code)
    if "super" in reader.globals and code.co_argcount:
        # It takes the first argument without loading it, and any name here may be what it is asked for.
        reader.variables[code.co_varnames[0]] += [(name,) for name in reader.names]
    imports: defaultdict[str, list[_Path]] = defaultdict(list)
    for module, path, variable in reader.imports:
        imports[module] += [path + rest for rest in (reader.variables[variable] if variable else [()])]

    def merged(paths: dict[str, list[_Path]]) -> dict[str, Use]:
        return {name: _merged(each) for name, each in paths.items()}

    return Uses(
        merged(reader.globals),
        merged(reader.variables),
        merged(imports),
        reader.blind_spots(),
        asks_for_a_class="type" in reader.globals or "__class__" in reader.names,
    )
