"""Private module: the inputs that `check_adamw` tries.

What is known to break kernels is enumerated, so that no seed misses it; random mixtures follow. Shapes come
from a short list, since some kernels compile once for each.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self, TypeVar

import numpy as np

from ..kernels.reference import DType
from ..kernels.tables import Array, Group
from . import _choices
from ._adamw import bounded_step
from ._bounds import Bounded
from ._floats import FINITE_FLAVOURS, FLAVOURS, values
from ._layouts import DENSE, Layout, checked_layout

T = TypeVar("T")

INPUTS = ("p", "g", "m", "v")
OUTPUTS = ("p", "m", "v")

CHOICES: dict[str, Sequence[Any]] = {
    "step": _choices.STEPS,
    "lr": _choices.RATES,
    "beta1": _choices.FIRST_BETAS,
    "beta2": _choices.SECOND_BETAS,
    "eps": _choices.EPSILONS,
    "weight_decay": _choices.WEIGHT_DECAYS,
}
USUAL = {name: choices[0] for name, choices in CHOICES.items()}
# With these scalars every term of the formula is far above rounding, and no two mistakes look alike.
REVEALING = {"step": 3, "lr": 0.1, "beta1": 0.8, "beta2": 0.93, "eps": 0.03, "weight_decay": 0.7}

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


@dataclasses.dataclass(frozen=True)
class Case:
    """One call: dense arrays and the layouts that they are passed in, both by name, and the scalars."""

    arrays: dict[str, Array]
    layouts: dict[str, Layout]
    scalars: dict[str, Any]
    eps_style: str

    @property
    def shape(self) -> tuple[int, ...]:
        return self.arrays["p"].shape

    @property
    def dtype(self) -> DType:
        return self.arrays["p"].dtype

    @property
    def margin(self) -> int:
        """Guard bytes enough for a kernel that walks an array backwards, or with another's strides."""
        cycles = (itertools.cycle(layout.steps) for layout in self.layouts.values())
        spread = max(abs(math.prod(itertools.islice(steps, len(self.shape)))) for steps in cycles)
        return _MARGIN + spread * self.arrays["p"].nbytes

    def keywords(self) -> dict[str, Any]:
        step, lr, beta1, beta2, eps, weight_decay = (self.scalars[name] for name in CHOICES)
        return {"step": step, "lr": lr, "betas": (beta1, beta2), "eps": eps, "weight_decay": weight_decay}

    def expected(self) -> dict[str, Bounded]:
        step, lr, *rest = (self.scalars[name] for name in CHOICES)
        group = Group(*rest)._replace(keras_eps=self.eps_style == "keras")
        bounded = bounded_step([self.arrays[name] for name in INPUTS], step, lr, group)
        return dict(zip(OUTPUTS, bounded, strict=True))

    def with_scalars(self, **scalars: Any) -> Self:
        return dataclasses.replace(self, scalars=self.scalars | scalars)

    def with_layouts(self, **layouts: Layout) -> Self:
        return dataclasses.replace(self, layouts=self.layouts | layouts)

    def with_arrays(self, **arrays: Any) -> Self:
        converted = {name: np.array(x, self.dtype) for name, x in arrays.items()}
        return dataclasses.replace(self, arrays=self.arrays | converted)


class Cases:
    """Makes the cases of one check from its own generator, so that a seed always gives the same ones."""

    def __init__(self, dtype: DType, eps_style: str, seed: int) -> None:
        self._dtype, self._eps_style, self._rng = dtype, eps_style, np.random.default_rng(seed)

    def _pick(self, choices: Sequence[T]) -> T:
        return choices[int(self._rng.integers(len(choices)))]

    def _array(self, shape: tuple[int, ...], flavour: str) -> Array:
        if flavour == "zero":
            return np.zeros(shape, self._dtype)
        return values(self._rng, shape, self._dtype, flavour)

    def make(
        self, shape: tuple[int, ...], p: str = "ordinary", g: str = "ordinary", state: str = "ordinary"
    ) -> Case:
        """A dense case, with the given flavours of values."""
        flavours = zip(INPUTS, (p, g, state, state), strict=True)
        arrays = {name: self._array(shape, flavour) for name, flavour in flavours}
        arrays["v"] = np.asarray(abs(arrays["v"]))
        return Case(arrays, dict.fromkeys(INPUTS, DENSE), REVEALING, self._eps_style)

    def enumerated(self, layouts: Sequence[Layout], *, finite: bool) -> Iterator[Case]:
        # The usual scalars come first, so that a kernel which keeps those of its first call is recognised.
        yield self.make((1,)).with_scalars(**USUAL)
        yield from map(self.make, _SHAPES)
        for name, choices in CHOICES.items():
            yield from (self.make((33,)).with_scalars(**{name: choice}) for choice in choices)
        # Only under a beta this close to 1 does a late step's number still matter.
        yield from (self.make((33,)).with_scalars(step=t, beta2=0.999999) for t in (1000, 10**5, 10**6))
        for layout, shape in itertools.product(layouts, [(33,), (5, 7), (2, 3, 4)]):
            for names in (INPUTS, *([name] for name in INPUTS)):
                yield self.make(shape).with_layouts(**dict.fromkeys(names, layout))
        gradients = ("zero", *(FINITE_FLAVOURS if finite else FLAVOURS))
        for g, rest in itertools.product(gradients, ("zero", *FINITE_FLAVOURS)):
            yield self.make((257,), rest, g, rest).with_scalars(**USUAL)
        yield self.make((33,), g="zero", state="zero").with_scalars(lr=0.0)
        yield self.make((33,), g="tiny", state="zero").with_scalars(eps=0.0)
        yield from map(self.make, (_ROUND, _LONG))
        large = self.make(_LARGE)
        for layout in dict.fromkeys([DENSE, *layouts]):
            yield large.with_layouts(**dict.fromkeys(INPUTS, layout))
        yield large.with_layouts(**dict(zip(INPUTS, reversed(layouts), strict=False)))

    def random(self, layouts: Sequence[Layout], *, finite: bool) -> Case:
        plain = ("zero", *_choices.LIKELY_FINITE_FLAVOURS)
        g = self._pick(plain if finite else ("zero", *_choices.LIKELY_FLAVOURS))
        case = self.make(
            self._pick(self._pick([_SHAPES, _MANY_AXES])), self._pick(plain), g, self._pick(plain)
        )
        scalars = {name: self._pick(choices) for name, choices in CHOICES.items()}
        if self._rng.random() < 0.5:
            lr, gain1, gain2, eps, decay = (10 ** self._rng.uniform([-7, -3, -5, -12, -4], 0)).tolist()
            scalars |= {"lr": lr, "beta1": 1 - gain1, "beta2": 1 - gain2, "eps": eps, "weight_decay": decay}
        # Kernels have fast paths for operands that all lie alike.
        pool = self._pick([[DENSE], [self._pick([DENSE, *layouts])], [DENSE, *layouts]])
        return case.with_scalars(**scalars).with_layouts(**{name: self._pick(pool) for name in INPUTS})


def chosen_layouts(kind: object, dtype: DType) -> list[Layout]:
    """What `check_adamw` means by its `layouts`, besides dense arrays."""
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
