"""Private module: the inputs that `check_adamw` and `check_rule` try.

What is known to break kernels is enumerated, so that no seed misses it; random mixtures follow. Shapes come
from a short list, since some kernels compile once for each.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from ..kernels.reference import DType
from ..kernels.tables import Array
from . import _choices
from ._bounds import Bounded
from ._floats import FINITE_FLAVOURS, FLAVOURS, values
from ._layouts import DENSE, Layout, checked_layout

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
# Guard bytes: more than an unmasked block of 1,024 GPU threads could overrun by.
_MARGIN = 2**14


class Subject(Protocol):
    """The update rule that a kernel is checked against."""

    @property
    def dtype(self) -> DType:
        """Of the state and the arithmetic."""

    @property
    def param_dtype(self) -> DType:
        """Of `p` and `g`."""

    @property
    def state(self) -> Mapping[str, str]:
        """The kind of each state array, by name."""

    @property
    def arguments(self) -> Sequence[str]:
        """The kernel's positional arguments. A name that is not an array's stands for None."""

    @property
    def choices(self) -> Mapping[str, Sequence[Any]]:
        """The values to try for each scalar, with the usual one first."""

    @property
    def revealing(self) -> dict[str, Any]:
        """Scalars under which every term is far above rounding, and no two mistakes look alike."""

    def keywords(self, scalars: Mapping[str, Any]) -> dict[str, Any]: ...

    def expected(self, case: "Case") -> Sequence[Bounded]: ...

    def bounds_call(self) -> str:
        """Source that gives `expected` from the arrays and from `options`, which holds the keywords."""

    def own_cases(self, cases: "Cases") -> Iterator["Case"]: ...

    def random_scalars(self, rng: np.random.Generator) -> dict[str, Any]: ...

    def guesses(self, case: "Case") -> Iterator[tuple[str, "Case"]]:
        """Mistakes in the formula, in the same order for any case. _wrong_inputs.py explains their form."""


@dataclasses.dataclass(frozen=True)
class Case:
    """One call: dense arrays and the layouts that they are passed in, both by name, and the scalars."""

    arrays: dict[str, Array]
    layouts: dict[str, Layout]
    scalars: dict[str, Any]
    subject: Subject

    @property
    def shape(self) -> tuple[int, ...]:
        return self.arrays["p"].shape

    @property
    def dtype(self) -> DType:
        return self.subject.dtype

    @property
    def outputs(self) -> list[str]:
        return ["p", *self.subject.state]

    @property
    def margin(self) -> int:
        """Guard bytes enough for a kernel that walks an array backwards, or with another's strides."""
        cycles = (itertools.cycle(layout.steps) for layout in self.layouts.values())
        spread = max(abs(math.prod(itertools.islice(steps, len(self.shape)))) for steps in cycles)
        return _MARGIN + spread * self.arrays["p"].size * self.dtype.itemsize

    def keywords(self) -> dict[str, Any]:
        return self.subject.keywords(self.scalars)

    def usual_scalars(self) -> dict[str, Any]:
        return {name: choices[0] for name, choices in self.subject.choices.items()}

    def expected(self) -> dict[str, Bounded]:
        return dict(zip(self.outputs, self.subject.expected(self), strict=True))

    def with_scalars(self, **scalars: Any) -> Self:
        return dataclasses.replace(self, scalars=self.scalars | scalars)

    def with_layouts(self, **layouts: Layout) -> Self:
        return dataclasses.replace(self, layouts=self.layouts | layouts)

    def with_gradient(self, g: Array) -> Self:
        """For the reference alone, which takes the gradient unrounded."""
        return dataclasses.replace(self, arrays=self.arrays | {"g": g})

    def with_arrays(self, **arrays: Any) -> Self:
        converted = {name: np.array(x).astype(self.arrays[name].dtype) for name, x in arrays.items()}
        return dataclasses.replace(self, arrays=self.arrays | converted)


class Cases:
    """Makes the cases of one check from its own generator, so that a seed always gives the same ones."""

    def __init__(self, subject: Subject, seed: int) -> None:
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
        return Case(arrays, dict.fromkeys(arrays, DENSE), self._subject.revealing, self._subject)

    def enumerated(self, layouts: Sequence[Layout], *, finite: bool) -> Iterator[Case]:
        # The usual scalars come first, so that a kernel which keeps those of its first call is recognised.
        first, inputs = self.make((1,)), self._inputs
        usual = first.usual_scalars()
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
