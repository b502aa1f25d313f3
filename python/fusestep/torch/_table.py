"""Private: the engine's view of some parameters and their state, kept for as long as it is true of them."""

import functools
import operator
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch

from .. import _arrays
from .._arrays.reader import UNCHANGED, identical, visit
from .._arrays.structure import NamedRows
from .._engine import options as _options
from .._engine.engine import Engine
from .._engine.table import BoundTable
from ..kernels.protocol import StepOptions
from ..kernels.tables import BLOCK, Array, Descriptor, Groups, Rows, Tally
from . import _allocation, _state
from ._plain import plain, readable
from ._roster import Roster
from ._settings import Settings
from ._sharding import element_offset, local, placed_like
from ._state_columns import Entries, Keys, StateColumns, keys_of

State = MutableMapping[Any, dict[str, Any]]
# Up to this many entries are looked up by parameter. More are found by position, as hashing a tensor is slow.
_FEW = 4


def _layout(descriptor: Descriptor | None) -> object:
    return descriptor and (descriptor.dtype, descriptor.shape, descriptor.strides)


def _unwrapped(tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(map(plain, tensors))


class ParameterTable:
    """A row for each of some places of a roster. Making one changes nothing until `commit`.

    Only the rows in `to_bind` are set up, beside those that `previous` has. The others are idle: they hold
    an empty tensor, and their parameters get no state.
    """

    # For each row: its parameter or an empty tensor, its state's keys, and where a shard starts.
    _params: list[torch.Tensor]
    _keys: list[Keys]
    _offsets: Array
    # The empty entry of each idle row.
    _blanks: dict[int, dict[str, Any]]
    # Whether any parameter is a wrapper around the tensor that is stepped.
    _indirect: bool

    def __init__(
        self,
        roster: Roster,
        places: Sequence[int],
        state: State,
        settings: Settings,
        to_bind: Sequence[int],
        previous: "ParameterTable | None",
    ) -> None:
        self._roster, self._places = roster, places
        self._groups = list(map(roster.group_of_place.__getitem__, places))
        self._structure = NamedRows("params", len(places), tuple(map(roster.names.__getitem__, places)))
        self._fitted: dict[int, dict[str, Any]] = {}
        if previous is None:
            self._start_idle(settings, local(roster.params[places[to_bind[0]]]).device if to_bind else "cpu")
            entries = list(self._blanks.values())
        else:
            self._params, self._keys = list(previous._params), list(previous._keys)
            self._blanks, self._offsets = dict(previous._blanks), previous._offsets.copy()
            self._indirect = previous._indirect
            entries = list(previous._entries(state))
        self._bind_rows(to_bind, state, settings, entries)
        self._held = tuple(self._params)
        self._param_column = self._read_params()
        self._state_columns = StateColumns(self._keys, entries, self._structure, self._indirect)
        self.device = self._param_column.tensors.device
        self._state_keys: tuple[object, ...] = ()
        self._pick_entries: Callable[[list[Any]], tuple[Any, ...]] | None = None
        self._bound: tuple[BoundTable, Settings, list[int]] | None = None

    def _fit(self, param: torch.Tensor, entry: Any, row: int, settings: Settings) -> tuple[Any, Keys]:
        form = settings.form(self._groups[row])
        entry = _state.fitted(param, entry, form, self._roster.names[self._places[row]])
        return entry, keys_of(entry, form)

    def _start_idle(self, settings: Settings, device: Any) -> None:
        # Idle rows that are alike share an empty tensor and its entry. Precision sets the limits on eps.
        kinds = [
            (settings.groups[group].slots, settings.bits[group], self._roster.is_float64[place])
            for group, place in zip(self._groups, self._places, strict=True)
        ]
        blanks = {}
        for kind, row in {kind: row for row, kind in enumerate(kinds)}.items():
            dtype = torch.float64 if kind[2] and not kind[1].compact else torch.float32
            nothing = torch.empty(0, dtype=dtype, device=device)
            blanks[kind] = nothing, *self._fit(nothing, {}, row, settings)
        self._params, entries, self._keys = map(list, zip(*map(blanks.__getitem__, kinds), strict=True))
        self._blanks = dict(enumerate(entries))
        self._offsets = np.zeros(len(kinds), np.int64)
        self._indirect = False

    def _bind_rows(self, rows: Sequence[int], state: State, settings: Settings, entries: list[Any]) -> None:
        params = {row: self._roster.params[self._places[row]] for row in rows}
        bits = {row: settings.bits[self._groups[row]] for row in rows}
        fresh = {
            param: [settings.recipe.keys[slot] for slot in settings.groups[self._groups[row]].slots]
            for row, param in params.items()
            if bits[row].moment == 32 and not state.get(param)
        }
        first_entries = _allocation.first_entries(fresh)
        for row, param in params.items():
            entry = state.get(param) or first_entries.get(param, {})
            entries[row], self._keys[row] = self._fit(param, entry, row, settings)
            self._params[row], self._fitted[row] = param, entries[row]
            del self._blanks[row]
            self._indirect |= plain(param) is not param
            if bits[row].compact and self._roster.sharding:
                # A shard's 8-bit blocks start at its first element, so its random bits must start a block.
                offset = element_offset(param)
                self._offsets[row] = offset - offset % BLOCK if bits[row].moment == 8 else offset

    @property
    def is_all_idle(self) -> bool:
        return len(self._blanks) == len(self._places)

    def _read_params(self) -> _arrays.Column:
        parts = _unwrapped(self._held) if self._indirect else self._held
        column = _arrays.read_entries("params", self._structure, parts)
        column.wrappers = self._held if self._indirect else ()
        return column

    def commit(self, state: State) -> None:
        """Hands new and refitted entries over to `state`, in place, since hosts hold on to its dicts."""
        for row, entry in self._fitted.items():
            _state.install(self._params[row], state.setdefault(self._params[row], {}), entry)
        self._fitted = {}

    def _entries(self, state: State) -> Entries:
        """Each row's entry. It is None, or anything else, where a host has removed or replaced one."""
        blanks = self._blanks
        if len(self._held) <= _FEW:
            if not blanks:
                return list(map(state.get, self._held))
            return [
                blanks[row] if row in blanks else state.get(param) for row, param in enumerate(self._held)
            ]
        if self._pick_entries is None or not identical(state, self._state_keys):
            keys = tuple(state)
            # The list below has the state's values, then None, then the blanks.
            place_of = {id(key): place for place, key in enumerate(keys)}
            places = [place_of.get(id(param), len(keys)) for param in self._held]
            for place, row in enumerate(blanks, len(keys) + 1):
                places[row] = place
            self._state_keys, self._pick_entries = keys, operator.itemgetter(*places)
        return list(self._pick_entries([*state.values(), None, *blanks.values()]))

    def _follow_params(self) -> bool:
        """Whether the state still fits the parameters. `p.data = p.data.clamp(...)` only moves one."""
        old, parts = self._param_column, _unwrapped(self._held) if self._indirect else self._held
        if visit((old,), (parts,), False, None) == UNCHANGED or not (moved := old.differing_rows(parts)):
            return True
        try:
            new = self._read_params()
        except (TypeError, ValueError):
            return False
        if new.tensors.device != self.device or any(
            _layout(new.tensors[row]) != _layout(old.tensors[row]) for row in moved
        ):
            return False
        self._param_column, self._bound = new, None
        return True

    def follow(self, state: State) -> bool:
        """Takes hold of the state. Returns False if the table is stale."""
        return self._state_columns.hold(self._entries(state)) and self._follow_params()

    def waking(self, grads: Sequence[Any]) -> list[int]:
        """The idle rows that have a gradient."""
        return [row for row in self._blanks if grads[row] is not None] if self._blanks else []

    def release(self) -> None:
        self._state_columns.release()

    def _bind(self, engine: Engine, settings: Settings, result: Array, tally: Tally | None) -> None:
        # Only the groups in use, so that the cost of a few rows does not grow with the number of groups.
        index_of = {group: index for index, group in enumerate(dict.fromkeys(self._groups))}
        groups = Groups(
            [settings.groups[group] for group in index_of], list(map(index_of.__getitem__, self._groups))
        )
        rows = Rows(groups, self._state_columns.steps)
        rows.records["position"], rows.records["offset"] = self._places, self._offsets
        compact = any(settings.bits[group].compact for group in index_of)
        table = BoundTable(
            engine,
            self._param_column,
            self._state_columns.columns,
            rows,
            StepOptions(settings.clipping, settings.skip_nonfinite, compact=compact),
            grads=_arrays.blank_column("grad", self._structure, self.device),
            result=result,
            tally=tally,
            pack_norms=functools.partial(self._roster.norms_by_param, self._places),
        )
        self._bound = table, settings, list(index_of)

    def bound(
        self,
        engine: Engine,
        settings: Settings,
        rates: Sequence[Any],
        result: Array,
        grads: tuple[Any, ...],
        tally: Tally | None,
    ) -> BoundTable:
        """The engine's table, with the rates of all the groups and the gradients of the next step."""
        if self._bound is None or self._bound[1] is not settings or self._bound[0].tally is not tally:
            self._bind(engine, settings, result, tally)
        table, _, groups = self._bound  # type: ignore[misc]
        if self.device is None:
            own_rates = table.rows.groups.rates
            for index, group in enumerate(groups):
                own_rates[index] = (
                    rate
                    if type(rate := rates[group]) is float
                    else _options.scalar("lr", rate, None, _options.scheduled)
                )
        else:
            own = [_options.scalar("lr", rates[group], self.device, _options.real) for group in groups]
            table.rows.groups.set_rates(own, self.device)
        if self._roster.sharding:
            labels = (self._structure.label("grad", row) for row in range(len(grads)))
            grads = tuple(map(placed_like, self._held, grads, labels))
        try:
            table.read_grads(_unwrapped(grads) if self._indirect else grads)
        except (TypeError, ValueError):
            table.read_grads(tuple(map(readable, grads)))
        return table
