"""Private: the stateless back ends, behind the protocol in `protocol`, and the choice among them."""

import functools
from typing import TYPE_CHECKING

from . import library
from .native.cpu import NativeBackend
from .protocol import Backend
from .reference.backend import ReferenceBackend

if TYPE_CHECKING:
    from .numba.backend import NumbaBackend

NAMES = ("c", "numba", "reference")
NATIVE = NativeBackend()


@functools.cache
def why_numba_is_unavailable() -> str | None:
    """The check imports Numba, and compiles nothing."""
    try:
        from numba import config
    except (ImportError, OSError) as error:
        return f"Numba did not load ({error})"
    return "NUMBA_DISABLE_JIT is set" if vars(config)["DISABLE_JIT"] else None


@functools.cache
def _numba_backend(*, updates_only: bool = False) -> "NumbaBackend":
    if reason := why_numba_is_unavailable():
        user = "every rule but adamw needs Numba, which" if updates_only else "backend 'numba'"
        raise RuntimeError(f"{user} is unavailable: {reason}")
    from .numba.backend import NumbaBackend

    return NumbaBackend(updates_only=updates_only)


def select_backend(name: str | None) -> Backend:
    """The name None selects C. Every back end needs the C library, which at the least checks its calls."""
    if name is not None and not (isinstance(name, str) and name in NAMES):
        raise ValueError(f"backend must be None or one of {list(NAMES)}, not {name!r}")
    library.load()
    if name == "numba":
        return _numba_backend()
    return ReferenceBackend() if name == "reference" else NATIVE


def select_for_traced_rule(name: str | None) -> Backend:
    """By default Numba's loops update, and the C kernels do the rest."""
    if name == "c":
        raise ValueError("backend 'c' has kernels for AdamW alone; for this rule, leave backend as None")
    return _numba_backend(updates_only=True) if name is None else select_backend(name)
