"""Private module: runs a function on one case, and finds the first property that it breaks.

The checks of a step, a clip and a cast share this, the shrinker and the report. Each brings a `Subject`.
"""

from __future__ import annotations

import dataclasses
import enum
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..kernels.reference import DType
from ..kernels.tables import Array
from ._bounds import Bounded
from ._compare import different_bits, first_index, out_of_bounds
from ._layouts import Layout, first_overrun, place

Function = Callable[..., object]
Arrays = dict[str, Array]

# Guard bytes: more than an unmasked block of 1,024 GPU threads could overrun by.
_MARGIN = 2**14


class Property(enum.Enum):
    RETURNS = "valid input must not raise"
    GUARDS = "nothing outside the arrays may be written"
    GRADIENT = "the gradient must not be written"
    INPUT = "the input must not be written"
    KIND = "the result must have the target's dtype and the input's shape"
    VALUES = "{promise}"
    REPEATS = "the same input must give the same result"


class Source(NamedTuple):
    """The lines of a report's program that are a subject's own."""

    setup: list[str]
    call: str
    # An expression, which is assigned to `expected` before the call, and the assertion that uses it.
    expected: str
    assertion: str


class Subject(ABC):
    """What a function is checked against."""

    # What a report calls the function, and what it says that the results must be.
    function_name: str
    promise: str
    # The dtype of the arithmetic, and of any state.
    dtype: DType
    # The kind of each array that is an optimizer's state, by name.
    state: Mapping[str, str] = {}
    # The values to try for each scalar, with the usual one first.
    choices: Mapping[str, Sequence[Any]] = {}

    @abstractmethod
    def call(self, function: Function, arrays: Arrays, scalars: Mapping[str, Any]) -> Arrays:
        """Calls the function, and returns what became of each array."""

    @abstractmethod
    def expected(self, case: Case) -> dict[str, Bounded]:
        """The results. Of several wrong ones, the first is reported."""

    @abstractmethod
    def source(self, case: Case, name: str) -> Source:
        """The parts of a program that checks the result `name`."""

    def usual_scalars(self) -> dict[str, Any]:
        return {name: choices[0] for name, choices in self.choices.items()}

    def judge(self, case: Case, passed: Arrays, after: Arrays) -> Failure | None:
        """`passed` are the arrays that the function was given, and `after` what `call` returned."""
        expected = self.expected(case)
        masks = {name: out_of_bounds(after[name], x) for name, x in expected.items()}
        if wrong := {name: mask for name, mask in masks.items() if mask.any()}:
            return Failure(case, Property.VALUES, after, next(iter(wrong)), wrong, expected)
        return None


@dataclasses.dataclass(frozen=True)
class Case:
    """One call: dense arrays and the layouts that they are passed in, both by name, and the scalars."""

    arrays: Arrays
    layouts: dict[str, Layout]
    scalars: dict[str, Any]
    subject: Subject

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the first array."""
        return next(iter(self.arrays.values())).shape

    @property
    def margin(self) -> int:
        """Guard bytes enough for a kernel that walks an array backwards, or with another's strides."""
        reach = max(
            x.size * abs(math.prod(itertools.islice(itertools.cycle(self.layouts[name].steps), x.ndim)))
            for name, x in self.arrays.items()
        )
        return _MARGIN + reach * self.subject.dtype.itemsize

    def expected(self) -> dict[str, Bounded]:
        return self.subject.expected(self)

    def with_scalars(self, **scalars: Any) -> Case:
        return dataclasses.replace(self, scalars=self.scalars | scalars)

    def with_layouts(self, **layouts: Layout) -> Case:
        return dataclasses.replace(self, layouts=self.layouts | layouts)

    def with_arrays(self, **arrays: Any) -> Case:
        converted = {name: np.array(x).astype(self.arrays[name].dtype) for name, x in arrays.items()}
        return dataclasses.replace(self, arrays=self.arrays | converted)


@dataclasses.dataclass(frozen=True)
class Failure:
    case: Case
    broken: Property
    # The arrays as the function left them.
    after: Arrays
    # The first array at fault.
    name: str = ""
    # A mask of the wrong elements, for each array that has any.
    wrong: Arrays = dataclasses.field(default_factory=dict)
    expected: dict[str, Bounded] = dataclasses.field(default_factory=dict)
    overrun_byte: int = 0
    raised: Exception | None = None

    @property
    def index(self) -> tuple[int, ...]:
        return first_index(self.wrong[self.name])

    def untouched(self, name: str) -> Array:
        return np.asarray(~different_bits(self.after[name], self.case.arrays[name]))


def require_function(name: str, function: object) -> None:
    if not callable(function):
        raise TypeError(f"{name} must be a function, not {type(function).__name__}")


# A function written in NumPy would warn of the overflows that it is given on purpose.
@np.errstate(all="ignore")
def run(function: Function, case: Case) -> Failure | None:
    margin = case.margin
    passed = {name: place(x, case.layouts[name], margin=margin) for name, x in case.arrays.items()}
    try:
        after = case.subject.call(function, passed, case.scalars)
    except Exception as error:
        return Failure(case, Property.RETURNS, passed, raised=error)
    for name, x in passed.items():
        if (byte := first_overrun(x)) is not None:
            return Failure(case, Property.GUARDS, passed, name, overrun_byte=byte)
    return case.subject.judge(case, passed, after)


def first_failure(function: Function, cases: Iterable[Case]) -> Failure | None:
    return next(filter(None, (run(function, case) for case in cases)), None)


def results_on(function: Function, cases: Iterable[Case]) -> list[Arrays] | None:
    """What the function makes of each case, right or wrong, or None if it raises."""
    try:
        return [
            case.subject.call(function, {name: x.copy() for name, x in case.arrays.items()}, case.scalars)
            for case in cases
        ]
    except Exception:
        return None


def repeats(function: Function, failure: Failure) -> bool:
    """Whether the failure comes again, bit for bit. A kernel that passes need not repeat its bits."""
    return all(
        (again := run(function, failure.case)) is not None
        and not any(different_bits(again.after[name], failure.after[name]).any() for name in failure.after)
        for _ in range(2)
    )
