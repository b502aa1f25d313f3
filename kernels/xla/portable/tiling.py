"""Private: which leaves get a Pallas kernel, and how it walks them.

A TPU keeps an array in tiles over two of its axes, and XLA picks the two that waste the least padding. A
kernel takes its operands row-major, so XLA would copy any other leaf in and out, as it would a flattened one.
Transposing to the stored order instead costs nothing.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

Shape = tuple[int, ...]

# The most that fits in every TPU's fast memory with AMSGrad, a master and double buffering. Padding counts.
BLOCK_ELEMENTS = 128 * 1024
_LANES = 128
_SUBLANES = 8
# Rows of 16-bit values are packed in pairs.
_BLOCK_ROWS = 2 * _SUBLANES
# Mosaic cannot load float16, and a TPU has no float64.
_KERNEL_DTYPES = (jnp.float32, jnp.bfloat16, jnp.int16)


class Tiling(NamedTuple):
    order: Shape  # the axes as stored, outermost first
    shape: Shape  # in that order
    block: Shape

    @property
    def grid(self) -> Shape:
        return tuple(-(-size // step) for size, step in zip(self.shape, self.block, strict=True))

    def as_stored(self, x: Array) -> Array:
        return x.transpose(self.order)

    def as_given(self, x: Array) -> Array:
        return x.transpose([self.order.index(axis) for axis in range(x.ndim)])


def plan(operands: Sequence[Array]) -> Tiling | None:
    """For operands of one shape. None where a kernel would add copies or could not compile."""
    shape = operands[0].shape
    if math.prod(shape) <= 1 or any(x.dtype not in _KERNEL_DTYPES for x in operands):
        return None
    order, *others = {stored_order(shape, x.dtype.itemsize) for x in operands}
    if others:
        return None
    stored = tuple(shape[axis] for axis in order)
    return Tiling(order, stored, _block(stored))


def stored_order(shape: Shape, itemsize: int) -> Shape:
    """XLA's default layout on a TPU, which a lowering cannot ask for. The TPU checks compare the two."""
    if len(shape) < 2:
        return tuple(range(len(shape)))

    def padded_size(tiled: Shape) -> int:
        columns, rows = (shape[axis] for axis in tiled)
        tile_rows = min(_SUBLANES, max(4 // itemsize, 1 << (rows - 1).bit_length()))
        return math.prod(shape) // (rows * columns) * _round_up(rows, tile_rows) * _round_up(columns, _LANES)

    # Ties go to the later axes.
    tiled = min(itertools.permutations(reversed(range(len(shape))), 2), key=padded_size)
    return (*(axis for axis in range(len(shape)) if axis not in tiled), *reversed(tiled))


def _block(shape: Shape) -> Shape:
    """As many elements as fit, from the innermost axis out. A tiled axis is whole, or cut between tiles."""
    if len(shape) == 1:
        # A kernel's registers hold a vector in one of their rows.
        return (min(shape[0], BLOCK_ELEMENTS // _SUBLANES),)
    block = [min(shape[-1], BLOCK_ELEMENTS // _BLOCK_ROWS)]
    room = BLOCK_ELEMENTS // _round_up(block[0], _LANES)
    for size, unit in zip(shape[-2::-1], (_BLOCK_ROWS, *[1] * (len(shape) - 2)), strict=True):
        block.insert(0, min(size, room // unit * unit))
        room //= _round_up(block[0], unit)
    return tuple(block)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
