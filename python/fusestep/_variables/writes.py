"""Private: the writes of any kind of variable, checked and reduced to one form."""

import abc
from typing import Any, Self

import numpy as np

from . import narrow, replicas, values
from .reads import Reads, read_if_variable
from .replicas import Write
from .slices import IndexedSlices, check_sparse_delta, entries_in

_UNDEFINED_OPS = {"b": ("add", "sub", "mul", "div", "min", "max"), "c": ("min", "max")}


class Writes(Reads):
    """Writes act on the storage at full precision. They always lock, whatever `use_locking` says."""

    __slots__ = ("_serial",)

    # Tells this storage from all others, past and present. A wrapper has that of the variable that it wraps.
    _serial: int

    @abc.abstractmethod
    def _write(self, write: Write) -> None: ...

    def _after_assignment(self) -> Self:
        return self

    def _storable(self, op: str, value: Any) -> Any:
        if op in _UNDEFINED_OPS.get(self._dtype.kind, ()):
            raise TypeError(f"{self._label} is {self._dtype}, for which {op!r} is not defined")
        label = f"the value for {self._label}"
        array, read_dtype = values.as_array(label, read_if_variable(value)), self._read_dtype
        reads_round = values.is_rounding(self._dtype, read_dtype)
        if reads_round and array.dtype == read_dtype:
            raise ValueError(
                f"{label} is {read_dtype}, as reads are in this scope, and would round its {self._dtype} "
                f"storage; compute it outside the scope, or convert it to {self._dtype}"
            )
        if op == "update" and self._serial in (narrow.sources_of(value) or ()):
            raise ValueError(
                f"{label} was computed from its autocast read, and would round its {self._dtype} storage; "
                "compute it outside the scope or from numpy(), or write the change with assign_sub"
            )
        # Inside `run` the traced program shows where a value came from. Outside, JAX keeps no record.
        if op == "update" and reads_round and values.is_from_jax(value) and replicas.replica() is None:
            raise ValueError(
                f"{label} is a JAX array, which may hold its autocast read and would then round its "
                f"{self._dtype} storage; compute and assign it outside the scope, or write the change with "
                "assign_sub"
            )
        return values.convert(label, array, self._dtype, self._backend)

    def _assign(self, op: str, value: Any, read_value: bool) -> Self | None:
        array = self._storable(op, value)
        if array.shape != self._shape:
            raise ValueError(f"the value has shape {array.shape}, but {self._label} has shape {self._shape}")
        self._write(Write(op, array))
        return self._after_assignment() if read_value else None

    def _scatter(self, op: str, indices: Any, updates: Any) -> Self:
        coordinates, updates = entries_in(self._label, indices, updates, self._shape)
        if op == "div" and not values.is_traced(updates) and (updates == 0).any():
            raise ValueError(f"a divisor for {self._label} is zero in {self._dtype}")
        self._write(Write(op, updates, coordinates))
        return self

    def _scatter_rows(self, op: str, slices: IndexedSlices) -> Self:
        check_sparse_delta(self._label, slices, self._shape)
        updates = self._storable(op, slices.values)
        if not updates.ndim:
            updates = values.namespace(updates).broadcast_to(updates, slices.indices.shape + self._shape[1:])
        return self._scatter(op, slices.indices[..., None], updates)

    def _scatter_nd(self, op: str, indices: Any, updates: Any) -> Self:
        return self._scatter(op, values.as_indices(read_if_variable(indices)), self._storable(op, updates))

    def assign(
        self, value: Any, use_locking: bool | None = None, name: str | None = None, read_value: bool = True
    ) -> Self | None:
        """Stores `value`, of exactly this shape. Returns the variable, or None without `read_value`."""
        return self._assign("update", value, read_value)

    def assign_add(
        self, delta: Any, use_locking: bool | None = None, name: str | None = None, read_value: bool = True
    ) -> Self | None:
        """Adds `delta`; otherwise like `assign`."""
        return self._assign("add", delta, read_value)

    def assign_sub(
        self, delta: Any, use_locking: bool | None = None, name: str | None = None, read_value: bool = True
    ) -> Self | None:
        """Subtracts `delta`; otherwise like `assign`."""
        return self._assign("sub", delta, read_value)

    def load(self, value: Any) -> None:
        """The same as `assign`, with no result."""
        self._assign("update", value, read_value=False)

    def scatter_update(
        self, sparse_delta: IndexedSlices, use_locking: bool = False, name: str | None = None
    ) -> Self:
        """Replaces rows, in order, so that the last duplicate wins. The values may be one scalar."""
        return self._scatter_rows("update", sparse_delta)

    def scatter_add(
        self, sparse_delta: IndexedSlices, use_locking: bool = False, name: str | None = None
    ) -> Self:
        """Adds to rows, in order, so that duplicates compound."""
        return self._scatter_rows("add", sparse_delta)

    def scatter_sub(
        self, sparse_delta: IndexedSlices, use_locking: bool = False, name: str | None = None
    ) -> Self:
        """Subtracts from rows."""
        return self._scatter_rows("sub", sparse_delta)

    def scatter_mul(
        self, sparse_delta: IndexedSlices, use_locking: bool = False, name: str | None = None
    ) -> Self:
        """Multiplies rows."""
        return self._scatter_rows("mul", sparse_delta)

    def scatter_div(
        self, sparse_delta: IndexedSlices, use_locking: bool = False, name: str | None = None
    ) -> Self:
        """Divides rows. Integers are truncated toward zero, and a zero divisor is an error."""
        return self._scatter_rows("div", sparse_delta)

    def scatter_min(
        self, sparse_delta: IndexedSlices, use_locking: bool = False, name: str | None = None
    ) -> Self:
        """Keeps the smaller elements. A stored NaN stays, and a NaN update is ignored."""
        return self._scatter_rows("min", sparse_delta)

    def scatter_max(
        self, sparse_delta: IndexedSlices, use_locking: bool = False, name: str | None = None
    ) -> Self:
        """Keeps the larger elements; otherwise like `scatter_min`."""
        return self._scatter_rows("max", sparse_delta)

    def scatter_nd_update(self, indices: Any, updates: Any, name: str | None = None) -> Self:
        """Replaces the parts whose leading coordinates are along the last axis of `indices`, in order."""
        return self._scatter_nd("update", indices, updates)

    def scatter_nd_add(self, indices: Any, updates: Any, name: str | None = None) -> Self:
        """Adds to the parts that `scatter_nd_update` would replace."""
        return self._scatter_nd("add", indices, updates)

    def scatter_nd_sub(self, indices: Any, updates: Any, name: str | None = None) -> Self:
        """Subtracts from the parts that `scatter_nd_update` would replace."""
        return self._scatter_nd("sub", indices, updates)

    def batch_scatter_update(
        self, sparse_delta: IndexedSlices, use_locking: bool = False, name: str | None = None
    ) -> Self:
        """Sets `x[b, indices[b, j]] = values[b, j]`, where `b` is every axis of `indices` but the last."""
        check_sparse_delta(self._label, sparse_delta, self._shape)
        indices = sparse_delta.indices
        if not (batch := indices.shape[:-1]):
            return self._scatter_rows("update", sparse_delta)
        if batch != self._shape[: len(batch)]:
            raise ValueError(f"the indices have the batch shape {batch}, but {self._label} has {self._shape}")
        positions = np.indices(indices.shape)[:-1]
        coordinates = values.namespace(indices).stack([*positions, indices.astype(int)], axis=-1)
        return self._scatter_nd("update", coordinates, sparse_delta.values)
