"""Private: the stateless back ends, behind the protocol in `protocol`, and the choice among them."""

import functools
import itertools
import os
import platform
import sys
import warnings
from typing import TYPE_CHECKING

from . import library
from .native.cpu import NativeBackend
from .protocol import Backend
from .reference.backend import ReferenceBackend

if TYPE_CHECKING:
    from .numba_backend.backend import NumbaBackend

NAMES = ("c", "numba", "reference")
NATIVE = NativeBackend()

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_fallbacks = itertools.count()


@functools.cache
def why_numba_is_unavailable() -> str | None:
    """It imports Numba, and compiles nothing."""
    if platform.machine().lower() not in ("x86_64", "amd64", "aarch64", "arm64"):
        return "fusestep runs on x86-64 and AArch64"
    try:
        import numba
    except (ImportError, OSError) as error:
        return f"Numba did not load ({error})"
    return "NUMBA_DISABLE_JIT is set" if vars(numba.config)["DISABLE_JIT"] else None


@functools.cache
def _numba_backend(*, check_only: bool = False) -> "NumbaBackend":
    if reason := why_numba_is_unavailable():
        raise RuntimeError(f"backend 'numba' is unavailable: {reason}")
    from .numba_backend.backend import NumbaBackend

    return NumbaBackend(check_only=check_only)


def _stand_in(reason: str, *, check_only: bool = False) -> "NumbaBackend":
    if also := why_numba_is_unavailable():
        raise RuntimeError(f"{reason}, and Numba cannot stand in: {also}")
    return _numba_backend(check_only=check_only)


def _warn_of_fallback(reason: str) -> None:
    """Once a process, and at the line that called into the package."""
    if next(_fallbacks):
        return
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    message = f"{reason}. The Numba back end serves instead, with the same results, and compiles at first use"
    warnings.warn(message, RuntimeWarning, stacklevel=level)


def select_backend(name: str | None) -> Backend:
    """A named back end runs or raises. None is C, or else Numba with a warning."""
    if name is not None and not (isinstance(name, str) and name in NAMES):
        raise ValueError(f"backend must be None or one of {list(NAMES)}, not {name!r}")
    if name == "numba":
        return _numba_backend()
    reason = library.why_unavailable()
    if name == "reference":
        return ReferenceBackend(
            _stand_in(reason, check_only=True) if reason else NativeBackend(check_only=True)
        )
    if reason is None:
        return NATIVE
    if name == "c":
        raise RuntimeError(f"backend 'c' is unavailable: {reason}")
    backend = _stand_in(reason)
    _warn_of_fallback(reason)
    return backend
