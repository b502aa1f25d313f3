"""Private: a strategy's executables, each of which serves every trace that lowers to the same program."""

import hashlib
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from ._lowering import Safety, TracedFunction

CAPACITY = 128
_COMPILATIONS_BEFORE_WARNING = 8


class Executable(NamedTuple):
    """A compiled program, and under `Safety.CHECKS_FIRST` its checks."""

    program: jax.stages.Compiled
    checks: jax.stages.Compiled | None


def _key(traced: TracedFunction, lowered: jax.stages.Lowered) -> Any:
    """All that an executable depends on, or None if that is not known.

    The jaxpr's text would not do, since it hides the constants of a nested `jit`.
    """
    text, python_calls = lowered.as_text(), traced.survey.python_calls
    # JAX can be set to pass constants beside the text, and a primitive may lower to a callback of its own.
    if traced.has_other_constants or "jax.const" in text or ("_callback" in text and not python_calls):
        return None
    # The text tells neither how the operands are grouped, nor a random key from its bits.
    leaves, structure = jax.tree.flatten((lowered.args_info, lowered.out_info))
    types = tuple((x.shape, x.dtype, getattr(x, "weak_type", None)) for x in leaves)
    return hashlib.sha256(text.encode()).digest(), structure, types, traced.safety, python_calls


def keep_newest(cache: dict[Any, Any], key: Any, value: Any) -> None:
    """Stores `value` as the newest entry, and drops the oldest if there are too many."""
    cache.pop(key, None)
    cache[key] = value
    if len(cache) > CAPACITY:
        del cache[next(iter(cache))]


class Executables:
    """Its caller lets in one thread at a time."""

    def __init__(self) -> None:
        self._by_key: dict[Any, Executable] = {}
        self._compilations_in_a_row: dict[Any, int] = {}

    def get(self, traced: TracedFunction, function: Callable[..., Any]) -> Executable:
        lowered, code = traced.lower(), getattr(function, "__code__", type(function))
        if (executable := self._by_key.get(key := _key(traced, lowered))) is None:
            if not traced.trace.is_kept:
                self._count_compilation(code, function)
            checks = traced.lower_checks().compile() if traced.safety is Safety.CHECKS_FIRST else None
            executable = Executable(lowered.compile(), checks)
        else:
            self._compilations_in_a_row.pop(code, None)
        if key is not None:
            keep_newest(self._by_key, key, executable)
        return executable

    def _count_compilation(self, code: Any, function: Callable[..., Any]) -> None:
        keep_newest(self._compilations_in_a_row, code, count := self._compilations_in_a_row.get(code, 0) + 1)
        if count == _COMPILATIONS_BEFORE_WARNING:
            warnings.warn(
                f"run() has compiled {getattr(function, '__qualname__', type(function).__name__)} {count} "
                "times in a row, which is slow. Pass the numbers that change as arguments, keep the shapes "
                "the same, and use strategy.function()",
                RuntimeWarning,
                stacklevel=6,
            )
