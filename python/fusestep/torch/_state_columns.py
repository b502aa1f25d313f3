"""Private: where the state's tensors lay at the last step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .._arrays import Column, read_entries
from .._structure import Structure
from ._sharding import local
from ._state import MASTERS

Entries = Sequence[dict[str, Any]]


def _keys(params: Sequence[torch.Tensor], amsgrad: Sequence[bool]) -> Mapping[str, Sequence[Any]]:
    """For each column, each row's key in its entry, or None."""
    keys: dict[str, Sequence[Any]] = {key: [key] * len(params) for key in ("step", "exp_avg", "exp_avg_sq")}
    keys["max_exp_avg_sq"] = ["max_exp_avg_sq" if flag else None for flag in amsgrad]
    keys["master"] = [MASTERS[param.dtype][0] if param.dtype in MASTERS else None for param in params]
    return {name: column for name, column in keys.items() if any(column)}


class StateColumns:
    """Keeps descriptors but no tensors, so that state which the user drops or offloads is freed at once."""

    def __init__(
        self,
        params: Sequence[torch.Tensor],
        amsgrad: Sequence[bool],
        entries: Entries,
        structure: Structure,
        sharded: bool,
    ) -> None:
        self._keys, self._sharded = _keys(params, amsgrad), sharded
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
        return tuple(map(local, tensors) if self._sharded else tensors)

    def over(self, entries: Entries) -> dict[str, Column] | None:
        """Columns that hold the tensors in `entries`, or None if any is not where it was."""
        live = {}
        for name, column in self._columns.items():
            if not column.describes(tensors := self._tensors(name, entries)):
                return None
            live[name] = column._replace(arrays=tensors)
        return live
