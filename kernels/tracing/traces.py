"""Private: calls a rule's function on symbols, and again only if a branch on a hyper-parameter turns."""

import linecache
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..rules import Slots
from .graph import Node, needed_for
from .program import Program, program_of
from .symbols import Recording, UntraceableError

# A function that loops over a hyper-parameter may have any number of traces, and a check repeats each one.
_TRACES_CHECKED = 8


class _Number:
    """Stands for each number in a `Form`."""


# Hyper-parameters with their numbers taken out: their names, their tuples, and any flag, string or None.
Form = tuple[tuple[str, Any], ...]


def split_numbers(hyper: Mapping[str, Any], is_number: Callable[[Any], bool]) -> tuple[Form, list[Any]]:
    numbers = []

    def form_of(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(form_of, value))
        if not is_number(value):
            return value
        numbers.append(value)
        return _Number

    return tuple((name, form_of(value)) for name, value in hyper.items()), numbers


def with_numbers(form: Form, numbers: Iterable[Any]) -> dict[str, Any]:
    def filled(shape: Any, rest: Iterator[Any]) -> Any:
        if isinstance(shape, tuple):
            return tuple(filled(each, rest) for each in shape)
        return next(rest) if shape is _Number else shape

    rest = iter(numbers)
    return {name: filled(shape, rest) for name, shape in form}


class Trace(NamedTuple):
    recording: Recording
    program: Program

    def holds_for(self, values: Sequence[float]) -> bool:
        branches = self.recording.branches
        return not branches or self.recording.values_of(list(branches), values) == list(branches.values())

    def branched_on(self) -> set[int]:
        """The numbers of the hyper-parameters that Python branched on."""
        nodes = self.recording.nodes
        needed = (nodes[index] for index in needed_for(nodes, self.recording.branches))
        return {node.literal for node in needed if node.op == "hyper"}


def _place(filename: str, line: int | None) -> str:
    text = linecache.getline(filename, line or 0).strip()
    return f'\n  File "{filename}", line {line}\n    {text}'.rstrip()


class Tracer:
    """The traces of one function, which takes `p, g, *state` and then `step`, `lr` and the rest by name."""

    def __init__(self, name: str, call: Callable[..., Any], code: Any, slots: Slots) -> None:
        self._name, self._call, self._code, self._slots = name, call, code, slots
        self._traces: dict[Form, list[Trace]] = {}

    def trace(self, form: Form, values: Sequence[float]) -> Trace:
        traces = self._traces.setdefault(form, [])
        if not (found := next((trace for trace in traces if trace.holds_for(values)), None)):
            self.check_unchanged()
            traces.append(found := self._new_trace(form, values))
        return found

    def check_unchanged(self) -> None:
        """Refuses a function that no longer does what its traces say, which would run stale numbers."""
        for form, traces in list(self._traces.items()):
            for old in traces[-_TRACES_CHECKED:]:
                new = self._new_trace(form, old.recording.values)
                if new.program is not old.program or new.recording.nodes != old.recording.nodes:
                    reason = (
                        "it reads something from outside that has changed since it was defined, such as a "
                        "global, a variable of a closure or a random number; make that a hyper-parameter, or "
                        "define the rule again"
                    )
                    raise ValueError(self.refusal(reason))

    def refusal(self, reason: object, place: str | None = None) -> str:
        place = place or _place(self._code.co_filename, self._code.co_firstlineno)
        return f"the rule {self._name} cannot be traced: {reason}{place}"

    def _new_trace(self, form: Form, values: Sequence[float]) -> Trace:
        recording = Recording(values)
        leaves = [Node("param"), Node("grad"), *(Node("slot", literal=k) for k in range(len(self._slots)))]
        hyper = with_numbers(form, (recording.symbol(Node("hyper", literal=k)) for k in range(len(values))))
        scalars = {name: recording.symbol(Node(name)) for name in ("step", "lr")}
        try:
            returned = self._call(*map(recording.symbol, leaves), **scalars, **hyper)
        except UntraceableError as error:
            raise TypeError(self.refusal(error, self._line_of(error))) from None
        try:
            results = [None if x is None else recording.lift(x).index for x in self._results(returned)]
        except UntraceableError as error:
            raise TypeError(self.refusal(error, self._last_line())) from None
        try:
            return Trace(recording, program_of(self._slots, recording, results))
        except ValueError as error:
            raise ValueError(self.refusal(error)) from None

    def _results(self, returned: Any) -> Sequence[Any]:
        results = returned if isinstance(returned, tuple | list) else () if returned is None else (returned,)
        names = ["p", *(slot.name for slot in self._slots)]
        if len(results) != len(names):
            raise UntraceableError(
                f"it returns {len(results)} results, but must return {len(names)}; end it with "
                f"`return {', '.join(names)}`"
            )
        if results[0] is None:
            raise UntraceableError("its first result must be the new weight; only a state may be None")
        return results

    def _line_of(self, error: Exception) -> str:
        """The innermost line in the function's own file, which may be that of a helper."""
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.filename == self._code.co_filename]
        return _place(own[-1].filename, own[-1].lineno) if own else ""

    def _last_line(self) -> str:
        return _place(self._code.co_filename, max(line or 0 for *_, line in self._code.co_lines()))
