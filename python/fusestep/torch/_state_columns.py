"""Private: where the state's tensors lay at the last step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._arrays import Column, read_entries
from .._arrays.structure import Structure
from ._compact import CODES, SCALES
from ._plain import plain
from ._state import MASTER_DTYPES, MOMENTS

Entries = Sequence[dict[str, Any]]


def _keys(entries: Entries, amsgrad: Sequence[bool]) -> Mapping[str, Sequence[Any]]:
    """For each column, each row's key in its fitted entry, or None."""
    keys: dict[str, Sequence[Any]] = {"step": ["step"] * len(entries)}
    for name in MOMENTS:
        used = amsgrad if name == "max_exp_avg_sq" else [True] * len(entries)
        keys[name] = [
            (name if name in entry else name + CODES) if flag else None
            for entry, flag in zip(entries, used, strict=True)
        ]
        keys[name + SCALES] = [None if key in (None, name) else name + SCALES for key in keys[name]]
    keys["master"] = [next(filter(entry.__contains__, MASTER_DTYPES), None) for entry in entries]
    return {name: column for name, column in keys.items() if any(column)}


class StateColumns:
    """Keeps descriptors but no tensors, so that state which the user drops or offloads is freed at once."""

    def __init__(
        self,
        amsgrad: Sequence[bool],
        entries: Entries,
        structure: Structure,
        indirect: bool,
    ) -> None:
        self._keys, self._indirect = _keys(entries, amsgrad), indirect
        self._coded = [
            (row, name)
            for name in MOMENTS
            for row, key in enumerate(self._keys.get(name, ()))
            if key == name + CODES
        ]
        # No graph depends on the state, so its version counters are left alone.
        self._columns = {
            name: read_entries(name, structure, self._tensors(name, entries))._replace(
                arrays=(), from_torch=0
            )
            for name in self._keys
        }
        self.steps = self._columns["step"].tensors

    def _tensors(self, name: str, entries: Entries) -> tuple[Any, ...]:
        get: Callable[[Any, Any], Any] = dict.get
        tensors = map(get, entries, self._keys[name])
        return tuple(map(plain, tensors) if self._indirect else tensors)

    def over(self, entries: Entries) -> dict[str, Column] | None:
        """Columns that hold the tensors in `entries`, or None if any is not where it was."""
        # A host that resets a moment sets the plain key.
        if any(name in entries[row] for row, name in self._coded):
            return None
        live = {}
        for name, column in self._columns.items():
            if not column.describes(tensors := self._tensors(name, entries)):
                return None
            live[name] = column._replace(arrays=tensors)
        return live
