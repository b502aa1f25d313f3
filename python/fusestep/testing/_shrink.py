"""Private module: makes a failing case as small and plain as it can be, so that what remains is the cause.

Hypothesis would shrink the draws behind a case, and a seed has no simpler neighbour. This module works on the
case itself, so it can keep just the failing element, and copes with a kernel that fails only now and then.
"""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ._floats import ramp, wide
from ._layouts import DENSE
from ._trial import Case, Failure, Function, Property, run

# One simplification can allow another, but more rounds than these seldom find anything.
_ROUNDS = 3
# A case that only just fails would pass on a machine that rounds otherwise.
_CLEAR_EXCESS = 8.0


@np.errstate(all="ignore")
def _excess(failure: Failure) -> float:
    """By how many times its bound the worst element is off, up to what counts as clear."""
    if failure.broken is not Property.VALUES:
        return _CLEAR_EXCESS
    value, error = failure.expected[failure.name]
    ratios = np.asarray(abs(wide(failure.after[failure.name]) - value) / error)[failure.wrong[failure.name]]
    return float(np.fmin(ratios, _CLEAR_EXCESS).max())


def _identity(case: Case) -> object:
    return case.layouts, case.scalars, [(x.shape, x.tobytes()) for x in case.arrays.values()]


def shorter(length: int) -> list[int]:
    """The lengths to try: every short one, since each has another tail, and then ever smaller cuts."""
    cuts = (length - (length >> shift) for shift in range(1, length.bit_length()))
    return sorted({*range(1, min(length, 10)), *cuts})


def cuts(case: Case, names: list[str]) -> Iterator[Case]:
    """The case with fewer axes or shorter ones in the arrays `names`, which have one shape."""

    def indexed(axis: int, part: int | slice) -> Case:
        return case.with_arrays(**{name: case.arrays[name][(*[slice(None)] * axis, part)] for name in names})

    shape = case.arrays[names[0]].shape
    if len(shape) > 1:
        yield case.with_arrays(**{name: case.arrays[name].ravel() for name in names})
        yield from (indexed(axis, 0) for axis, length in enumerate(shape) if length)
    for axis, length in enumerate(shape):
        for kept in shorter(length):
            yield from (indexed(axis, part) for part in (slice(kept), slice(-kept, None)))


def smaller_alike(failure: Failure) -> Iterator[Case]:
    """Smaller cases for a function of single elements, whose arrays all have one shape."""
    case = failure.case
    if failure.wrong and math.prod(case.shape) > 1:
        yield case.with_arrays(**{name: [x[failure.index]] for name, x in case.arrays.items()})
    yield from cuts(case, list(case.arrays))


def _plainer_layouts(case: Case) -> Iterator[Case]:
    for names in (list(case.arrays), *([name] for name in case.arrays)):
        for fields in (DENSE._fields, *([field] for field in DENSE._fields)):
            plain = {field: getattr(DENSE, field) for field in fields}
            layouts = {name: case.layouts[name]._replace(**plain) for name in names}
            if case.layouts | layouts != case.layouts:
                yield case.with_layouts(**layouts)


@np.errstate(all="ignore")
def _plainer_values(failure: Failure, name: str) -> list[Case]:
    case, x = failure.case, wide(failure.case.arrays[name])
    fills = [0, 1] if name in case.subject.state else [1, 0]
    if x.size < 100:
        rounded = np.array([float(f"{element:.0e}") for element in x.flat]).reshape(x.shape)
    else:
        rounded = np.where(abs(x) == abs(x).max(), x, 0)  # only the largest element stays
    options = [*(np.full(x.shape, fill) for fill in fills), ramp(x.shape)]
    if failure.wrong and x.shape == failure.wrong[failure.name].shape:
        options += [np.full(x.shape, each[failure.index]) for each in (rounded, x)]
    return [case.with_arrays(**{name: option}) for option in (*options, rounded)]


def shrink(function: Function, failure: Failure, smaller: Callable[[Failure], Iterable[Case]]) -> Failure:
    def take_first(candidates: Iterable[Case]) -> bool:
        """Candidates come simplest first, so none after the present case is of interest."""
        nonlocal failure
        for case in candidates:
            if _identity(case) == _identity(failure.case):
                break
            found = run(function, case)
            if found and found.broken is failure.broken and _excess(found) >= _excess(failure):
                failure = found
                return True
        return False

    for _ in range(_ROUNDS):
        before = failure
        while take_first(_plainer_layouts(failure.case)) or take_first(smaller(failure)):
            pass
        for name, choices in failure.case.subject.choices.items():
            take_first(failure.case.with_scalars(**{name: choice}) for choice in choices)
        for name in reversed(failure.case.arrays):
            take_first(_plainer_values(failure, name))
        if failure is before:
            break
    return failure
