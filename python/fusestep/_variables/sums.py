"""Private: a GradientAccumulator's sums, on the host or on a strategy's replicas."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _arrays
from .._arrays.sparse import DenseWithRows, SparseRows
from .._engine.engine import Engine
from .._engine.sparse import coalesced
from .._engine.sparse_sums import SparseSums
from ..kernels.tables import Array, Tally
from . import jitted, replicas, values
from .slices import IndexedSlices, densify, rows_in
from .values import Shape
from .variable import Variable


def _dense_shape(label: str, grad: Any, earlier: Shape | None) -> Shape:
    """The shape of a gradient's sum, which must be that of the `earlier` gradients at its position."""
    shape: Shape | None = (grad.dense_shape or earlier) if isinstance(grad, IndexedSlices) else grad.shape
    if shape is None:
        raise ValueError(f"{label} needs a dense_shape, since its sum is dense")
    if earlier not in (None, shape):
        raise ValueError(f"{label} has shape {shape}, but earlier ones had shape {earlier}")
    return shape


class HostSums:
    """Only the tally says which sums count, so the engine's one call makes `add` all or nothing."""

    def __init__(self, length: int, backend: str | None) -> None:
        self._backend, self._engine = backend, Engine(backend)
        self._tally = Tally(length)
        self._sparse = SparseSums(self._tally)
        # For each sum an array of its shape and dtype. It is only a broadcast zero while the sum is sparse.
        self._memory: list[Array | None] = [None] * length
        self._used_before_reset = np.zeros(length, bool)

    def _sums(self) -> list[Array | None]:
        used = self._used_before_reset | (self._tally.terms > 0)
        return [total if is_used else None for total, is_used in zip(self._memory, used, strict=True)]

    def _dense_sums(self, positions: Sequence[int]) -> list[Array | None]:
        for position in positions:
            if (total := self._memory[position]) is not None and not total.flags.writeable:
                self._memory[position] = np.empty(total.shape, total.dtype)
        return self._memory

    def add(self, grads: Sequence[Any]) -> None:
        """Each gradient is None, IndexedSlices or a float array. Every call brings the same number."""
        sums, terms, sparse = self._sums(), list(grads), {}
        for position, (grad, total) in enumerate(zip(grads, sums, strict=True)):
            if grad is None:
                continue
            label = f"gradients[{position}]"
            shape = _dense_shape(label, values.on_host(label, grad), None if total is None else total.shape)
            if total is None:
                total = sums[position] = np.broadcast_to(
                    np.zeros((), values.full_precision(grad.dtype)), shape
                )
            if isinstance(grad, IndexedSlices):
                coordinates, rows = (values.on_host(label, part) for part in rows_in(label, grad, shape))
                listed = SparseRows(
                    values.convert(label, rows, total.dtype, self._backend), coordinates[:, 0], shape
                )
                sparse[position] = coalesced(self._engine, label, listed)
                terms[position] = sparse[position].values
        jitted.refuse_if_compiling("adding to an accumulator")
        self._memory = sums
        like, column = _arrays.read_present("sums", sums), _arrays.read("gradients", terms)
        self._sparse.add(self._engine, like, column, sparse, self._dense_sums)

    def _snapshot(self, total: Array, terms: int, rows: SparseRows | None) -> Any:
        if terms and rows is None:
            return values.copy_as(total, total.dtype, self._backend)
        dense = np.zeros(total.shape, total.dtype)
        if rows is not None:
            dense[rows.indices] = rows.values
            return DenseWithRows.of(dense, rows.indices)
        # An empty sum whose terms have all been sparse lists no rows.
        return dense if total.flags.writeable else DenseWithRows.of(dense, np.empty(0, np.int64))

    def read(self) -> list[Any]:
        jitted.refuse_if_compiling("reading an accumulator")
        sparse = self._sparse.totals(self._engine)
        return [
            None
            if total is None
            else self._snapshot(total, self._tally.terms[position], sparse.get(position))
            for position, total in enumerate(self._sums())
        ]

    def count(self) -> Any:
        jitted.refuse_if_compiling("reading an accumulator")
        return self._tally.batches[0]

    def clear(self) -> None:
        jitted.refuse_if_compiling("resetting an accumulator")
        self._used_before_reset |= self._tally.terms > 0
        self._tally.clear()


class ReplicaSums:
    """Each replica has its own sums and count. Outside `run`, reads show the first and writes reach all."""

    def __init__(self, placement: replicas.Placement) -> None:
        self._placement = placement
        self._count = placement.new_state("accumulator/step", (), int, on_read=True)
        self._sums: list[Variable | None] = []

    def _in_use(self) -> list[bool]:
        return [total is not None for total in self._sums]

    def _all_sums(self) -> list[Variable | None]:
        """A later call may bring the first gradient for a position, which this trace would pass over."""
        replicas.watch(self, ReplicaSums._in_use)
        return self._sums

    def _sum_for(self, position: int, grad: Any) -> Any:
        total = self._sums[position] if self._sums else None
        if grad is None:
            return total
        shape = _dense_shape(f"gradients[{position}]", grad, None if total is None else total.shape)
        if total is not None:
            return total
        dtype = values.full_precision(grad.dtype)
        return self._placement.new_state(f"accumulator/{position}", shape, dtype, on_read=True)

    def add(self, grads: Sequence[Any]) -> None:
        before, sums = self._sums, [self._sum_for(*entry) for entry in enumerate(grads)]
        terms = [(total, grad) for total, grad in zip(sums, grads, strict=True) if grad is not None]
        if (replica := replicas.replica()) is not None:
            replica.accumulate(terms, self._count)
            replica.on_failure(lambda: setattr(self, "_sums", before))
            self._sums = sums
            return
        dense = [
            densify(total._label, grad, total.shape, total.dtype, None)
            if isinstance(grad, IndexedSlices)
            else values.on_host("a gradient", grad)
            for total, grad in terms
        ]
        with self._placement.all_or_nothing():
            for (total, _), term in zip(terms, dense, strict=True):
                total.assign_add(term)
            self._count.assign_add(1)
            self._sums = sums

    def read(self) -> list[Any]:
        with self._placement.all_or_nothing():
            return [None if total is None else total.value() for total in self._all_sums()]

    def count(self) -> Any:
        return self._count.value()[()]

    def clear(self) -> None:
        with self._placement.all_or_nothing():
            for variable in (self._count, *self._all_sums()):
                if variable is not None:
                    # In a trace, NumPy's zeros would become a constant as large as the sum.
                    xp = np if replicas.replica() is None else values.namespace(variable.value())
                    variable.assign(xp.zeros(variable.shape, variable.dtype))
