"""Arrays in any memory layout, with guard bytes around and between their elements."""

import itertools
from typing import NamedTuple

import numpy as np

_GUARD = 0xA5
_MARGIN = 256  # bytes: more than any vector loop could overrun by
_ALIGNMENT = 64


class Layout(NamedTuple):
    # How far the axes are rotated in memory; 1 transposes a matrix.
    rotation: int = 0
    # The steps along the axes, innermost first and repeated as needed. A negative one reverses its axis.
    steps: tuple[int, ...] = (1,)
    # Bytes past a cache line, which need not be a whole number of elements.
    misalignment: int = 0


DENSE = Layout()
NAMED = {
    "dense": DENSE,
    "transposed": Layout(rotation=1),
    "strided": Layout(steps=(2,)),
    "padded rows": Layout(steps=(1, 2)),
    "reversed": Layout(steps=(-1,)),
    "misaligned": Layout(misalignment=1),
}


def place(x, layout=DENSE):
    """A copy of `x` in a guarded buffer of its own."""
    strides, span, start = [0] * x.ndim, x.itemsize, 0
    for position, step in zip(reversed(range(x.ndim)), itertools.cycle(layout.steps)):
        axis = (position + layout.rotation) % x.ndim
        strides[axis] = span * step
        length = max(x.shape[axis], 1)
        start += span * max(-step, 0) * (length - 1)
        span *= abs(step) * length
    buffer = np.full(span + 2 * _MARGIN + _ALIGNMENT + layout.misalignment, _GUARD, np.uint8)
    start += _MARGIN + -buffer.ctypes.data % _ALIGNMENT + layout.misalignment
    placed = np.ndarray(x.shape, x.dtype, buffer, start, strides)
    placed.view(f"u{x.itemsize}")[...] = x.view(f"u{x.itemsize}")
    return placed


def assert_guards_intact(placed, name="array"):
    """Checks that only the elements of an array from `place` were written."""
    buffer, unsigned = placed.base.copy(), f"u{placed.itemsize}"
    start = placed.ctypes.data - placed.base.ctypes.data
    guard = np.full(placed.itemsize, _GUARD, np.uint8).view(unsigned)[0]
    np.ndarray(placed.shape, unsigned, buffer, start, placed.strides)[...] = guard
    if (damaged := np.flatnonzero(buffer != _GUARD)).size:
        raise AssertionError(f"{name} was overrun at byte {damaged[0] - start} from its first element")
