"""Private module: runs a kernel on one case, and finds the first property that it breaks."""

import dataclasses
import enum
from collections.abc import Callable

import numpy as np

from ..kernels.tables import Array
from ._bounds import Bounded
from ._cases import Case
from ._compare import different_bits, first_index, out_of_bounds
from ._layouts import first_overrun, place

Update = Callable[..., object]


class Property(enum.Enum):
    RETURNS = "valid input must not raise"
    GUARDS = "nothing outside the arrays may be written"
    GRADIENT = "the gradient must not be written"
    VALUES = "{outputs} must be within rounding error of the float64 reference"
    REPEATS = "the same input must give the same result"


@dataclasses.dataclass(frozen=True)
class Failure:
    case: Case
    broken: Property
    # The arrays as the kernel left them.
    after: dict[str, Array]
    # The first array at fault.
    name: str = "p"
    # A mask of the wrong elements, for each array that has any.
    wrong: dict[str, Array] = dataclasses.field(default_factory=dict)
    expected: dict[str, Bounded] = dataclasses.field(default_factory=dict)
    overrun_byte: int = 0
    raised: Exception | None = None

    @property
    def index(self) -> tuple[int, ...]:
        return first_index(self.wrong[self.name])

    def untouched(self, name: str) -> Array:
        return np.asarray(~different_bits(self.after[name], self.case.arrays[name]))


def run(update: Update, case: Case) -> Failure | None:
    margin = case.margin
    arrays = {name: place(case.arrays[name], case.layouts[name], margin=margin) for name in case.arrays}
    try:
        # A kernel written in NumPy would warn of the overflows that it is given on purpose.
        with np.errstate(all="ignore"):
            update(*map(arrays.get, case.subject.arguments), **case.keywords())
    except Exception as error:
        return Failure(case, Property.RETURNS, arrays, raised=error)
    for name, x in arrays.items():
        if (byte := first_overrun(x)) is not None:
            return Failure(case, Property.GUARDS, arrays, name, overrun_byte=byte)
    if (written := different_bits(arrays["g"], case.arrays["g"])).any():
        return Failure(case, Property.GRADIENT, arrays, "g", {"g": written})
    expected = case.expected()
    # The states come first, since a wrong one also makes the weight wrong.
    masks = {name: out_of_bounds(arrays[name], expected[name]) for name in (*case.subject.state, "p")}
    if wrong := {name: mask for name, mask in masks.items() if mask.any()}:
        return Failure(case, Property.VALUES, arrays, next(iter(wrong)), wrong, expected)
    return None


def repeats(update: Update, failure: Failure) -> bool:
    """Whether the failure comes again, bit for bit. A kernel that passes need not repeat its bits."""
    return all(
        (again := run(update, failure.case)) is not None
        and not any(different_bits(again.after[name], failure.after[name]).any() for name in failure.after)
        for _ in range(2)
    )
