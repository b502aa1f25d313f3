"""Private: reads gradients that may be sparse. Their coalesced rows stand in for them in a column."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from .._arrays import Column, read_entries
from .._arrays.sparse import SparseRows, is_sparse, remembers_rows, sparse_rows
from .._arrays.structure import NamedRows, Structure
from ..kernels.tables import Array
from .engine import Engine
from .indices import check_range, read_indices

# The sparse gradients of a column, by row. Their indices are sorted; their values are the column's arrays.
SparseGrads = Mapping[int, SparseRows]


class Reading(NamedTuple):
    """How sparse gradients are read.

    Attributes:
        lazy: The step has lazy rows, so a dense sum that remembers its rows counts as sparse.
        keeps_repeats: The rows are only sorted, so that the clips see them as stored.
    """

    lazy: bool = False
    keeps_repeats: bool = False


def indices_of(sparse: SparseGrads | None) -> dict[int, Array] | None:
    return {row: rows.indices for row, rows in sparse.items()} if sparse else None


def _check_fit(label: str, rows: SparseRows, whole: str, shape: tuple[int, ...]) -> None:
    """For sorted rows. `whole` names the tensor of `shape` that they should belong to."""
    if not shape:
        raise ValueError(f"{label} is sparse, but {whole} has no axis to index")
    if rows.shape is not None and rows.shape != shape:
        raise ValueError(f"{label} has shape {rows.shape}, but {whole} has shape {shape}")
    if rows.values.shape[1:] != shape[1:]:
        raise ValueError(
            f"{label} has rows of shape {rows.values.shape[1:]}, but {whole} has rows of shape {shape[1:]}"
        )
    if len(rows.indices) and rows.indices[-1] >= shape[0]:
        check_range(whole, rows.indices, shape)


def check_fits(name: str, sparse: SparseGrads, like: Column) -> None:
    """That each sparse gradient of the argument `name` belongs to its row of `like`."""
    for row, rows in sparse.items():
        label = like.structure.label(name, row)
        if like.tensors.device is not None:
            raise ValueError(
                f"{label} is sparse, but sparse gradients work on the CPU only, and {like.label(row)} is on "
                f"{like.tensors.device}; pass a dense gradient"
            )
        if (shape := like.shape(row)) is None:
            raise TypeError(f"{like.label(row)} must be an array, not None")
        _check_fit(label, rows, like.label(row), shape)


def check_own_shapes(name: str, structure: Structure, sparse: SparseGrads) -> None:
    """For gradients that belong to no other tensor."""
    for row, rows in sparse.items():
        if rows.shape is not None:
            label = structure.label(name, row)
            _check_fit(label, rows, f"the whole of {label}", rows.shape)


def coalesced(engine: Engine, label: str, rows: SparseRows, keeps_repeats: bool = False) -> SparseRows:
    """A copy with sorted indices, whose repeats are summed at full precision."""
    indices = read_indices(f"the indices of {label}", rows.indices)
    return SparseRows(*engine.coalesce(label, rows.values, indices, keeps_repeats), rows.shape)


def split_sparse(
    engine: Engine,
    name: str,
    structure: Structure,
    entries: tuple[Any, ...],
    suspects: Iterable[int],
    reading: Reading,
) -> tuple[tuple[Any, ...], SparseGrads]:
    """Finds the sparse gradients among the rows `suspects`, and puts arrays in their place in `entries`."""
    sparse = {}
    for row in suspects:
        if is_sparse(grad := entries[row]) or (reading.lazy and remembers_rows(grad)):
            label = structure.label(name, row)
            sparse[row] = coalesced(engine, label, sparse_rows(label, grad), reading.keeps_repeats)
    if not sparse:
        return entries, sparse
    arrays = list(entries)
    for row, rows in sparse.items():
        arrays[row] = rows.values
    return tuple(arrays), sparse


def read_grads(
    engine: Engine, column: Column, value: Any, like: Column, reading: Reading
) -> tuple[Column, SparseGrads | None]:
    """Reads the gradients of `like` into `column`, or into a new one if only Python can read one of them."""
    name, structure = column.name, column.structure
    if (structure.keys is None or isinstance(structure, NamedRows)) and engine.reread((column,), (value,)):
        return column, None
    entries = structure.match(name, value)
    unread: list[int] = []
    if engine.reread((column,), (entries,), unread):
        return column, None
    entries, sparse = split_sparse(engine, name, structure, entries, unread, reading)
    if sparse:
        check_fits(name, sparse, like)
        if engine.reread((column,), (entries,), []):
            return column, sparse
    return read_entries(name, structure, entries), sparse
