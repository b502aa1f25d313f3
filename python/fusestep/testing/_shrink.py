"""Private module: makes a failing case as small and plain as it can be, so that what remains is the cause.

Hypothesis would shrink the draws behind a case, and a seed has no simpler neighbour. This module works on the
case itself, so it can keep just the failing element, and copes with a kernel that fails only now and then.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from ._cases import Case
from ._floats import ramp, wide
from ._layouts import DENSE
from ._trial import Failure, Property, Update, run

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
    return case.shape, case.layouts, case.scalars, [x.tobytes() for x in case.arrays.values()]


def _indexed(case: Case, index: object) -> Case:
    return case.with_arrays(**{name: x[index] for name, x in case.arrays.items()})  # type: ignore[call-overload]


def _reshaped(case: Case, shape: tuple[int, ...]) -> Case:
    """The case in another shape, filled with its first elements, which repeat if there are too few."""
    return case.with_arrays(**{name: np.resize(x, shape) for name, x in case.arrays.items()})


def shorter(length: int) -> list[int]:
    """The lengths to try: every short one, since each has another tail, and then ever smaller cuts."""
    cuts = (length - (length >> shift) for shift in range(1, length.bit_length()))
    return sorted({*range(1, min(length, 10)), *cuts})


def _smaller(failure: Failure) -> Iterator[Case]:
    case, shape = failure.case, failure.case.shape
    if failure.wrong and math.prod(shape) > 1:
        yield _reshaped(_indexed(case, failure.index), (1,))
    if len(shape) > 1:
        yield _reshaped(case, (math.prod(shape),))
        yield from (_indexed(case, (*[slice(None)] * axis, 0)) for axis, n in enumerate(shape) if n)
    for axis, length in enumerate(shape):
        for kept in shorter(length):
            for part in (slice(kept), slice(-kept, None)):
                yield _indexed(case, (*[slice(None)] * axis, part))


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
    fills = [1, 0] if name in ("p", "g") else [0, 1]
    rounded = np.array([float(f"{element:.0e}") for element in x.flat] if x.size < 100 else x).reshape(
        x.shape
    )
    options = [*(np.full(x.shape, fill) for fill in fills), ramp(x.shape)]
    if failure.wrong:
        options += [np.full(x.shape, each[failure.index]) for each in (rounded, x)]
    return [case.with_arrays(**{name: option}) for option in (*options, rounded)]


class _Shrinker:
    def __init__(self, update: Update, failure: Failure) -> None:
        self._update, self.best = update, failure

    def take_first(self, candidates: Iterable[Case]) -> bool:
        """Candidates come simplest first, so none after the present case is of interest."""
        for case in candidates:
            if _identity(case) == _identity(self.best.case):
                break
            failure = run(self._update, case)
            if failure and failure.broken is self.best.broken and _excess(failure) >= _excess(self.best):
                self.best = failure
                return True
        return False

    def round(self) -> None:
        while self.take_first(_plainer_layouts(self.best.case)) or self.take_first(_smaller(self.best)):
            pass
        for name, choices in self.best.case.subject.choices.items():
            self.take_first(self.best.case.with_scalars(**{name: choice}) for choice in choices)
        for name in reversed(self.best.case.arrays):
            self.take_first(_plainer_values(self.best, name))


def shrink(update: Update, failure: Failure) -> Failure:
    shrinker = _Shrinker(update, failure)
    for _ in range(_ROUNDS):
        before = shrinker.best
        shrinker.round()
        if shrinker.best is before:
            break
    return shrinker.best
