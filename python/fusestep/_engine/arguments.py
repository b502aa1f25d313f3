"""Private: columns that serve call after call, so that reading a few small arrays takes no allocation."""

from typing import Any, Generic, Self, TypeVar

from .._arrays import Column, read_entries
from .._arrays.reader import same
from .._arrays.structure import Structure, flatten
from ..kernels.tables import Tally
from .engine import Engine
from .sparse import Reading, SparseGrads, check_fits, check_own_shapes, split_sparse

T = TypeVar("T")
# Longer tables are not kept. Their workspace takes about a kilobyte a row, and making one costs little
# beside their work.
_MOST_ROWS_KEPT = 4096
# The idle arguments of each function. A call takes them out, so no other thread can use them meanwhile.
idle: dict["Signature[Any]", "KeptArguments[Any]"] = {}


class Signature(Generic[T]):
    """The tensor arguments of one function. The first has the structure that the others follow.

    Args:
        optional: How many of the last arguments may be None as a whole.
        single: Each argument is one array, and cannot be a collection.
        sparse: The place of the argument that may hold sparse gradients.
    """

    def __init__(
        self,
        *names: str,
        optional: int = 0,
        none_is_empty: bool = False,
        single: bool = False,
        sparse: int | None = None,
    ) -> None:
        self.names, self.required = names, len(names) - optional
        self.none_is_empty, self.sparse = none_is_empty, sparse
        self.structure = Structure(names[0], 1, single=True) if single else None

    def read(
        self, backend: str | None, values: tuple[Any, ...], settings: object = None, lazy: bool = False
    ) -> "KeptArguments[T]":
        """Returns the arguments, for a `with` statement. Their `bound` is kept while `settings` repeat."""
        arguments = idle.pop(self, None)
        if arguments is None or not same((backend, settings), arguments.key):
            arguments = KeptArguments(self, Engine(backend), (backend, settings))
        arguments.read(values, lazy)
        return arguments


class KeptArguments(Generic[T]):
    """One call's columns. `bound` is what the caller made from them, and lasts as long as they do."""

    __slots__ = ("_is_flat", "_signature", "bound", "columns", "engine", "key", "sparse")

    def __init__(self, signature: Signature[T], engine: Engine, key: object = None) -> None:
        self._signature, self.engine, self.key = signature, engine, key
        self.columns: tuple[Any, ...] = ()
        self.bound: T | None = None
        self._is_flat = False
        self.sparse: SparseGrads | None = None

    def read(self, values: tuple[Any, ...], lazy: bool = False) -> None:
        self.sparse = None
        if self._is_flat and self.engine.reread(self.columns, values):
            return
        signature = self._signature
        names = signature.names
        structure, first = (
            (signature.structure, values[:1]) if signature.structure else flatten(names[0], values[0])
        )
        entries: list[tuple[Any, ...] | None] = [first]
        for index, (name, value) in enumerate(zip(names[1:], values[1:], strict=True), 1):
            if value is None and index >= signature.required:
                entries.append(None)
            else:
                entries.append((value,) if signature.structure else structure.match(name, value))
        fits = self.columns and structure == self.columns[0].structure
        unread: list[int] = []
        if fits and self.engine.reread(self.columns, tuple(entries), unread):
            return
        if (place := signature.sparse) is not None:
            suspects = set(unread) if fits and unread else range(structure.length)
            entries[place], self.sparse = split_sparse(
                self.engine, names[place], structure, entries[place] or (), suspects, Reading(lazy)
            )
        if not (self.sparse and fits and self.engine.reread(self.columns, tuple(entries), [])):
            self._replace_columns(structure, entries)
        if self.sparse and place:
            check_fits(names[place], self.sparse, self.columns[0])
        elif self.sparse:
            check_own_shapes(names[0], structure, self.sparse)

    def _replace_columns(self, structure: Structure, entries: list[tuple[Any, ...] | None]) -> None:
        signature = self._signature
        self.columns, self.bound, self._is_flat = (), None, False
        self.columns = tuple(
            None
            if arrays is None
            else read_entries(name, structure, arrays, none_is_empty=signature.none_is_empty)
            for name, arrays in zip(signature.names, entries, strict=True)
        )
        self._is_flat = structure.keys is None

    def release(self) -> None:
        column: Column | None
        self.sparse = None
        for column in self.columns:
            if column is not None:
                column.arrays = ()
                if column.exports:
                    column.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if kind is None and self.columns[0].structure.length <= _MOST_ROWS_KEPT:
            self.release()
            idle[self._signature] = self


class RowSum:
    """One tensor's accumulated sum, for adding gradients as they arrive. `tally` is that sum's part."""

    def __init__(self, engine: Engine, name: str, total: Any, tally: Tally) -> None:
        signature = Signature[None](name, f"the gradient of {name}", single=True)
        self._arguments, self._total, self._tally = KeptArguments(signature, engine), total, tally

    def add(self, grad: Any) -> None:
        arguments = self._arguments
        try:
            arguments.read((self._total, grad))
            sums, grads = arguments.columns
            arguments.engine.accumulate(sums, grads, 1.0, False, self._tally)
        finally:
            arguments.release()
