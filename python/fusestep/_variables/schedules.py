"""Private module: learning-rate schedules. They compute in float32, on traced steps too."""

import dataclasses
import numbers
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from .._engine import options as _options
from . import values
from .reads import read_if_variable

Schedule = Callable[[Any], Any]


def serialize(name: str, rate: Any) -> Any:
    """A number as it is, and a schedule as its class and config."""
    if not callable(rate):
        return rate
    if not hasattr(rate, "get_config"):
        raise TypeError(f"{name} has no config: it is a {type(rate).__name__}, without a get_config()")
    return {"class_name": type(rate).__name__, "config": rate.get_config()}


def deserialize(rate: Any, custom_objects: Mapping[str, Any] | None) -> Any:
    if not isinstance(rate, Mapping):
        return rate
    classes = {"PolynomialDecay": PolynomialDecay, "WarmUp": WarmUp, **(custom_objects or {})}
    if "config" not in rate or rate.get("class_name") not in classes:
        raise ValueError(
            f"a schedule needs a 'config' and a 'class_name' among {sorted(classes)}, but is {dict(rate)}; "
            "pass other classes as custom_objects"
        )
    kind: Any = classes[rate["class_name"]]
    nests = isinstance(kind, type) and issubclass(kind, WarmUp)
    return kind.from_config(rate["config"], *([custom_objects] if nests else []))


def _as_steps(step: Any) -> Any:
    steps = values.as_array("step", read_if_variable(step))
    if not values.is_traced(steps) and not (steps >= 0).all():
        raise ValueError(f"step must not be negative, but is {steps}")
    return steps


def step_count(name: str, value: Any) -> float:
    """A number of steps, which stays an integer if it is one."""
    count = _options.non_negative(name, value)
    return int(count) if isinstance(_options.unwrap(value), numbers.Integral) else count


def _rate(name: str, value: Any) -> float:
    if (rate := _options.non_negative(name, value)) > float(np.finfo(np.float32).max):
        raise ValueError(f"{name} is too large for float32, in which schedules compute: {rate}")
    return rate


def _optional_name(name: str, value: Any) -> str | None:
    if not isinstance(value, str | None):
        raise TypeError(f"{name} must be a string or None, not {type(value).__name__}")
    return value


def _normalize(schedule: object, **checks: Callable[[str, Any], Any]) -> None:
    """Leaves plain Python values in the fields, which JSON can hold."""
    for field, check in checks.items():
        object.__setattr__(schedule, field, check(field, getattr(schedule, field)))


@dataclasses.dataclass(frozen=True)
class PolynomialDecay:
    """Goes from the initial to the end rate in `decay_steps`, then stays there, or with `cycle` restarts."""

    __module__ = "fusestep"  # what pickles name, so that this file may move
    initial_learning_rate: float
    decay_steps: float
    end_learning_rate: float = 0.0001
    power: float = 1.0
    cycle: bool = False
    name: str | None = None

    def __post_init__(self) -> None:
        _normalize(
            self,
            initial_learning_rate=_rate,
            decay_steps=step_count,
            end_learning_rate=_rate,
            power=_options.non_negative,
            cycle=_options.flag,
            name=_optional_name,
        )
        if not self.decay_steps:
            raise ValueError("decay_steps must be positive, not 0")

    def __call__(self, step: Any) -> Any:
        """The float32 rate at `step`, which may be an array or a variable."""
        steps = _as_steps(step).astype(np.float32)
        xp, length = values.namespace(steps), np.float32(self.decay_steps)
        if self.cycle:
            length = length * xp.maximum(1, xp.ceil(steps / length))
        initial, end = np.float32(self.initial_learning_rate), np.float32(self.end_learning_rate)
        # XLA may divide by multiplying, and so pass 1; a fractional power of what is left would be NaN.
        left = xp.where(steps < length, xp.maximum(1 - steps / length, 0), 0)
        return (initial - end) * left ** np.float32(self.power) + end

    def get_config(self) -> dict[str, Any]:
        """The arguments that would make this schedule again, in a form that JSON can hold."""
        return dataclasses.asdict(self)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """The schedule that gave `config`."""
        return cls(**config)


@dataclasses.dataclass(frozen=True)
class WarmUp:
    """Rises from 0 toward `initial_learning_rate` for `warmup_steps`, then follows `decay_schedule_fn`.

    `decay_schedule_fn` is given the step itself, or with `offset_decay` the steps since the warm-up ended.
    """

    __module__ = "fusestep"  # what pickles name, so that this file may move
    initial_learning_rate: float
    decay_schedule_fn: Schedule
    warmup_steps: float
    power: float = 1.0
    name: str | None = None
    offset_decay: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        _normalize(
            self,
            initial_learning_rate=_rate,
            warmup_steps=step_count,
            power=_options.non_negative,
            name=_optional_name,
            offset_decay=_options.flag,
        )
        if not callable(self.decay_schedule_fn):
            raise TypeError(
                f"decay_schedule_fn must be callable, not {type(self.decay_schedule_fn).__name__}"
            )

    def _warming(self, steps: Any) -> Any:
        done = steps.astype(np.float32) / np.float32(self.warmup_steps)
        return np.float32(self.initial_learning_rate) * done ** np.float32(self.power)

    def __call__(self, step: Any) -> Any:
        """The float32 rate at `step`, which may be an array or a variable."""
        steps = _as_steps(step)
        xp, offset = values.namespace(steps), self.warmup_steps * self.offset_decay
        if xp is np and not steps.ndim:
            # The inner schedule need not be defined during the warm-up, nor take arrays.
            if steps < self.warmup_steps:
                return self._warming(steps)
            return np.float32(self.decay_schedule_fn(steps.item() - offset))
        decayed = xp.asarray(self.decay_schedule_fn(xp.maximum(steps, offset) - offset), np.float32)
        return (
            xp.where(steps < self.warmup_steps, self._warming(steps), decayed)
            if self.warmup_steps
            else decayed
        )

    def get_config(self) -> dict[str, Any]:
        """The arguments that would make this schedule again, in a form that JSON can hold."""
        config = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return config | {"decay_schedule_fn": serialize("decay_schedule_fn", self.decay_schedule_fn)}

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Mapping[str, Any] | None = None) -> Self:
        """The schedule that gave `config`. `custom_objects` has your own schedules' classes, by name."""
        inner = deserialize(config.get("decay_schedule_fn"), custom_objects)
        return cls(**{**config, "decay_schedule_fn": inner})


def is_built_in(schedule: Schedule) -> bool:
    """Whether it is made of the classes above alone. Its rates then never change, and are always in range."""
    if type(schedule) is WarmUp:
        return is_built_in(schedule.decay_schedule_fn)
    return type(schedule) is PolynomialDecay
