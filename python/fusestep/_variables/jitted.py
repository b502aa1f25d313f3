"""Private: keeps the user's own `jax.jit` from working with a variable's old value.

JAX compiles whatever a jitted function reads from Python into the program, as a constant. So a variable
notes that it was read there, and its next write makes JAX trace again.
"""

import contextlib
import functools
import importlib
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

# The variables that a compiled function may hold as constants, by their serial numbers.
_captured: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@functools.cache
def _trace_states() -> tuple[Callable[[], Any], Any]:
    """What gives JAX's present state of tracing, and the state outside all transformations."""
    get_state = importlib.import_module("jax.extend.core").get_opaque_trace_state
    with sys.modules["jax"].core.eval_context():
        return get_state, get_state()


def is_under_jax() -> bool:
    """Whether this thread is inside any JAX transformation."""
    if "jax" not in sys.modules:
        return False
    get_state, untraced = _trace_states()
    return bool(get_state() != untraced)


def _is_being_compiled() -> bool:
    """Only `jit` and JAX's loops trace even an iota. `jax.grad` and `jax.vmap` run Python at each call."""
    return is_under_jax() and isinstance((jax := sys.modules["jax"]).lax.iota("int32", 1), jax.core.Tracer)


@functools.cache
def _read_dtype_context() -> Any:
    return sys.modules["jax"].make_user_context()


def traced_apart(read_dtype: str | None) -> contextlib.AbstractContextManager[Any]:
    """JAX knows of no autocast scope, and without this would reuse what it traced with another dtype."""
    return _read_dtype_context()(read_dtype) if "jax" in sys.modules else contextlib.nullcontext()


def note_read(variable: Any) -> None:
    if _is_being_compiled():
        _captured[variable._serial] = variable


def refuse_if_compiling(what: str) -> None:
    if _is_being_compiled():
        raise RuntimeError(
            f"{what} inside jax.jit or a JAX loop would happen only while JAX traces it; make the variables "
            "in the scope of a fusestep.distribute strategy, and use strategy.function()"
        )


def before_write(variables: Iterable[Any]) -> None:
    """Drops JAX's compiled functions if one of them may hold any of these unwrapped variables."""
    if not _captured or not (names := [v.name for v in variables if v._serial in _captured]):
        return
    import logging  # slow to import

    sys.modules["jax"].clear_caches()
    _captured.clear()
    logging.getLogger("fusestep").warning(
        "a jitted function closes over %s, which changed, so JAX must compile everything again; pass the "
        "values as arguments",
        names[:3],
    )
