"""Private: a strategy's compiled programs, and when one of them may run again."""

import contextlib
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import jax

from ._fingerprint import fingerprint
from ._program import Arguments, Program, Traced

if TYPE_CHECKING:
    from ._strategy import Strategy

_CAPACITY = 128
_COMPILATIONS_BEFORE_WARNING = 8


def _key(function: Callable[..., Any], arguments: Arguments) -> tuple[Any, list[Any]]:
    """And the objects that must live for it to hold."""
    parts, objects = fingerprint((function, *arguments.statics))
    settings = jax.enable_x64.value, jax.default_matmul_precision.value
    return (parts, arguments.signature, settings), objects


class Cache:
    def __init__(self) -> None:
        # Oldest first, each with the references that drop it.
        self._programs: dict[Any, tuple[Program, list[Any]]] = {}
        self._compilations_in_a_row: Counter[Any] = Counter()
        # A first run may make an optimizer's state, and take it back if it fails.
        self._first_run = threading.RLock()

    def run(self, strategy: "Strategy", function: Callable[..., Any], arguments: Arguments) -> Any:
        code = getattr(function, "__code__", type(function))
        if (found := self._find(function, arguments)) is not None:
            self._compilations_in_a_row.pop(code, None)
            program, results = found[0], found[0].run(found[1], arguments)
        else:
            with self._first_run:
                self._count_compilation(code, function)
                program, results = self._compile_and_run(strategy, function, arguments)
        for check in program.afterwards:
            check()
        return results

    def _find(self, function: Callable[..., Any], arguments: Arguments) -> tuple[Program, list[Any]] | None:
        program, _ = self._programs.get(_key(function, arguments)[0], (None, None))
        return None if program is None or (owners := program.owners()) is None else (program, owners)

    def _compile_and_run(
        self, strategy: "Strategy", function: Callable[..., Any], arguments: Arguments
    ) -> tuple[Program, Any]:
        traced, program = Traced(strategy, function, arguments), None
        owners = [entry.owner for entry in traced.written + traced.read + traced.fed]
        try:
            # Taken after the trace, so that the function's own Python effects happen only once.
            key, objects = _key(function, arguments)
            program = Program(traced)
            results = program.run(owners, arguments)
        except BaseException:
            if program is None or not program.has_run:
                traced.trace.undo()
            raise
        # The next call may find those variables, and do something else; or it must get new ones.
        if not traced.trace.made_variables:
            watched = (x for watch in traced.trace.watches for x in (watch.owner, *watch.seen.objects))
            self._keep(key, program, [*objects, *owners, *watched])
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

    def _count_compilation(self, code: Any, function: Callable[..., Any]) -> None:
        self._compilations_in_a_row[code] += 1
        if self._compilations_in_a_row[code] == _COMPILATIONS_BEFORE_WARNING:
            warnings.warn(
                f"run() has compiled {getattr(function, '__qualname__', type(function).__name__)} "
                f"{_COMPILATIONS_BEFORE_WARNING} times in a row. Pass whatever changes in args, with the "
                "same shapes, and make variables beforehand",
                RuntimeWarning,
                stacklevel=4,
            )
