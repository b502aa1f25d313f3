"""Private: the engine's view of `param_groups` and `state`, kept for as long as it is true of them."""

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch

from .. import _arrays
from .._engine import StepColumns
from .._structure import Structure
from ..kernels.tables import Groups, Rows
from . import _state
from ._settings import ParamGroups, Settings
from ._sharding import Sharding, local, placed_like, refuse_hidden_shards

State = MutableMapping[Any, dict[str, Any]]
_GRAD = operator.attrgetter("grad")


def names_in(param_groups: ParamGroups) -> list[str]:
    """What errors call each parameter."""
    names: list[str] = []
    for index, group in enumerate(param_groups):
        given = group.get("param_names", ())
        count = len(group["params"])
        names += given if len(given) == count else (f"group {index}, parameter {i}" for i in range(count))
    return names


def params_in(param_groups: ParamGroups) -> tuple[torch.Tensor, ...]:
    return tuple(itertools.chain.from_iterable(group["params"] for group in param_groups))


def _same_objects(now: Iterable[object], before: Sequence[object]) -> bool:
    """For iterables of equal length. Tensors compare by value."""
    return all(map(operator.is_, now, before))


def _outline(param_groups: ParamGroups, settings: Settings) -> tuple[object, ...]:
    """What decides a table's rows and columns, besides the tensors."""
    amsgrad = [group.amsgrad for group in settings.groups]
    return (
        [len(group["params"]) for group in param_groups],
        amsgrad,
        settings.clipping.max_norm is None,
        settings.skip_nonfinite,
    )


class Table:
    """A row for each parameter that has a gradient, or with `keep_idle` has had one.

    Making a table changes nothing until `commit`.
    """

    def __init__(self, param_groups: ParamGroups, state: State, settings: Settings, keep_idle: bool) -> None:
        self._outline = _outline(param_groups, settings)
        self._listed = listed = params_in(param_groups)
        if settings.clipping.max_norm is not None or settings.skip_nonfinite:
            refuse_hidden_shards(listed)
        self.sharding = Sharding.of(listed)

        # A tied weight may be listed twice, and is updated once.
        first_places = sorted(
            {id(param): place for place, param in reversed(list(enumerate(listed)))}.values()
        )
        places = [
            place
            for place in first_places
            if listed[place].grad is not None
            or (keep_idle and listed[place].requires_grad and state.get(listed[place]))
        ]
        self.positions = np.array(places, np.intp)
        self._idle = tuple(listed[place] for place in set(first_places).difference(places))
        self._params = tuple(listed[place] for place in places)
        all_names = names_in(param_groups)
        names = [all_names[place] for place in places]
        group_of_listed = [index for index, group in enumerate(param_groups) for _ in group["params"]]
        group_of_row = [group_of_listed[place] for place in places]
        if not places or (self.sharding and self._idle):
            # Other ranks may have gradients that this one lacks, and their norm needs a row to travel in.
            self._params += (torch.empty(0, dtype=torch.float32, device="cpu"),)
            names.append("")
            group_of_row.append(0)

        self._structure = Structure("params", len(names), tuple(names))
        self._param_column = self._read("params", self._params)
        if self.sharding:
            self._param_column = self._param_column._replace(wrappers=self._params)
        amsgrad = [settings.groups[index].amsgrad for index in group_of_row]
        first_entries = _state.first_entries([param for param in self._params if not state.get(param)])
        self._entries = [
            _state.fitted(param, state.get(param) or first_entries.get(param, {}), flag, name)
            for param, flag, name in zip(self._params, amsgrad, names, strict=True)
        ]
        keys_by_column: dict[str, Sequence[str | None]] = {
            "step": ["step"] * len(names),
            "exp_avg": ["exp_avg"] * len(names),
            "exp_avg_sq": ["exp_avg_sq"] * len(names),
            "max_exp_avg_sq": ["max_exp_avg_sq" if flag else None for flag in amsgrad],
            "master": [_state.MASTERS.get(param.dtype, [None])[0] for param in self._params],
        }
        self._keys: dict[str, Sequence[Any]] = {
            name: keys for name, keys in keys_by_column.items() if any(keys)
        }
        # No graph depends on the state, so its version counters are left alone.
        self._columns = {
            name: self._read(name, self._slot(name))._replace(from_torch=0) for name in self._keys
        }
        self.rows = Rows(Groups(settings.groups, group_of_row), self._columns["step"].tensors)
        self._state_keys: tuple[object, ...] = ()
        self._state_entries: tuple[object, ...] = ()

    def _unwrap(self, tensors: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(map(local, tensors)) if self.sharding else tensors

    def _read(self, name: str, tensors: tuple[Any, ...]) -> _arrays.Column:
        return _arrays.read_entries(name, self._structure, self._unwrap(tensors))

    def _slot(self, name: str) -> tuple[Any, ...]:
        get: Callable[[Any, Any], Any] = dict.get
        return tuple(map(get, self._entries, self._keys[name]))

    def commit(self, state: State) -> None:
        """Puts new and refitted entries into `state`, in place, since hosts hold on to its dicts."""
        for row, param in enumerate(self._params[: len(self.positions)]):
            live, entry = state.setdefault(param, {}), self._entries[row]
            live.update(entry)
            for key in live.keys() - entry.keys():
                del live[key]
            self._entries[row] = live
        self._state_keys, self._state_entries = tuple(state), tuple(state.values())

    def describes(self, param_groups: ParamGroups, state: Mapping[Any, Any], settings: Settings) -> bool:
        """Whether everything is where it was."""
        return (
            _outline(param_groups, settings) == self._outline
            and _same_objects(params_in(param_groups), self._listed)
            and self._param_column.still_describes(self._unwrap(self._params))
            and all(param.grad is None for param in self._idle)
            and len(state) == len(self._state_keys)
            and _same_objects(state, self._state_keys)
            and _same_objects(state.values(), self._state_entries)
            and all(
                column.still_describes(self._unwrap(self._slot(name)))
                for name, column in self._columns.items()
            )
        )

    def columns(self) -> StepColumns:
        """With the gradients as they are now."""
        grads = tuple(map(_GRAD, self._params))
        if self.sharding:
            labels = (self._structure.label("grad", row) for row in range(len(grads)))
            grads = tuple(map(placed_like, self._params, grads, labels))
        slot = self._columns
        return StepColumns(
            self._param_column,
            self._read("grad", grads),
            slot["exp_avg"],
            slot["exp_avg_sq"],
            slot.get("max_exp_avg_sq"),
            slot.get("master"),
        )
