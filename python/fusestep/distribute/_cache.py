"""Private: a strategy's compiled programs, and when one of them may run again."""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from ._fingerprint import Fingerprint, fingerprint, first_change
from ._program import Arguments, Program, Traced

if TYPE_CHECKING:
    from ._strategy import Strategy

_CAPACITY = 128
_COMPILATIONS_BEFORE_WARNING = 8


# Those of JAX's settings that change what a program computes.
_SETTINGS = (jax.enable_x64, jax.default_matmul_precision, jax.default_prng_impl, jax.threefry_partitionable)


def _key(function: Callable[..., Any], arguments: Arguments) -> tuple[Any, Fingerprint]:
    seen = fingerprint(function, arguments.structure, *arguments.statics)
    return (seen.parts, arguments.signature, *(setting.value for setting in _SETTINGS)), seen


class _Streak(NamedTuple):
    """A function's compilations in a row, and the parts of its fingerprint before the last."""

    length: int = 0
    parts: tuple[Any, ...] = ()


def _advice(streak: _Streak, seen: Fingerprint) -> str:
    if seen.blind_spot is not None:
        return f"It cannot tell what is read through {seen.blind_spot}; pass those values in args"
    if (name := first_change(streak.parts, seen.parts)) is not None:
        return (
            f"What it can read keeps changing, at or near {name!r}. Pass that in args, or keep it out of the "
            "objects that the function passes on"
        )
    return "Pass whatever changes in args, with the same shapes, and make variables beforehand"


class Cache:
    def __init__(self) -> None:
        # Oldest first, each with the references that drop it.
        self._programs: dict[Any, tuple[Program, list[Any]]] = {}
        self._streaks: dict[Any, _Streak] = {}
        # A first run may make an optimizer's state, and take it back if it fails.
        self._first_run = threading.RLock()

    def run(self, strategy: "Strategy", function: Callable[..., Any], arguments: Arguments) -> Any:
        code = getattr(function, "__code__", type(function))
        key, seen = _key(function, arguments)
        program, _ = self._programs.get(key, (None, None))
        if program is not None and (owners := program.owners()) is not None:
            self._streaks.pop(code, None)
            results = program.run(owners, arguments)
        else:
            with self._first_run:
                self._count_compilation(code, function, seen)
                program, results = self._compile_and_run(strategy, function, arguments)
        for check in program.afterwards:
            check()
        return results

    def _compile_and_run(
        self, strategy: "Strategy", function: Callable[..., Any], arguments: Arguments
    ) -> tuple[Program, Any]:
        traced, program = Traced(strategy, function, arguments), None
        owners = [entry.owner for entry in traced.written + traced.read + traced.fed]
        try:
            # Taken after the trace, so that the function's own Python effects happen only once.
            key, seen = _key(function, arguments)
            program = Program(traced)
            results = program.run(owners, arguments)
        except BaseException:
            if program is None or not program.has_run:
                traced.trace.undo()
            raise
        # The next call may find those variables, and do something else; or it must get new ones.
        if not traced.trace.made_variables and seen.blind_spot is None:
            watched = (x for watch in traced.trace.watches for x in (watch.owner, *watch.seen.objects))
            self._keep(key, program, [*seen.objects, *owners, *watched])
        return program, results

    def _keep(self, key: Any, program: Program, needed: Iterable[Any]) -> None:
        programs = self._programs

        def reference(target: Any) -> Any:
            with contextlib.suppress(TypeError):
                return weakref.ref(target, lambda _: programs.pop(key, None))
            return target

        programs[key] = program, [reference(target) for target in needed]
        for oldest in list(programs)[:-_CAPACITY]:
            programs.pop(oldest, None)

    def _count_compilation(self, code: Any, function: Callable[..., Any], seen: Fingerprint) -> None:
        streak = self._streaks.get(code, _Streak())
        self._streaks[code] = _Streak(streak.length + 1, seen.parts)
        if streak.length + 1 == _COMPILATIONS_BEFORE_WARNING:
            warnings.warn(
                f"run() has compiled {getattr(function, '__qualname__', type(function).__name__)} "
                f"{_COMPILATIONS_BEFORE_WARNING} times in a row. {_advice(streak, seen)}",
                RuntimeWarning,
                stacklevel=4,
            )
