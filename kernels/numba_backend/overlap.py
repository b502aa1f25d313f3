"""Private: finds outputs that share memory, exactly, as csrc/runtime/overlap.c does.

Sorting by address settles nearly every call. Only tensors whose ranges meet are looked at one by one.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..protocol import Status
from ..tables import Array

_MAX_TRIES = 1 << 22

# Gives the tensor with some number, as a view.
Viewer = Callable[[int], Array]


class Clash(NamedTuple):
    status: Status
    output: int
    other: int


class _Footprint(NamedTuple):
    """The bytes [low, high), after some folds. Each of `terms` is a stride and how far it reaches."""

    low: int
    high: int
    number: int
    written: bool
    terms: list[tuple[int, int]]


def _shares_memory(a: Array, b: Array) -> Status | None:
    try:
        return Status.OVERLAP if np.shares_memory(a, b, max_work=_MAX_TRIES) else None  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError):
        return Status.MAY_OVERLAP


def overlaps_itself(x: Array) -> Status | None:
    """Two elements that collide can be moved together until, in the first axis where they differ, one is
    at zero, and both are at zero in the axes before."""
    while x.ndim:
        if status := _shares_memory(x[:1], x[1:]):
            return status
        x = x[0, ...]
    return None


def _terms(x: Array) -> list[tuple[int, int]]:
    """Shortest first, without those that only lengthen one run of bytes."""
    run, terms = x.itemsize, list[tuple[int, int]]()
    for stride, length in sorted(zip(map(abs, x.strides), x.shape, strict=True)):
        if not terms and stride <= run:
            run += stride * (length - 1)
        elif length > 1:
            terms.append((stride, stride * (length - 1)))
    return terms


def _fold(cluster: list[_Footprint]) -> list[_Footprint] | None:
    """The columns of a matrix all span nearly the whole of it, but modulo the row stride they lie side by
    side. So this drops each longest stride, and takes addresses modulo what divides those."""
    period = math.gcd(*(f.terms[-1][0] for f in cluster if f.terms))
    if period == 0:
        return None
    folded = []
    for f in cluster:
        low = (f.low - cluster[0].low) % period
        high = low + f.high - f.low - (f.terms[-1][1] if f.terms else 0)
        if high > period:
            return None
        folded.append(_Footprint(low, high, f.number, f.written, f.terms[:-1]))
    return folded


def _clusters(low: Array, high: Array, written: Array) -> Iterator[Array]:
    """The places, by address, of each run of ranges that meet and hold an output."""
    order = low.argsort(kind="stable")
    apart = low[order[1:]] >= np.maximum.accumulate(high[order[:-1]])
    if apart.all():
        return
    starts = np.flatnonzero(np.r_[True, apart])
    ends = np.r_[starts[1:], len(order)]
    suspect = (ends - starts > 1) & np.logical_or.reduceat(written[order], starts)
    for start, end in zip(starts[suspect], ends[suspect], strict=True):
        yield order[start:end]


def _ranges(cluster: list[_Footprint]) -> tuple[Array, Array, Array]:
    low, high, written = np.array([(f.low, f.high, f.written) for f in cluster]).T
    return low, high, written != 0


def _clashes(cluster: list[_Footprint], view: Viewer) -> Iterator[Clash]:
    if (folded := _fold(cluster)) is not None:
        for places in _clusters(*_ranges(folded)):
            yield from _clashes([folded[place] for place in places], view)
        return
    low, high, written = _ranges(cluster)
    for place in np.flatnonzero(written):
        a, meets = cluster[place], (low < high[place]) & (high > low[place])
        meets[place:] &= ~written[place:]
        for b in (cluster[other] for other in np.flatnonzero(meets)):
            if status := _shares_memory(view(a.number), view(b.number)):
                yield Clash(status, a.number, b.number)


def find_overlap(low: Array, high: Array, written: Array, view: Viewer) -> Clash | None:
    """Takes each tensor's range of bytes, which is from zero to zero where it has none."""
    for numbers in _clusters(low, high, written):
        cluster = [
            _Footprint(int(low[n]), int(high[n]), n, bool(written[n]), _terms(view(n)))
            for n in numbers.tolist()
        ]
        for clash in _clashes(cluster, view):
            return clash
    return None
