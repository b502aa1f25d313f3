"""Private: AdamWeightDecay's fixed hyper-parameters, checked, for a step on the host or on replicas."""

import warnings
from typing import Any, NamedTuple

from .._engine import options as _options
from ..kernels.protocol import Clipping
from ..kernels.tables import Group
from .gradients import threshold
from .selection import Selection, patterns

DEFAULT_EPSILON = 1e-7
_CLIPS = ("clipvalue", "clipnorm", "global_clipnorm")


class Settings(NamedTuple):
    group: Group  # without weight decay, which `selection` gives each variable
    selection: Selection
    clipping: Clipping
    decay: float

    def decayed(self, rate: Any, step: Any) -> Any:
        """Both may be traced."""
        return rate / (1 + self.decay * step) if self.decay else rate

    def config(self) -> dict[str, Any]:
        """The arguments of `read_settings`."""
        return {
            "decay": self.decay,
            "beta_1": self.group.beta1,
            "beta_2": self.group.beta2,
            "epsilon": self.group.eps,
            "amsgrad": self.group.amsgrad,
            **self.selection.config(),
            **{name: limit for name, limit in zip(_CLIPS, self.clipping, strict=True) if limit is not None},
        }


def read_settings(
    *,
    decay: Any,
    beta_1: Any,
    beta_2: Any,
    epsilon: Any,
    amsgrad: Any,
    weight_decay_rate: Any,
    include_in_weight_decay: Any,
    exclude_from_weight_decay: Any,
    clipvalue: Any,
    clipnorm: Any,
    global_clipnorm: Any,
) -> Settings:
    if not (eps := _options.non_negative("epsilon", epsilon)):
        warnings.warn(f"an epsilon of 0 becomes {DEFAULT_EPSILON}, as in Keras", stacklevel=3)
    if clipnorm is not None and global_clipnorm is not None:
        raise ValueError("clipnorm and global_clipnorm exclude each other")
    betas = _options.beta("beta_1", beta_1), _options.beta("beta_2", beta_2)
    return Settings(
        Group(*betas, eps or DEFAULT_EPSILON, 0.0, keras_eps=True, amsgrad=_options.flag("amsgrad", amsgrad)),
        Selection(
            _options.non_negative("weight_decay_rate", weight_decay_rate),
            patterns("include_in_weight_decay", include_in_weight_decay),
            patterns("exclude_from_weight_decay", exclude_from_weight_decay),
        ),
        Clipping(*map(threshold, _CLIPS, (clipvalue, clipnorm, global_clipnorm))),
        _options.non_negative("decay", decay),
    )
