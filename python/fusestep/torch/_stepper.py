"""Private: takes one optimizer's steps, by keeping a table of its groups and state for the engine."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from .._arrays import device_of
from .._engine import options as _options
from .._engine.engine import Engine
from .._engine.results import SkipWatch, StepResult
from ..kernels.devices import Twins
from ..kernels.tables import FLOAT64, RESULT, Groups, new_records
from . import _settings, _threads
from ._consensus import NormSpan
from ._sharding import is_dtensor, local
from ._table import Operands, State, Table, params_in


def skipped_result(has_norm: bool) -> StepResult:
    """The result of a step that GradScaler skipped, because a gradient overflowed."""
    record = new_records(RESULT, 1)
    record["skipped"], record["has_norm"], record["grad_norm"] = 1, has_norm, math.inf
    return StepResult(record)


def _argument(value: Any) -> Any:
    """A number from `step`'s caller. One on a GPU stays there, since reading it would wait."""
    value = value.full_tensor() if is_dtensor(value) else value
    return value if _options.on_a_device(value) else _settings.number(value)


class Stepper:
    """Holds nothing that is pickled. The optimizer's lock guards it."""

    def __init__(self, span: NormSpan) -> None:
        self._span = span
        self._engine = Engine(None)
        self._record = new_records(RESULT, 1)
        self._skips = SkipWatch()
        self._twins: Twins | None = None
        self._table: Table | None = None
        self._cached_settings: tuple[list[Any], _settings.Settings] | None = None

    def forget_table(self) -> None:
        self._table = None

    def _current_settings(self, param_groups: _settings.ParamGroups) -> _settings.Settings:
        snapshot = _settings.snapshot(param_groups)
        if self._cached_settings is None or snapshot != self._cached_settings[0]:
            self._cached_settings = snapshot, _settings.read(param_groups)
        return self._cached_settings[1]

    def _new_table(
        self, param_groups: _settings.ParamGroups, state: State, settings: _settings.Settings, keep_idle: bool
    ) -> tuple[Table, Operands]:
        table = Table(param_groups, state, settings, keep_idle, spare_row=self._span.sums_over_ranks)
        operands = table.first_operands()
        self._engine.check_step(
            operands.columns,
            rows=table.rows,
            result=self._record,
            clipping=settings.clipping,
            compact=table.compact,
        )
        return table, operands

    def _current_table(
        self, param_groups: _settings.ParamGroups, state: State, settings: _settings.Settings
    ) -> tuple[Table, Operands]:
        if self._table and (operands := self._table.operands(param_groups, state, settings)):
            return self._table, operands
        params = params_in(param_groups)
        for gpu in set(filter(None, map(device_of, map(local, params)))):
            gpu.refuse_capture("this step sets up the state", "take one outside the graph first")
        self._table = None
        self._span.check_params(params, settings)
        try:
            # Parameters that only now and then have a gradient keep their rows, which saves rebuilding.
            table, operands = self._new_table(param_groups, state, settings, keep_idle=True)
        except (TypeError, ValueError):
            # But an idle parameter that was offloaded or quantized meanwhile must not stop the others.
            table, operands = self._new_table(param_groups, state, settings, keep_idle=False)
        if (device := operands.columns.params.tensors.device) and (
            not self._twins or self._twins.device != device
        ):
            self._twins = Twins(device, [self._record])
            self._engine.use_twins(self._twins)
        table.commit(state)
        self._table = table
        return table, operands

    def step(
        self,
        param_groups: Sequence[dict[str, Any]],
        defaults: Mapping[str, Any],
        state: State,
        grad_multiplier: Any,
        known_norm: Any,
    ) -> StepResult:
        _settings.complete(param_groups, defaults)
        settings, rates = self._current_settings(param_groups), _settings.rates(param_groups)
        table, operands = self._current_table(param_groups, state, settings)
        rows, columns = table.rows, operands.columns
        if rows.groups.groups is not settings.groups:
            rows.groups = Groups(settings.groups, rows.groups.group_of_row)
        device = columns.params.tensors.device
        rows.groups.set_rates([_options.scalar("lr", lr, device, _options.real) for lr in rates], device)
        if known_norm is not None:
            known_norm = _options.known_norm(_argument(known_norm), settings.clipping, device)

        # A known norm is already the whole model's. A graph cannot hold the comparison of replicas.
        on_host = (
            settings.measures
            and known_norm is None
            and self._span.communicates(bool(table.sharding))
            and (table.sharding or self._span.sums_over_ranks or not (device and device.capturing()))
        )
        multiplier = _options.scalar(
            "grad_multiplier", _argument(grad_multiplier), None if on_host else device, _options.finite
        )
        reduce = None
        if on_host:
            is_float64 = columns.params.tensors.rows["dtype"] == FLOAT64
            reduce = self._span.reducer(table.sharding, table.positions, is_float64, settings, multiplier)
        self._engine.use_threads(_threads.current())
        result = self._engine.step(
            columns,
            rows=rows,
            result=self._record,
            clipping=settings.clipping,
            skip_nonfinite=settings.skip_nonfinite,
            grad_multiplier=multiplier,
            known_norm=known_norm,
            reduce=reduce,
            compact=table.compact,
        )
        self._skips.see(result, self._record, stacklevel=1)
        return result
