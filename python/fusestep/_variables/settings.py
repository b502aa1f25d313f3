"""Private: AdamWeightDecay's fixed hyper-parameters, checked, for a step on the host or on replicas."""

from typing import Any, NamedTuple

import numpy as np

from .._engine import options as _options
from ..kernels.protocol import Clipping
from ..kernels.tables import Group
from .rates import fitting
from .selection import matches

DEFAULT_EPSILON = 1e-7


def checked_epsilon(value: Any) -> float:
    if not (epsilon := _options.non_negative("epsilon", value)):
        raise ValueError(
            "epsilon must be positive: with 0, an element whose gradient is zero becomes NaN. Keras "
            f"replaces 0 by {DEFAULT_EPSILON}, so pass that to get its results"
        )
    return epsilon


def checked_decay(value: Any) -> float:
    return fitting("decay", _options.non_negative("decay", value), np.dtype(np.float32))


class AdamSettings(NamedTuple):
    """The constructor's arguments of these names. A config leaves out those that are at a default below."""

    decay: float
    beta_1: float
    beta_2: float
    epsilon: float
    amsgrad: bool
    weight_decay_rate: float
    include_in_weight_decay: tuple[str, ...] | None
    exclude_from_weight_decay: tuple[str, ...] | None
    clipvalue: float | None = None
    clipnorm: float | None = None
    global_clipnorm: float | None = None
    skip_nonfinite: bool = False
    lazy_rows: bool = False

    def config(self) -> dict[str, Any]:
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in self._asdict().items()
            if name not in self._field_defaults or value is not self._field_defaults[name]
        }

    @property
    def clipping(self) -> Clipping:
        return Clipping(self.clipvalue, self.clipnorm, self.global_clipnorm)

    def group(self, weight_decay: float) -> Group:
        numbers = self.beta_1, self.beta_2, self.epsilon, weight_decay
        return Group(*numbers, keras_eps=True, amsgrad=self.amsgrad, lazy_rows=self.lazy_rows)

    def decayed(self, rate: Any, step: Any) -> Any:
        """The rate under Keras's `decay`. The rate and the step may be traced."""
        return rate / (1 + self.decay * step) if self.decay else rate

    def weight_decay_for(self, name: str) -> float:
        """An include match selects, then an exclude match rejects, and whatever is left is selected."""
        included = matches(self.include_in_weight_decay, name)
        return (
            self.weight_decay_rate if included or not matches(self.exclude_from_weight_decay, name) else 0.0
        )

    def unmatched(self, names: list[str]) -> list[str]:
        """The lists of patterns that should have an effect but match none of `names`, in words."""
        return [
            f"{field}={list(listed)}"
            for field, listed in self._asdict().items()
            if self.weight_decay_rate and isinstance(listed, tuple) and listed
            if not any(matches(listed, name) for name in names)
        ]
