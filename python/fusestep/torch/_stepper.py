"""Private: takes one optimizer's steps, by keeping tables of its groups and state for the engine."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays import device_of
from .._arrays.reader import same
from .._engine import options as _options
from .._engine.engine import Engine
from .._engine.results import SkipWatch, StepResult
from .._engine.table import BoundTable
from ..kernels.devices import Device, Twins
from ..kernels.tables import FLOAT64, RESULT, Tally, new_records
from . import _settings, _threads
from ._consensus import NormSpan
from ._recipes import Recipe
from ._roster import Roster
from ._sharding import is_dtensor, local
from ._table import ParameterTable, State

_GRAD = operator.attrgetter("grad")


def skipped_result(has_norm: bool) -> StepResult:
    """The result of a step that GradScaler skipped, because a gradient overflowed."""
    record = new_records(RESULT, 1)
    record["skipped"], record["has_norm"], record["grad_norm"] = 1, has_norm, math.inf
    return StepResult(record)


def _argument(value: Any) -> Any:
    """A number from `step`'s caller. One on a GPU stays there, since reading it would wait."""
    if type(value) is float:
        return value
    value = value.full_tensor() if is_dtensor(value) else value
    return value if _options.on_a_device(value) else _settings.number(value)


class _Prepared(NamedTuple):
    """What `Stepper.prepare` has read."""

    settings: _settings.Settings
    rates: list[Any]
    roster: Roster
    # The whole table under None, and those of parts under their parameters' ids.
    tables: dict[tuple[int, ...] | None, ParameterTable]


