"""Private module: what the subjects of `check_adamw` and `check_rule` share, and the inputs that they try.

What is known to break kernels is enumerated, so that no seed misses it; random mixtures follow. Shapes come
from a short list, since some kernels compile once for each.
"""

import itertools
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from ..kernels.reference import DType
from ..kernels.tables import Array
from . import _choices
from ._bounds import Bounded
from ._compare import different_bits
from ._floats import FINITE_FLAVOURS, FLAVOURS, values
from ._layouts import DENSE, Layout, checked_layout
from ._report import listed
from ._trial import Arrays, Case, Failure, Function, Property, Source, Subject

T = TypeVar("T")

_LENGTHS = [*range(34), 50, 100, *(block + rest for block in (64, 128, 256, 1024) for rest in (-1, 0, 1))]
_BLOCKS = [(5, 7), (4, 4), (2, 3, 4), (3, 1, 2, 5), (2, 3, 2, 2, 3)]
_SHAPES = [*((n,) for n in _LENGTHS), *_BLOCKS, *_choices.ODD_SHAPES]
_MANY_AXES = [shape for shape in _SHAPES if len(shape) > 1]
# A shape that is long enough to be split among threads, and to outgrow a 16-bit index.
_LONG = (2**17 + 3,)
# Large tensors have paths of their own, for threads and tiles, which must mind the layout too.
_LARGE = (129, 257)
# A shape that leaves no remainder after any block or tile, as in a real model.
_ROUND = (32, 768)


class StepSubject(Subject):
    """An update rule. Its `dtype` is that of the state, and `param_dtype` that of `p` and `g`."""

    function_name = "update"
    # Scalars under which every term is far above rounding, and no two mistakes look alike.
    revealing: Mapping[str, Any]
    # Source that gives `bounds` from the arrays and from `options`, which holds the keywords.
    bounds_call: str

    def __init__(self, dtype: DType, param_dtype: DType, state: Mapping[str, str]) -> None:
        self.dtype, self.param_dtype, self.state = dtype, param_dtype, state
        # The kernel's positional arguments. A name that is not an array's stands for None.
        self.arguments = ["p", "g", *state]
        self.promise = f"{listed(['p', *state])} must be within rounding error of the float64 reference"

    @abstractmethod
    def keywords(self, scalars: Mapping[str, Any]) -> dict[str, Any]: ...

    @abstractmethod
    def bounds(self, case: Case) -> Sequence[Bounded]:
        """The new weight, and then the states."""

    @abstractmethod
    def own_cases(self, cases: "Cases") -> Iterator[Case]: ...

    @abstractmethod
    def random_scalars(self, rng: np.random.Generator) -> dict[str, Any]: ...

    @abstractmethod
    def guesses(self, case: Case) -> Iterator[tuple[str, Case]]:
        """Mistakes in the formula, in the same order for any case. _wrong_inputs.py explains their form."""

    def call(self, function: Function, arrays: Arrays, scalars: Mapping[str, Any]) -> Arrays:
        function(*map(arrays.get, self.arguments), **self.keywords(scalars))
        return arrays

    def expected(self, case: Case) -> dict[str, Bounded]:
        """The states come first, since a wrong one also makes the weight wrong."""
        p, *state = self.bounds(case)
        return dict(zip(self.state, state, strict=True), p=p)

    def judge(self, case: Case, passed: Arrays, after: Arrays) -> Failure | None:
        if (written := different_bits(passed["g"], case.arrays["g"])).any():
            return Failure(case, Property.GRADIENT, passed, "g", {"g": written})
        return super().judge(case, passed, after)

    def source(self, case: Case, name: str) -> Source:
        keywords = ", ".join(f"{key}={x!r}" for key, x in self.keywords(case.scalars).items())
        index = list(self.state).index(name) + 1 if name in self.state else 0
        return Source(
            [f"options = dict({keywords})".replace("=inf", "=np.inf")],
            f"update({', '.join(x if x in case.arrays else 'None' for x in self.arguments)}, **options)",
            self.bounds_call,
            f'testing.assert_within({name}, expected[{index}], "{name}")',
        )


