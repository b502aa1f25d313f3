"""Private module: arrays in any memory layout, with guard bytes around and between their elements."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._engine.options import integer
from ..kernels.tables import Array
from ._floats import bits

_GUARD = 0xA5
_MARGIN = 256  # bytes: more than any vector loop could overrun by
ALIGNMENT = 64


class Layout(NamedTuple):
    """How an array of any shape lies in memory. The default is C-contiguous and aligned to 64 bytes.

    `rotation` is how far the axes are rotated in memory; 1 transposes a matrix. `steps` are those of a slice
    along each axis, innermost first and repeated as needed; a negative one reverses its axis.
    `misalignment` is in bytes past a multiple of 64, and need not be a whole number of elements.
    """

    rotation: int = 0
    steps: tuple[int, ...] = (1,)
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


def checked_layout(layout: object) -> Layout:
    if not isinstance(layout, Layout):
        raise TypeError(f"a layout must be a Layout, not {layout!r}")
    if not isinstance(layout.steps, tuple):
        raise TypeError(f"a layout's steps must be a tuple, unlike those of {layout}")
    if not layout.steps or 0 in layout.steps or layout.misalignment < 0:
        raise ValueError(f"a layout needs steps other than 0 and no negative misalignment, unlike {layout}")
    return layout


def place(x: ArrayLike, layout: Layout = DENSE, *, margin: int = _MARGIN) -> Array:
    """A copy of `x` in `layout`, with guard bytes between its elements and `margin` of them on each side."""
    x, layout, margin = np.asarray(x), checked_layout(layout), integer("margin", margin, 0, 2**62)
    strides, span, start = [0] * x.ndim, x.itemsize, 0
    for position, step in zip(reversed(range(x.ndim)), itertools.cycle(layout.steps)):
        axis = (position + layout.rotation) % x.ndim
        strides[axis] = span * step
        length = max(x.shape[axis], 1)
        start += span * max(-step, 0) * (length - 1)
        span *= abs(step) * length
    buffer = np.full(span + 2 * margin + ALIGNMENT + layout.misalignment, _GUARD, np.uint8)
    start += margin + -(buffer.ctypes.data + margin) % ALIGNMENT + layout.misalignment
    placed: Array = np.ndarray(x.shape, x.dtype, buffer, start, strides)
    bits(placed)[...] = bits(x)
    return placed


def first_overrun(placed: Array) -> int | None:
    """The lowest guard byte that was written, counted from the first element."""
    if not (isinstance(base := placed.base, np.ndarray) and base.dtype == np.uint8 and base.ndim == 1):
        raise ValueError("only an array that place() returned has guards")
    buffer, start = base.copy(), placed.ctypes.data - base.ctypes.data
    guard = np.full(placed.itemsize, _GUARD, np.uint8).view(bits(placed).dtype)[0]
    np.ndarray(placed.shape, guard.dtype, buffer, start, placed.strides)[...] = guard
    damaged = np.flatnonzero(buffer != _GUARD)
    return int(damaged[0] - start) if damaged.size else None


def assert_guards_intact(placed: Array, name: str = "array") -> None:
    """Raises AssertionError if anything but the elements of an array from `place` was written."""
    if (byte := first_overrun(placed)) is not None:
        raise AssertionError(f"{name} was overrun at byte {byte} from its first element")
