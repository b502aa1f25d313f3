"""Private: the memory that an optimizer owns."""

import contextlib
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import _arrays
from .._engine.engine import Engine
from .._engine.sparse import SparseGrads
from .._engine.sparse_sums import SparseSums
from .._slots.bits import Bits
from .._slots.schema import StateArray, state_arrays, sum_array
from ..kernels.devices import Device, Twins
from ..kernels.protocol import Scalar
from ..kernels.rules import Slots
from ..kernels.tables import ABSENT, RESULT, Array, Descriptor, Groups, Rows, Tally, new_records, numpy_dtype
from .binding import Binding

_CACHE_LINE = 64
_NOTHING = contextlib.nullcontext()


def _strides_like(param: Descriptor, itemsize: int) -> list[int]:
    """Dense strides in the parameter's order of axes, so that a transposed one is walked as fast as any."""
    strides = [0] * len(param.shape)
    for axis in sorted(range(len(strides)), key=lambda axis: (abs(param.strides[axis]), -axis)):
        strides[axis] = itemsize
        itemsize *= param.shape[axis]
    return strides


def _zero_bytes(size: int) -> Array:
    return np.zeros(size, np.uint8)


def zeros_in_one_allocation(
    params: Sequence[Descriptor],
    dtypes: Sequence[np.dtype[Any] | None],
    in_c_order: Container[int] = (),
    new_memory: Callable[[int], Array] = _zero_bytes,
) -> tuple[Array | None, ...]:
    """The arrays share one allocation, which gets huge pages where a small tensor alone would not."""
    sizes = [
        0 if dtype is None else -(-math.prod(param.shape) * dtype.itemsize // _CACHE_LINE) * _CACHE_LINE
        for param, dtype in zip(params, dtypes, strict=True)
    ]
    memory = new_memory(sum(sizes) + _CACHE_LINE)
    offset = -memory.ctypes.data % _CACHE_LINE
    arrays: list[Array | None] = [None] * len(params)
    for row, (param, dtype) in enumerate(zip(params, dtypes, strict=True)):
        if dtype is not None:
            strides = None if row in in_c_order else _strides_like(param, dtype.itemsize)
            arrays[row] = np.ndarray(param.shape, dtype, memory, offset, strides)
        offset += sizes[row]
    return tuple(arrays)


class OwnedArrays(NamedTuple):
    """An array for each parameter that has one, and the column through which calls reach those."""

    arrays: tuple[Any, ...]
    column: _arrays.Column
    twins: Twins | None = None  # on a GPU, the memory that `column` describes


class Grouping(NamedTuple):
    """The parameters' groups, and what multiplies the learning rate in each."""

    groups: Groups
    lr_scales: Array


class HostState:
    """An optimizer's state in host memory, which starts as zeros.

    A load builds a new state, and so takes effect in one assignment or not at all. `DeviceState` overrides
    `add_to_sums`, and the methods from `regroup` on.

    Attributes:
        owned: The state's arrays, under the names of their columns.
        sums: The memory of the dense sums. Once a gradient has been sparse, only some rows have any.
    """

    twins: Twins | None = None
    _device: Device | None = None
    _rate: Scalar | None

    def __init__(self, binding: Binding, grouping: Grouping, slots: Slots, seed: int, bits: Bits) -> None:
        self.binding, self.slots, self.seed, self.bits = binding, slots, seed, bits
        params = binding.descriptors
        kinds: dict[str, dict[int, StateArray]] = {}
        for row, param in enumerate(params):
            for kind in state_arrays(slots, param.dtype, bits):
                kinds.setdefault(kind.column, {})[row] = kind
        in_c_order = {row for row, param in enumerate(params) if bits.rounds_at_random(param.dtype)}
        self.owned = {name: self.own(name, self._zeros(rows, in_c_order)) for name, rows in kinds.items()}
        self.sums: OwnedArrays | None = None
        self.tally = Tally(len(params), self._device)
        self.sparse_sums = SparseSums(self.tally)
        self.counts = np.zeros(len(params), np.int64)
        self.result = new_records(RESULT, 1)
        self.regroup(grouping)

    def _zeros(self, kinds: Mapping[int, StateArray], in_c_order: Container[int]) -> tuple[Array | None, ...]:
        """An array for each row that `kinds` lists."""
        layouts = list(self.binding.descriptors)
        for row, kind in kinds.items():
            layouts[row] = layouts[row]._replace(shape=kind.shape(layouts[row].shape))
        dtypes = [numpy_dtype(kinds[row].dtype) if row in kinds else None for row in range(len(layouts))]
        return zeros_in_one_allocation(layouts, dtypes, in_c_order, self._new_memory)

    def _zero_sums(self, rows: Iterable[int]) -> tuple[Array | None, ...]:
        return self._zeros({row: sum_array(self.binding.descriptors[row].dtype) for row in rows}, ())

    def new_sums(self) -> OwnedArrays:
        # To the user, a gradient of the wrong shape differs from its parameter.
        return self.own("params", self._zero_sums(range(len(self.counts))))

    def dense_sums(self, rows: Sequence[int]) -> tuple[Array | None, ...]:
        """Returns the dense sums, having allocated those that `rows` lacked. It works on the host only."""
        old = self.sums.arrays if self.sums else (None,) * len(self.counts)
        if (lacking := {row for row in rows if old[row] is None}) or self.sums is None:
            new = self._zero_sums(lacking)
            self.sums = self.own(
                "params", tuple(new[row] if row in lacking else its for row, its in enumerate(old))
            )
        return self.sums.arrays

    @property
    def sums_are_dense(self) -> bool:
        """Whether `sums`, once it is made, has every row and is all that there is."""
        return not (self.sparse_sums or (self.sums and self.sums.column.dtypes & 1 << ABSENT))

    def add_to_sums(self, engine: Engine, grads: _arrays.Column, sparse: SparseGrads | None) -> None:
        if sparse or not self.sums_are_dense:
            self.sparse_sums.add(engine, self.binding.column, grads, sparse or {}, self.dense_sums)
            return
        self.sums = self.sums or self.new_sums()
        engine.accumulate(self.sums.column, grads, tally=self.tally)

    def pending_sums(self, engine: Engine) -> list[Any]:
        """For each row an array, SparseRows, or None if its sum has no term."""
        sparse, dense = self.sparse_sums.totals(engine), self.dense_sums(())
        return [sparse.get(row, dense[row]) if terms else None for row, terms in enumerate(self.tally.terms)]

    def column(self, name: str) -> _arrays.Column | None:
        return self.owned[name].column if name in self.owned else None

    def blank(self, seed: int) -> "HostState":
        return HostState(self.binding, self.grouping, self.slots, seed, self.bits)

    def everything_owned(self) -> list[OwnedArrays | None]:
        return [*self.owned.values(), self.sums]

    @property
    def nbytes(self) -> int:
        arrays = (array for owned in self.everything_owned() if owned for array in owned.arrays)
        return self.sparse_sums.nbytes + sum(array.nbytes for array in arrays if array is not None)

    def rows_for(self, grouping: Grouping) -> Rows:
        groups = grouping.groups
        seeded = [group._replace(seed=self.seed) for group in groups.groups]
        return Rows(Groups(seeded, groups.group_of_row), self.counts)

    def regroup(self, grouping: Grouping) -> None:
        self.grouping, self.rows, self._rate = grouping, self.rows_for(grouping), None

    _new_memory = staticmethod(_zero_bytes)

    def own(self, name: str, arrays: tuple[Array | None, ...]) -> OwnedArrays:
        return OwnedArrays(arrays, _arrays.read_entries(name, self.binding.structure, arrays))

    def set_rate(self, lr: Scalar) -> None:
        if lr != self._rate:
            self._rate = None
            np.multiply(self.grouping.lr_scales, lr, out=self.rows.groups.rates)
            self._rate = lr

    def total(self, name: str) -> int:
        return int(self.result[name][0])

    def accumulated(self) -> int:
        return self.tally.batches.item()

    def using_the_sum(self) -> contextlib.AbstractContextManager[None]:
        """Wraps the step that empties the sum."""
        return _NOTHING

    def clear_sum(self) -> None:
        self.tally.clear()

    def within_reach(self, column: _arrays.Column) -> _arrays.Column:
        """Gives the values of `column` on the state's own device, where a call can read them."""
        return column

    def on_host(self) -> "HostState":
        return self

    def replaced_by(self, host: "HostState") -> "HostState":
        return host
