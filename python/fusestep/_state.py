"""Private: the memory that an optimizer owns."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from . import _arrays
from ._binding import Binding
from .kernels.tables import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT16,
    RESULT,
    Array,
    Descriptor,
    Groups,
    Rows,
    Tally,
    new_records,
    numpy_dtype,
)

_MASTER_DTYPES = {BFLOAT16: numpy_dtype(INT16), FLOAT16: numpy_dtype(FLOAT32)}
_CACHE_LINE = 64


def full_precision(param: Descriptor) -> np.dtype[Any]:
    return numpy_dtype(FLOAT64 if param.dtype == FLOAT64 else FLOAT32)


def _strides_like(param: Descriptor, itemsize: int) -> list[int]:
    """Dense, with the axes in the parameter's order, so that a transposed one is walked as fast as any."""
    strides = [0] * len(param.shape)
    for axis in sorted(range(len(strides)), key=lambda axis: (abs(param.strides[axis]), -axis)):
        strides[axis] = itemsize
        itemsize *= param.shape[axis]
    return strides


def _zeros(params: Sequence[Descriptor], dtypes: Sequence[np.dtype[Any] | None]) -> tuple[Array | None, ...]:
    """All from one block, which gets huge pages where a small tensor alone would not."""
    sizes = [
        0 if dtype is None else -(-math.prod(param.shape) * dtype.itemsize // _CACHE_LINE) * _CACHE_LINE
        for param, dtype in zip(params, dtypes, strict=True)
    ]
    block = np.zeros(sum(sizes) + _CACHE_LINE, np.uint8)
    offset = -block.ctypes.data % _CACHE_LINE
    arrays: list[Array | None] = []
    for param, dtype, size in zip(params, dtypes, sizes, strict=True):
        arrays.append(
            None
            if dtype is None
            else np.ndarray(param.shape, dtype, block, offset, _strides_like(param, dtype.itemsize))
        )
        offset += size
    return tuple(arrays)


class Slot(NamedTuple):
    """One array for each parameter that needs it."""

    arrays: tuple[Any, ...]
    column: _arrays.Column


class State:
    """Starts as zeros. Loading builds a new one, so that it takes effect in one assignment or not at all."""

    def __init__(self, binding: Binding, groups: Groups, *, amsgrad: bool, seed: int) -> None:
        self.binding = binding
        self.seed = seed
        self.m, self.v = self._slot("m"), self._slot("v")
        self.v_max = self._slot("v_max") if amsgrad else None
        masters = [_MASTER_DTYPES.get(param.dtype) for param in binding.descriptors]
        self.masters = self._slot("masters", masters) if any(dtype is not None for dtype in masters) else None
        self.sums: Slot | None = None
        self.tally = Tally(len(masters))
        self.rows = Rows(groups, np.zeros(len(masters), np.int64))
        self.result = new_records(RESULT, 1)

    def _slot(self, name: str, dtypes: Sequence[np.dtype[Any] | None] | None = None) -> Slot:
        params = self.binding.descriptors
        arrays = _zeros(params, dtypes or [full_precision(param) for param in params])
        return Slot(arrays, _arrays.read_entries(name, self.binding.structure, arrays))

    def blank(self) -> "State":
        return State(self.binding, self.rows.groups, amsgrad=self.v_max is not None, seed=self.seed)

    def new_sums(self) -> Slot:
        # To the user, a gradient of the wrong shape differs from its parameter.
        return self._slot("params")

    @property
    def nbytes(self) -> int:
        slots = self.m, self.v, self.v_max, self.masters, self.sums
        return sum(array.nbytes for slot in slots if slot for array in slot.arrays if array is not None)
