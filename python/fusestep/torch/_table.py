"""Private: the engine's view of `param_groups` and `state`, kept for as long as it is true of them."""

import itertools
import operator
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _arrays
from .._arrays.structure import Structure
from .._engine.engine import StepColumns
from ..kernels.tables import BLOCK, Descriptor, Groups, Rows
from . import _allocation, _state
from ._plain import plain, readable
from ._settings import ParamGroups, Settings
from ._sharding import Sharding, element_offset, local, placed_like
from ._state_columns import Entries, StateColumns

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
        settings.bits,
        settings.clipping.max_norm is None,
        settings.clipping.tensor_norm is None,
        settings.skip_nonfinite,
    )


def _layout(descriptor: Descriptor | None) -> object:
    return descriptor and (descriptor.shape, descriptor.strides)


class Operands(NamedTuple):
    """Holds every tensor of a step, for as long as the step lasts."""

    columns: StepColumns
    steps: _arrays.Column


class Table:
    """A row for each parameter that has a gradient, or with `keep_idle` has had one.

    With `spare_row`, an empty last row can carry the norm of other ranks' tensors. Making a table changes
    nothing until `commit`.
    """

    def __init__(
        self, param_groups: ParamGroups, state: State, settings: Settings, keep_idle: bool, spare_row: bool
    ) -> None:
        self._outline = _outline(param_groups, settings)
        self._listed = listed = params_in(param_groups)
        self.sharding = Sharding.of(listed)

        # A tied weight may be listed twice, and is updated once.
        first_places = sorted(
            {id(param): place for place, param in reversed(list(enumerate(listed)))}.values()
        )
        places = [
            place
            for place in first_places
            if listed[place].grad is not None or (keep_idle and state.get(listed[place]))
        ]
        self.positions = np.array(places, np.intp)
        self._idle = tuple(listed[place] for place in set(first_places).difference(places))
        self._params = tuple(listed[place] for place in places)
        all_names = names_in(param_groups)
        names = [all_names[place] for place in places]
        group_of_listed = [index for index, group in enumerate(param_groups) for _ in group["params"]]
        group_of_row = [group_of_listed[place] for place in places]
        if not places or spare_row or (self.sharding and self._idle):
            # Other ranks may have gradients that this one lacks, and their norm needs a row to travel in.
            device = local(self._params[0]).device if places else "cpu"
            self._params += (torch.empty(0, dtype=torch.float32, device=device),)
            names.append("")
            group_of_row.append(0)

        self._indirect = any(plain(param) is not param for param in self._params)
        self._structure = Structure("params", len(names), tuple(names))
        self._param_column = self._read_params()
        amsgrad = [settings.groups[index].amsgrad for index in group_of_row]
        bits = [settings.bits[index] for index in group_of_row]
        first_entries = _allocation.first_entries(
            [p for p, its in zip(self._params, bits, strict=True) if its.moment == 32 and not state.get(p)]
        )
        self._entries = [
            _state.fitted(param, state.get(param) or first_entries.get(param, {}), flag, its, name)
            for param, flag, its, name in zip(self._params, amsgrad, bits, names, strict=True)
        ]
        self._state_columns = StateColumns(amsgrad, self._entries, self._structure, self._indirect)
        self.rows = Rows(Groups(settings.groups, group_of_row), self._state_columns.steps)
        self.compact = any(its.compact for its in settings.bits)
        self.rows.records["position"][: len(places)] = places
        if self.compact and self.sharding:
            # A shard's 8-bit blocks start at its first element, so its random bits must start at a block's.
            self.rows.records["offset"] = [
                offset - offset % BLOCK if its.moment == 8 else offset
                for offset, its in zip(map(element_offset, self._params), bits, strict=True)
            ]
        self._state_keys: tuple[object, ...] = ()
        self._state_places: list[int] = []

    def _unwrap(self, tensors: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(map(plain, tensors)) if self._indirect else tensors

    def _read(self, name: str, tensors: tuple[Any, ...]) -> _arrays.Column:
        return _arrays.read_entries(name, self._structure, self._unwrap(tensors))

    def _read_params(self) -> _arrays.Column:
        return self._read("params", self._params)._replace(wrappers=self._params if self._indirect else ())

    def _operands(self, entries: Entries) -> Operands | None:
        if (state := self._state_columns.over(entries)) is None:
            return None
        grads = tuple(map(_GRAD, self._params))
        if self.sharding:
            labels = (self._structure.label("grad", row) for row in range(len(grads)))
            grads = tuple(map(placed_like, self._params, grads, labels))
        try:
            grad_column = self._read("grad", grads)
        except (TypeError, ValueError):
            grad_column = self._read("grad", tuple(map(readable, grads)))
        columns = StepColumns(
            self._param_column,
            grad_column,
            state["exp_avg"],
            state["exp_avg_sq"],
            state.get("max_exp_avg_sq"),
            state.get("master"),
            m_scales=state.get("exp_avg_scales"),
            v_scales=state.get("exp_avg_sq_scales"),
            v_max_scales=state.get("max_exp_avg_sq_scales"),
        )
        return Operands(columns, state["step"])

    def first_operands(self) -> Operands:
        """Before `commit`."""
        operands = self._operands(self._entries)
        assert operands is not None, "nothing has had time to move"
        return operands

    def commit(self, state: State) -> None:
        """Hands new and refitted entries over to `state`, in place, since hosts hold on to its dicts."""
        params = self._params[: len(self.positions)]
        for param, entry in zip(params, self._entries, strict=False):
            _state.install(param, state.setdefault(param, {}), entry)
        del self._entries[: len(params)]
        self._state_keys = tuple(state)
        place_of = {id(key): place for place, key in enumerate(self._state_keys)}
        self._state_places = [place_of[id(param)] for param in params]

    def _follow_params(self) -> bool:
        """Whether the state still fits them. `p.data = p.data.clamp(...)` only moves one."""
        old = self._param_column
        parts = self._unwrap(self._params)
        if old.describes(parts) and (not self.sharding or _same_objects(parts, old.arrays)):
            return True
        try:
            new = self._read_params()
        except (TypeError, ValueError):
            return False
        moved = np.flatnonzero(new.tensors.rows["data"] != old.tensors.rows["data"]).tolist()
        same_dtypes = np.array_equal(new.tensors.rows["dtype"], old.tensors.rows["dtype"])
        if not (
            moved
            and same_dtypes
            and new.tensors.device == old.tensors.device
            and all(_layout(new.tensors[row]) == _layout(old.tensors[row]) for row in moved)
        ):
            return False
        self._param_column = new
        return True

    def operands(
        self, param_groups: ParamGroups, state: Mapping[Any, Any], settings: Settings
    ) -> Operands | None:
        """For the next step, or None if it needs a new table."""
        if not (
            _outline(param_groups, settings) == self._outline
            and _same_objects(params_in(param_groups), self._listed)
            and self._follow_params()
            and all(param.grad is None for param in self._idle)
            and len(state) == len(self._state_keys)
            and _same_objects(state, self._state_keys)
        ):
            return None
        # By position, because hashing a tensor is slow.
        return self._operands([*map(list(state.values()).__getitem__, self._state_places), *self._entries])
