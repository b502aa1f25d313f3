"""Private: columns that serve call after call, so that reading a few small arrays takes no allocation."""

from typing import Any, Generic, Self, TypeVar

from .._arrays import Column, read_entries
from .._arrays.reader import same
from .._arrays.structure import Structure, flatten
from ..kernels.protocol import Scalar
from ..kernels.tables import Tally
from .engine import Engine

T = TypeVar("T")
# Longer tables are not kept. Their workspace takes about a kilobyte a row, and making one costs little
# beside their work.
_MOST_ROWS_KEPT = 4096
# The idle arguments of each function. A call takes them out, so no other thread can use them meanwhile.
idle: dict["Signature[Any]", "Arguments[Any]"] = {}


class Signature(Generic[T]):
    """The tensor arguments of one function. The first has the structure that the others follow.

    Args:
        optional: How many of the last arguments may be None as a whole.
        structure: Is given if the first argument cannot be a collection.
    """

    def __init__(
        self, *names: str, optional: int = 0, none_is_empty: bool = False, structure: Structure | None = None
    ) -> None:
        self.names, self.required = names, len(names) - optional
        self.none_is_empty, self.structure = none_is_empty, structure

    def read(self, backend: str | None, values: tuple[Any, ...], settings: object = None) -> "Arguments[T]":
        """For a `with` block. `Arguments.bound` is kept if `settings` are the same as at the last call."""
        arguments = idle.pop(self, None)
        if arguments is None or not same((backend, settings), arguments.key):
            arguments = Arguments(self, Engine(backend), (backend, settings))
        arguments.read(values)
        return arguments


class Arguments(Generic[T]):
    """One call's columns. `bound` is what the caller made from them, and lasts as long as they do."""

    __slots__ = ("_is_flat", "_signature", "bound", "columns", "engine", "key")

    def __init__(self, signature: Signature[T], engine: Engine, key: object = None) -> None:
        self._signature, self.engine, self.key = signature, engine, key
        self.columns: tuple[Any, ...] = ()
        self.bound: T | None = None
        self._is_flat = False

    def read(self, values: tuple[Any, ...]) -> None:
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
        if fits and self.engine.reread(self.columns, tuple(entries), []):
            return
        self.columns, self.bound, self._is_flat = (), None, False
        self.columns = tuple(
            None
            if arrays is None
            else read_entries(name, structure, arrays, none_is_empty=signature.none_is_empty)
            for name, arrays in zip(names, entries, strict=True)
        )
        self._is_flat = structure.keys is None

    def release(self) -> None:
        column: Column | None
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
        signature = Signature[None](
            name, f"the gradient of {name}", structure=Structure(name, 1, single=True)
        )
        self._arguments, self._total, self._tally = Arguments(signature, engine), total, tally

    def add(self, grad: Any, scale: Scalar = 1.0) -> None:
        arguments = self._arguments
        try:
            arguments.read((self._total, grad))
            sums, grads = arguments.columns
            arguments.engine.accumulate(sums, grads, scale, False, self._tally)
        finally:
            arguments.release()
