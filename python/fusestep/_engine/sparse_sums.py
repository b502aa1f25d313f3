"""Private: accumulated sums that stay sparse for as long as their terms are."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays import Column, read_entries
from .._arrays.sparse import SparseRows
from .._arrays.structure import Structure
from ..kernels.tables import Tally, full_precision, numpy_dtype
from .engine import Engine
from .sparse import SparseGrads, coalesced

_ONE = Structure("sum", 1, single=True)
# Stands in for a sparse term and for its sum in the call that counts the terms.
_NOTHING = np.empty(0, np.float32)


class _Part(NamedTuple):
    """Some terms of a sum, coalesced. `rows` is None for the term that made the sum dense."""

    last_term: int
    rows: SparseRows | None
    # The rows in this part and in those before it.
    length: int


def write_dense(engine: Engine, rows: SparseRows, target: Any) -> None:
    """Sets `target`, of float32 or float64, to the dense form of coalesced rows."""
    sums, terms = (read_entries("sum", _ONE, (array,)) for array in (target, rows.values))
    engine.accumulate(sums, terms, overwrite=True, grad_indices={0: rows.indices})


class SparseSums:
    """The sparse ones among the sums that a tally counts. Each is a list of parts, in the order of its terms.

    A part counts only while the tally has counted its last term. So the one call that advances the tally
    makes `add` all or nothing, and whatever empties the tally empties these sums too.
    """

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._parts: dict[int, list[_Part]] = {}

    def __bool__(self) -> bool:
        """False means that no sum is sparse, and that dense terms may be added without `add`."""
        return bool(self._parts)

    def rows(self) -> list[int]:
        """The rows whose sums are sparse. Parts that no longer count are freed."""
        for row, parts in list(self._parts.items()):
            while parts and parts[-1].last_term > self._tally.terms[row]:
                parts.pop()
            if not parts or parts[-1].rows is None:
                del self._parts[row]
        return list(self._parts)

    @property
    def nbytes(self) -> int:
        held = (part.rows for row in self.rows() for part in self._parts[row])
        return sum(rows.values.nbytes + rows.indices.nbytes for rows in held if rows)

    def total(self, engine: Engine, row: int) -> SparseRows:
        """The sum of one of `rows()`, coalesced. Its terms are added in their order, as dense ones are."""
        parts = self._parts[row]
        first, *others = (part.rows for part in parts if part.rows)
        if not others:
            return first
        values = np.concatenate([rows.values for rows in (first, *others)])
        indices = np.concatenate([rows.indices for rows in (first, *others)])
        merged = coalesced(engine, "a sum", SparseRows(values, indices, first.shape))
        parts[:] = [_Part(parts[-1].last_term, merged, len(merged.indices))]
        return merged

    def totals(self, engine: Engine) -> dict[int, SparseRows]:
        return {row: self.total(engine, row) for row in self.rows()}

    def start(self, row: int, total: SparseRows) -> None:
        """Takes up a saved sum, which the tally counts as one term."""
        self._parts[row] = [_Part(1, total, len(total.indices))]

    def _append(self, engine: Engine, row: int, term: SparseRows, like: Column) -> None:
        parts, tensor = self._parts.setdefault(row, []), like.tensors[row]
        assert tensor is not None, "the term was checked against it"
        # Merging whenever the rows have doubled bounds both the memory and the time for each row added.
        if len(parts) > 1 and parts[-1].length >= 2 * parts[0].length:
            self.total(engine, row)
        # The copies also let go of the room that the term's repeats took.
        with np.errstate(over="ignore"):
            values = term.values.astype(numpy_dtype(full_precision(tensor.dtype)))
        length = len(values) + (parts[-1].length if parts else 0)
        rows = SparseRows(values, term.indices.copy(), tensor.shape)
        parts.append(_Part(int(self._tally.terms[row]) + 1, rows, length))

    def add(
        self,
        engine: Engine,
        like: Column,
        grads: Column,
        sparse: SparseGrads,
        dense_sums: Callable[[list[int]], Sequence[Any]],
    ) -> None:
        """Adds `grads`, whose `sparse` ones fit `like`. A sum becomes dense at its first dense term.

        Args:
            like: Has the shapes of the sums, and dtypes whose full precision is theirs.
            dense_sums: Gives a sequence with the memory of a dense sum in at least the given rows.
        """
        was_sparse, terms = set(self.rows()), self._tally.terms
        kept = {row for row in sparse if row in was_sparse or not terms[row]}
        dense = [row for row, grad in enumerate(grads.arrays) if grad is not None and row not in kept]
        memory = dense_sums(dense)
        sums, arrays = [_NOTHING] * len(grads.arrays), list(grads.arrays)
        for row in kept:
            self._append(engine, row, sparse[row], like)
            arrays[row] = _NOTHING
        for row in dense:
            sums[row] = memory[row]
            if row in was_sparse:
                write_dense(engine, self.total(engine, row), memory[row])
                self._parts[row].append(_Part(int(terms[row]) + 1, None, 0))
        engine.accumulate(
            read_entries(like.name, like.structure, tuple(sums)),
            read_entries(grads.name, grads.structure, tuple(arrays)),
            tally=self._tally,
            grad_indices={row: rows.indices for row, rows in sparse.items() if row not in kept},
        )