class Cases:
    """Makes the cases of one check from its own generator, so that a seed always gives the same ones."""

    def __init__(self, subject: StepSubject, seed: int) -> None:
        self._subject, self._rng = subject, np.random.default_rng(seed)
        self._inputs = ("p", "g", *subject.state)

    def _pick(self, choices: Sequence[T]) -> T:
        return choices[int(self._rng.integers(len(choices)))]

    def _array(self, name: str, shape: tuple[int, ...], flavour: str) -> Array:
        kind = self._subject.state.get(name)
        dtype = self._subject.dtype if kind else self._subject.param_dtype
        x = np.zeros(shape, dtype) if flavour == "zero" else values(self._rng, shape, dtype, flavour)
        return np.asarray(abs(x)) if kind == "positive" else x

    def make(
        self, shape: tuple[int, ...], p: str = "ordinary", g: str = "ordinary", state: str = "ordinary"
    ) -> Case:
        """A dense case, with the given flavours of values."""
        arrays = {name: self._array(name, shape, {"p": p, "g": g}.get(name, state)) for name in self._inputs}
        return Case(arrays, dict.fromkeys(arrays, DENSE), dict(self._subject.revealing), self._subject)

    def enumerated(self, layouts: Sequence[Layout], *, finite: bool) -> Iterator[Case]:
        # The usual scalars come first, so that a kernel which keeps those of its first call is recognised.
        first, inputs = self.make((1,)), self._inputs
        usual = self._subject.usual_scalars()
        yield first.with_scalars(**usual)
        yield from map(self.make, _SHAPES)
        for name, choices in self._subject.choices.items():
            yield from (self.make((33,)).with_scalars(**{name: choice}) for choice in choices)
        yield from self._subject.own_cases(self)
        for layout, shape in itertools.product(layouts, [(33,), (5, 7), (2, 3, 4)]):
            for names in (inputs, *([name] for name in inputs)):
                yield self.make(shape).with_layouts(**dict.fromkeys(names, layout))
        gradients = ("zero", *(FINITE_FLAVOURS if finite else FLAVOURS))
        for g, rest in itertools.product(gradients, ("zero", *FINITE_FLAVOURS)):
            yield self.make((257,), rest, g, rest).with_scalars(**usual)
        yield self.make((33,), g="zero", state="zero").with_scalars(lr=0.0)
        yield from map(self.make, (_ROUND, _LONG))
        large = self.make(_LARGE)
        for layout in dict.fromkeys([DENSE, *layouts]):
            yield large.with_layouts(**dict.fromkeys(inputs, layout))
        yield large.with_layouts(**dict(zip(inputs, reversed(layouts), strict=False)))

    def random(self, layouts: Sequence[Layout], *, finite: bool) -> Case:
        plain = ("zero", *_choices.LIKELY_FINITE_FLAVOURS)
        g = self._pick(plain if finite else ("zero", *_choices.LIKELY_FLAVOURS))
        case = self.make(
            self._pick(self._pick([_SHAPES, _MANY_AXES])), self._pick(plain), g, self._pick(plain)
        )
        scalars = {name: self._pick(choices) for name, choices in self._subject.choices.items()}
        if self._rng.random() < 0.5:
            scalars |= self._subject.random_scalars(self._rng)
        # Kernels have fast paths for operands that all lie alike.
        pool = self._pick([[DENSE], [self._pick([DENSE, *layouts])], [DENSE, *layouts]])
        return case.with_scalars(**scalars).with_layouts(**{name: self._pick(pool) for name in self._inputs})


def chosen_layouts(kind: object, dtype: DType) -> list[Layout]:
    """What a check means by its `layouts`, besides dense arrays."""
    if isinstance(kind, Iterable) and not isinstance(kind, str | Layout):
        return [*map(checked_layout, kind)]
    offset = [Layout(misalignment=elements * dtype.itemsize) for elements in (1, 4)]
    strided = [
        Layout(rotation=1),
        Layout(steps=(2,)),
        Layout(steps=(1, 2)),
        Layout(2, (3, 1), dtype.itemsize),
    ]
    numpy_only = [Layout(steps=(-1,)), Layout(1, (1, -2)), Layout(misalignment=1)]
    kinds = {"contiguous": offset, "strided": offset + strided, "any": offset + strided + numpy_only}
    if isinstance(kind, str) and kind in kinds:
        return kinds[kind]
    error, shown = (ValueError, repr(kind)) if isinstance(kind, str) else (TypeError, type(kind).__name__)
    raise error(f"layouts must be one of {list(kinds)} or a sequence of Layouts, not {shown}")
