"""Private: the memory that an optimizer owns."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import _arrays
from .._slots.bits import FULL, Bits, count_blocks
from ..kernels.devices import Twins
from ..kernels.protocol import Scalar
from ..kernels.tables import (
    RESULT,
    UINT8,
    Array,
    Descriptor,
    Groups,
    Rows,
    Tally,
    full_precision,
    new_records,
    numpy_dtype,
)
from .binding import Binding

_CACHE_LINE = 64
_NOTHING = contextlib.nullcontext()


def _strides_like(param: Descriptor, itemsize: int) -> list[int]:
    """Dense, with the axes in the parameter's order, so that a transposed one is walked as fast as any."""
    strides = [0] * len(param.shape)
    for axis in sorted(range(len(strides)), key=lambda axis: (abs(param.strides[axis]), -axis)):
        strides[axis] = itemsize
        itemsize *= param.shape[axis]
    return strides


def _zero_bytes(size: int) -> Array:
    return np.zeros(size, np.uint8)


def zeros_in_one_block(
    params: Sequence[Descriptor],
    dtypes: Sequence[np.dtype[Any] | None],
    in_c_order: Sequence[bool] = (),
    new_block: Callable[[int], Array] = _zero_bytes,
) -> tuple[Array | None, ...]:
    """All from one block, which gets huge pages where a small tensor alone would not."""
    itemsizes = [0 if dtype is None else dtype.itemsize for dtype in dtypes]
    sizes = [
        -(-math.prod(param.shape) * itemsize // _CACHE_LINE) * _CACHE_LINE
        for param, itemsize in zip(params, itemsizes, strict=True)
    ]
    block = new_block(sum(sizes) + _CACHE_LINE)
    offset = -block.ctypes.data % _CACHE_LINE
    arrays: list[Array | None] = []
    in_c_order = in_c_order or [False] * len(params)
    for param, dtype, itemsize, size, c_order in zip(
        params, dtypes, itemsizes, sizes, in_c_order, strict=True
    ):
        strides = None if c_order else _strides_like(param, itemsize)
        arrays.append(None if dtype is None else np.ndarray(param.shape, dtype, block, offset, strides))
        offset += size
    return tuple(arrays)


class Slot(NamedTuple):
    """One array for each parameter that needs it."""

    arrays: tuple[Any, ...]
    column: _arrays.Column


def column_of(slot: Slot | None) -> _arrays.Column | None:
    return None if slot is None else slot.column


class State:
    """Starts as zeros. Loading builds a new one, so that it takes effect in one assignment or not at all.

    This is the state in host memory. The methods from `set_rates` on are what a GPU's does differently.
    """

    twins: Twins | None = None

    def __init__(
        self, binding: Binding, groups: Groups, *, amsgrad: bool, seed: int, bits: Bits = FULL
    ) -> None:
        self.binding, self.seed, self.bits = binding, seed, bits
        dtypes = [param.dtype for param in binding.descriptors]
        in_c_order = list(map(bits.rounds_at_random, dtypes))
        self.moments = {
            name: self._slot(
                name, [bits.moment_dtype(dtype, second=name != "m") for dtype in dtypes], in_c_order
            )
            for name in ("m", "v", "v_max")[: 2 + amsgrad]
        }
        self.scales = {name: self._scales(name) for name in self.moments if bits.moment == 8}
        masters = list(map(bits.master_dtype, dtypes))
        self.masters = self._slot("masters", masters, in_c_order) if any(masters) else None
        self.sums: Slot | None = None
        self.tally = Tally(len(dtypes))
        seeded = Groups([group._replace(seed=seed) for group in groups.groups], groups.group_of_row)
        self.rows = Rows(seeded, np.zeros(len(dtypes), np.int64))
        self.result = new_records(RESULT, 1)

    @staticmethod
    def _new_block(size: int) -> Array:
        return _zero_bytes(size)

    def _read(self, name: str, arrays: tuple[Array | None, ...]) -> Slot:
        return Slot(arrays, _arrays.read_entries(name, self.binding.structure, arrays))

    def _slot(self, name: str, codes: Sequence[int | None], in_c_order: Sequence[bool] = ()) -> Slot:
        dtypes = [None if code is None else numpy_dtype(code) for code in codes]
        return self._read(
            name, zeros_in_one_block(self.binding.descriptors, dtypes, in_c_order, self._new_block)
        )

    def _scales(self, name: str) -> Slot:
        blocks = [p._replace(shape=(count_blocks(math.prod(p.shape)),)) for p in self.binding.descriptors]
        return self._read(
            f"{name}_scales",
            zeros_in_one_block(
                blocks, [numpy_dtype(UINT8)] * len(blocks), [True] * len(blocks), self._new_block
            ),
        )

    def blank(self, seed: int) -> "State":
        return State(
            self.binding, self.rows.groups, amsgrad="v_max" in self.moments, seed=seed, bits=self.bits
        )

    def new_sums(self) -> Slot:
        dtypes = [full_precision(param.dtype) for param in self.binding.descriptors]
        # To the user, a gradient of the wrong shape differs from its parameter.
        return self._slot("params", dtypes)

    def slots(self) -> list[Slot | None]:
        return [*self.moments.values(), *self.scales.values(), self.masters, self.sums]

    @property
    def nbytes(self) -> int:
        return sum(
            array.nbytes for slot in self.slots() if slot for array in slot.arrays if array is not None
        )

    def set_rates(self, lr_scales: Array, lr: Scalar) -> None:
        np.multiply(lr_scales, lr, out=self.rows.groups.rates)

    def total(self, name: str) -> int:
        return int(self.result[name][0])

    def accumulated(self) -> int:
        return int(self.tally.batches[0])

    def adding(self, grads: _arrays.Column) -> contextlib.AbstractContextManager[None]:
        """Goes around the call that adds `grads` to the sum."""
        return _NOTHING

    def using_the_sum(self) -> contextlib.AbstractContextManager[None]:
        """Goes around the call that empties it."""
        return _NOTHING

    def clear_sum(self) -> None:
        self.tally.clear()

    def receiving(self, column: _arrays.Column) -> contextlib.AbstractContextManager[_arrays.Column]:
        """What a call should write, for its results to end up in `column`, of dense NumPy arrays."""
        return contextlib.nullcontext(column)

    def within_reach(self, column: _arrays.Column) -> _arrays.Column:
        """Its values, where a call can read them."""
        return column

    def on_host(self) -> "State":
        return self

    def replaced_by(self, host: "State") -> "State":
        return host
