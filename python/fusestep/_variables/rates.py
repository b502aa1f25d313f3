"""Private: the numbers that a step is given anew each time: the learning rate and the gradient multiplier."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._arrays.structure import is_array
from .._engine import options as _options
from ..kernels.limits import ROUNDING_SLACK
from . import replicas, values
from .reads import Reads
from .replicas import Replica
from .schedules import Schedule, is_built_in
from .values import DType


def _stored(value: Any) -> Any:
    """An autocast scope is for the model's arithmetic, and must not round a rate."""
    return value._read(value.dtype) if isinstance(value, Reads) else value


def held_number(rate: Any) -> Any:
    """What an optimizer keeps of a numeric rate: a float, or the very array, whose edits are followed."""
    number = _options.scheduled("learning_rate", rate)
    return rate if is_array(rate) and not isinstance(rate, np.generic) else number


def held_rate(rate: Any) -> Any:
    return rate if callable(rate) else held_number(rate)


def arithmetic_of(variables: Sequence[Reads]) -> DType:
    """The narrowest precision in which any of these variables is stepped."""
    return np.dtype(np.float64 if all(variable.dtype == np.float64 for variable in variables) else np.float32)


def host_multiplier(multiplier: Any) -> float:
    return _options.finite("grad_multiplier", values.on_host("grad_multiplier", _stored(multiplier)))


def fitting(name: str, number: float, arithmetic: DType) -> float:
    """Refuses a number that `arithmetic` would round to infinity, as the C library does on the host."""
    if abs(number) > float(np.finfo(arithmetic).max):
        raise ValueError(f"{name} is too large for {arithmetic}: {number}")
    return number


def _traced_scalar(name: str, value: Any, arithmetic: DType) -> Any:
    if value.shape or not (values.is_float(value.dtype) or value.dtype.kind in "iu"):
        raise TypeError(f"{name} must be a number, but is {value.dtype} of shape {value.shape}")
    return value.astype(float), values.namespace(value).isfinite(value.astype(arithmetic))


def _scheduled_rate(replica: Replica, schedule: Any, step: Any, arithmetic: DType) -> Any:
    """The schedule's rate inside `run`, which raises where a step on the host would."""
    name, rate = "learning_rate(step)", _stored(schedule(step))
    if not values.is_traced(rate):
        return fitting(name, _options.scheduled(name, rate), arithmetic)
    rate, finite = _traced_scalar(name, rate, arithmetic)
    if not is_built_in(schedule):  # a check makes the host wait for the devices
        wrong = ~finite | (rate < -ROUNDING_SLACK)
        replica.flag(wrong, ValueError(f"{name} must be finite and not negative"))
    return values.namespace(rate).where(finite & (rate > 0), rate, 0)


def replica_multiplier(replica: Replica, multiplier: Any, arithmetic: DType) -> Any:
    name, multiplier = "grad_multiplier", _stored(multiplier)
    if not values.is_traced(multiplier):
        return fitting(name, _options.finite(name, multiplier), arithmetic)
    multiplier, finite = _traced_scalar(name, multiplier, arithmetic)
    replica.flag(~finite, ValueError(f"{name} must be finite"))
    return values.namespace(multiplier).where(finite, multiplier, 0)


class LearningRate:
    """An optimizer's rate, which the replicas' programs look up at each launch. Set `held` to change it."""

    def __init__(self, held: Any) -> None:
        self.held = held

    def schedule(self) -> Schedule | None:
        return self.held if callable(self.held) else None

    def at(self, step: int = 0) -> float:
        if callable(rate := self.held):
            return _options.scheduled(f"learning_rate({step})", _stored(rate(step)))
        return _options.scheduled("learning_rate", rate)

    def for_float32(self) -> float:
        return fitting("learning_rate", self.at(), np.dtype(np.float32))

    def shown(self) -> Any:
        """The rate as it was set. In a kept program a number is traced, so as to follow changes."""
        replicas.watch(self, LearningRate.schedule)
        if (replica := replicas.replica()) is not None and replica.is_kept and not callable(self.held):
            return replica.operand(self, LearningRate.at)
        return self.held

    def on_replicas(self, replica: Replica, step: Any, arithmetic: DType) -> Any:
        replica.watch(self, LearningRate.schedule)
        if (schedule := self.schedule()) is not None:
            return _scheduled_rate(replica, schedule, step, arithmetic)
        return replica.operand(
            self, LearningRate.at if arithmetic == np.float64 else LearningRate.for_float32
        )
