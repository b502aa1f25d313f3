"""Private: where the state's tensors lay at the last step."""

from collections.abc import Mapping, Sequence
from typing import Any

from .._arrays import Column, read_entries
from .._arrays.reader import UNCHANGED, pick, visit
from .._arrays.structure import Structure
from ._compact import CODES, SCALES
from ._plain import plain
from ._recipes import Form
from ._state import MASTER_DTYPES

Entries = list[Any]
# For each of the engine's columns that a row uses, the tensor's key in the row's entry.
Keys = Mapping[str, str]
# The columns of keys that must stay absent. A host that resets a coded moment sets the plain key.
_ABSENT = "absent "


def keys_of(entry: Mapping[str, Any], form: Form) -> Keys:
    """For an entry that has been fitted to its parameter."""
    keys = {"step": "step"}
    for slot in form.slots:
        if (key := form.recipe.keys[slot]) in entry:
            keys[slot.name] = key
        else:
            keys |= {slot.name: key + CODES, f"{slot.name}_scales": key + SCALES, _ABSENT + slot.name: key}
    master = next(filter(entry.__contains__, MASTER_DTYPES), None)
    return keys if master is None else keys | {"masters": master}


class StateColumns:
    """Holds the tensors only during a step, so that state that is dropped or offloaded is freed at once."""

    def __init__(self, keys: Sequence[Keys], entries: Entries, structure: Structure, indirect: bool) -> None:
        names = dict.fromkeys(name for row in {id(row): row for row in keys}.values() for name in row)
        self._keys = tuple(tuple([row.get(name) for row in keys]) for name in names)
        self._indirect = indirect
        self._all = tuple(
            read_entries(next(filter(None, its_keys)), structure, tensors)
            for its_keys, tensors in zip(self._keys, self._tensors(entries), strict=True)
        )
        for column in self._all:
            column.has_versions = False  # no graph depends on the state
        named = dict(zip(names, self._all, strict=True))
        self.steps = named.pop("step").tensors
        self.columns: Mapping[str, Column] = {
            name: column for name, column in named.items() if not name.startswith(_ABSENT)
        }

    def _tensors(self, entries: Entries) -> tuple[tuple[Any, ...], ...]:
        columns = pick(entries, self._keys)
        return tuple(tuple(map(plain, tensors)) for tensors in columns) if self._indirect else columns

    def hold(self, entries: Entries) -> bool:
        """Takes hold of the tensors in `entries`. Returns False if any is not where it was."""
        tensors = self._tensors(entries) if self._indirect else pick(entries, self._keys)
        return visit(self._all, tensors, False, None) == UNCHANGED or not any(
            map(Column.differing_rows, self._all, tensors)
        )

    def release(self) -> None:
        for column in self._all:
            column.arrays = ()
