"""Private: compiles functions at their first use, and keeps them in Numba's cache on disk."""

import ctypes
import functools
import hashlib
import os
import pickle
import threading
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numba
from numba.core.registry import cpu_target

F = TypeVar("F", bound=Callable[..., Any])

# Nothing here allocates or raises, and division is IEEE's.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "fastmath": False}

# A fork waits for this, or the child would inherit the compiler's own lock from a thread that it lacks.
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Compiled(NamedTuple):
    """A C function of 64-bit integers, with no result. `call` releases the GIL."""

    address: int
    call: Callable[..., None]
    owner: Any


def helper(function: F) -> F:
    """Marks a function that only compiled code calls."""
    jit: Any = numba.njit
    return cast(F, jit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function))


@functools.cache
def processor() -> tuple[str, str, str]:
    """The triple, name and features of what Numba compiles for."""
    target: Any = cpu_target
    return cast(tuple[str, str, str], target.target_context.codegen().magic_tuple())


@functools.cache
def _fingerprint() -> str:
    folder = Path(__file__).parent
    digest = hashlib.sha256(repr(processor()).encode())
    for source in [*sorted(folder.glob("*.py")), folder.parent / "tables.py", folder.parent / "protocol.py"]:
        if source.exists():
            digest.update(source.read_bytes())
    return digest.hexdigest()[:12]


def compile_as(name: str, function: Callable[..., None], **names: object) -> Compiled:
    """Compiles `function`, which sees `names` as globals. `name` must tell such variants apart."""
    variant = types.FunctionType(function.__code__, function.__globals__ | names)
    count = function.__code__.co_argcount
    signature = numba.void(*[numba.int64] * count)
    cfunc: Any = numba.cfunc
    with _lock:
        # Numba notices edits only in a function's own file, and processes that save two variants under
        # one name at once can swap their code. With all of that in the name, neither matters.
        variant.__qualname__ = f"{name}_{_fingerprint()}"
        try:
            owner = cfunc(signature, cache=True, **_OPTIONS)(variant)
        except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):
            # No folder is writable, the disk is full or a file is damaged. That costs only time.
            owner = cfunc(signature, **_OPTIONS)(variant)
    return Compiled(owner.address, ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * count)(owner.address), owner)


_entries: dict[Callable[..., None], Compiled] = {}


def compiled(function: Callable[..., None]) -> Compiled:
    # Where two threads race, the first result stays, since its code may already be running.
    return _entries.get(function) or _entries.setdefault(function, compile_as(function.__name__, function))
