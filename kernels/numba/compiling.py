"""Private: compiles a loop at its first use, and keeps it in Numba's cache on disk."""

import functools
import hashlib
import os
import pickle
import threading
import types
from pathlib import Path
from typing import Any

import numba
from numba.extending import intrinsic

from .loops import Loop
from .vectors.llvm import processor

# A loop neither allocates nor raises, and its division is IEEE's.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "fastmath": False}

# A fork waits for this lock, or the child would inherit the compiler's own lock from a thread that it lacks.
lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

# The machine code of a loop lives as long as its entry here.
_compiled: dict[Loop, Any] = {}


@functools.cache
def _fingerprint() -> str:
    """Covers all that a loop's code depends on: the processor, the emitters, and the C structs' layouts."""
    folder = Path(__file__).parent
    digest = hashlib.sha256(repr(processor()).encode())
    sources = [*folder.rglob("*.py"), *folder.parent.glob("tracing/*.py"), *folder.parent.glob("*.py")]
    for source in sorted(sources):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:12]


def _kernel(span: int, args: int) -> None:
    body(span, args)  # type: ignore[name-defined]  # noqa: F821


def _compile(loop: Loop) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        loop.emit(builder, *arguments)
        return context.get_dummy_value()

    signature = numba.void(numba.int64, numba.int64)
    body = intrinsic(lambda _context, span, args: (signature, generate))
    kernel = types.FunctionType(_kernel.__code__, globals() | {"body": body})
    # Numba notices edits only in a function's own file, and processes that save two loops under one name at
    # once can swap their code. With the loop and the fingerprint in the name, neither matters.
    kernel.__qualname__ = f"{loop.name}_{_fingerprint()}"
    cfunc: Any = numba.cfunc
    try:
        return cfunc(signature, cache=True, **_OPTIONS)(kernel)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):
        # No folder is writable, the disk is full or a file was cut short. Compiling gives the same code.
        return cfunc(signature, **_OPTIONS)(kernel)


def address_of(loop: Loop) -> int:
    """The address of the loop as an fs_kernel."""
    with lock:
        if loop not in _compiled:
            _compiled[loop] = _compile(loop)
        return int(_compiled[loop].address)