class Stepper:
    """Holds nothing that is pickled. The optimizer's lock guards it.

    Attributes:
        record: The totals of whole steps. On a GPU they are kept in `twins`.
    """

    def __init__(self, recipe: Recipe, span: NormSpan) -> None:
        self._recipe, self._stored, self._span = recipe, _settings.getter_of_stored(recipe), span
        self._engine = Engine(None)
        self.record, self._record_of_parts = new_records(RESULT, 1), new_records(RESULT, 1)
        self.twins: Twins | None = None
        self._skips = SkipWatch()
        self._prepared: _Prepared | None = None
        self._cached_settings: tuple[tuple[Any, ...], _settings.Settings] | None = None

    def forget_table(self) -> None:
        self._prepared = None

    def _current_settings(self, param_groups: _settings.ParamGroups) -> _settings.Settings:
        cached = self._cached_settings
        if cached is not None and same(tuple(map(self._stored, param_groups)), cached[0]):
            return cached[1]
        snapshot = _settings.snapshot(self._recipe, param_groups)
        if cached is None or not same(snapshot, cached[0]):
            cached = self._cached_settings = snapshot, _settings.read(self._recipe, param_groups)
        return cached[1]

    def prepare(self, param_groups: Sequence[dict[str, Any]], defaults: Mapping[str, Any]) -> _Prepared:
        """Reads the groups and their settings, for the calls of `step_part` that follow."""
        _settings.complete(param_groups, defaults)
        settings, rates = self._current_settings(param_groups), _settings.rates(param_groups)
        if self._prepared is not None and self._prepared.roster.is_true_of(param_groups, settings):
            roster, tables = self._prepared[2:]
        else:
            self._prepared, roster, tables = None, Roster(param_groups, settings), {}
            self._span.check_params(roster.listed, settings)
        self._engine.use_threads(_threads.current())
        prepared = self._prepared = _Prepared(settings, rates, roster, tables)
        return prepared

    def _bound(
        self,
        prepared: _Prepared,
        table: ParameterTable,
        whole: bool,
        grads: tuple[Any, ...],
        tally: Tally | None,
    ) -> BoundTable:
        record = self.record if whole else self._record_of_parts
        return table.bound(self._engine, prepared.settings, prepared.rates, record, grads, tally)

    def _use_device(self, device: Device | None) -> None:
        if device is not None and (self.twins is None or self.twins.device != device):
            self.twins = Twins(device, [self.record, self._record_of_parts])
            self._engine.use_twins(self.twins)

    def _set_up(
        self,
        prepared: _Prepared,
        state: State,
        key: tuple[int, ...] | None,
        grads: tuple[Any, ...],
        tally: Tally | None,
        waking: list[int] | None,
    ) -> tuple[ParameterTable, BoundTable]:
        """Makes a new table. With `waking`, it is the old one with those rows set up as well."""
        settings, _, roster, tables = prepared
        places = range(len(roster.params)) if key is None else [roster.place_of[its_id] for its_id in key]
        previous = tables.pop(key, None)
        with_grads = [row for row, grad in enumerate(grads) if grad is not None]
        if waking and previous and not previous.is_all_idle:
            attempts = [waking]
        else:
            # Parameters that only now and then have a gradient keep their rows. But an idle one that was
            # offloaded or quantized meanwhile must not stop the others.
            with_state = (row for row, place in enumerate(places) if state.get(roster.params[place]))
            previous, attempts = None, [sorted({*with_grads, *with_state}), with_grads]
        for gpu in {device_of(local(roster.params[places[row]])) for row in attempts[0]}:
            if gpu is not None:
                gpu.refuse_capture("this step sets up the state", "take one outside the graph first")
        for rows in attempts:
            try:
                table = ParameterTable(roster, places, state, settings, rows, previous)
                (bound := self._bound(prepared, table, key is None, grads, tally)).check()
                break
            except (TypeError, ValueError):
                if rows == attempts[-1]:
                    raise
        self._use_device(table.device)
        table.commit(state)
        tables[key] = table
        return table, bound

    def step_part(self, params: Sequence[Any], grads: tuple[Any, ...], state: State) -> StepResult:
        """Steps some parameters alone with `grads`, at a cost that follows their number.

        They get the bits of a whole step, except that a global norm and a skip span only them. The groups
        are as `prepare` last read them, and `record` is left alone.
        """
        prepared, key = self._prepared, tuple(map(id, params))
        assert prepared is not None, "prepare comes first"
        table = prepared.tables.get(key)
        try:
            waking = table.waking(grads) if table is not None and table.follow(state) else None
            if table is not None and waking == []:
                return self._bound(prepared, table, False, grads, None).step()
            table, bound = self._set_up(prepared, state, key, grads, None, waking)
            return bound.step()
        finally:
            if table is not None:
                table.release()

    def step(
        self,
        param_groups: Sequence[dict[str, Any]],
        defaults: Mapping[str, Any],
        state: State,
        grad_multiplier: Any,
        known_norm: Any,
        sums: tuple[Sequence[Any], Tally | None] | None = None,
    ) -> StepResult:
        """With `sums`, a tensor or None for each place of the roster stands in for `.grad`.

        Their tally, if given, has a row for each place too. The step then measures nothing, and empties it.
        """
        prepared = self.prepare(param_groups, defaults)
        table = prepared.tables.get(None)
        try:
            # Following comes first, because its prefetches make `.grad` cheaper to read.
            is_current = table is not None and table.follow(state)
            grads, tally = (
                (tuple(sums[0]), sums[1]) if sums else (tuple(map(_GRAD, prepared.roster.params)), None)
            )
            waking = table.waking(grads) if table is not None and is_current else None
            if table is not None and waking == []:
                bound = self._bound(prepared, table, True, grads, tally)
            else:
                if table is not None and waking is None:
                    # A parameter may have become a shard in place.
                    self._prepared = None
                    prepared = self.prepare(param_groups, defaults)
                table, bound = self._set_up(prepared, state, None, grads, tally, waking)
            return self._step_whole(prepared, bound, grad_multiplier, known_norm)
        finally:
            if table is not None:
                table.release()

    def _step_whole(
        self, prepared: _Prepared, table: BoundTable, multiplier: Any, known_norm: Any
    ) -> StepResult:
        settings, sharding, device = prepared.settings, prepared.roster.sharding, table.params.tensors.device
        if known_norm is not None:
            known_norm = _options.known_norm(_argument(known_norm), settings.clipping, device)
        # A known norm is already the whole model's. A graph cannot hold the comparison of replicas.
        on_host = (
            settings.measures
            and known_norm is None
            and self._span.communicates(bool(sharding))
            and (sharding or self._span.sums_over_ranks or not (device and device.capturing()))
        )
        multiplier = _options.multiplier(
            "grad_multiplier", _argument(multiplier), None if on_host else device
        )
        reduce = None
        if on_host:
            is_float64 = table.params.tensors.rows["dtype"] == FLOAT64
            positions = np.arange(len(prepared.roster.listed))
            reduce = self._span.reducer(sharding, positions, is_float64, settings, multiplier)
        result = table.step(multiplier, known_norm, reduce=reduce)
        self._skips.see(result, self.record, stacklevel=1)
        return result
