"""Private: AdamWeightDecay's fixed hyper-parameters, checked, for a step on the host or on replicas."""

from typing import Any, NamedTuple

import numpy as np

from .._engine import options as _options
from ..kernels.protocol import Clipping
from ..kernels.tables import Group
from .gradients import threshold
from .selection import Selection, patterns

DEFAULT_EPSILON = 1e-7
_CLIPS = ("clipvalue", "clipnorm", "global_clipnorm")


class AdamSettings(NamedTuple):
    group: Group  # without weight decay, which `selection` gives each variable
    selection: Selection
    clipping: Clipping
    decay: float
    skip_nonfinite: bool

    @property
    def may_skip(self) -> bool:
        return self.skip_nonfinite or self.clipping.max_norm is not None

    def decayed(self, rate: Any, step: Any) -> Any:
        """The rate under Keras's `decay`. The rate and the step may be traced."""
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
            **({"skip_nonfinite": True} if self.skip_nonfinite else {}),
            **({"lazy_rows": True} if self.group.lazy_rows else {}),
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
    skip_nonfinite: Any,
    lazy_rows: Any,
) -> AdamSettings:
    if not (eps := _options.non_negative("epsilon", epsilon)):
        raise ValueError(
            "epsilon must be positive: with 0, an element whose gradient is zero becomes NaN. Keras "
            f"replaces 0 by {DEFAULT_EPSILON}, so pass that to get its results"
        )
    if (decay := _options.non_negative("decay", decay)) > float(np.finfo(np.float32).max):
        raise ValueError(f"decay is too large for float32: {decay}")
    if clipnorm is not None and global_clipnorm is not None:
        raise ValueError("clipnorm and global_clipnorm exclude each other")
    betas = _options.beta("beta_1", beta_1), _options.beta("beta_2", beta_2)
    return AdamSettings(
        Group(
            *betas,
            eps,
            0.0,
            keras_eps=True,
            amsgrad=_options.flag("amsgrad", amsgrad),
            lazy_rows=_options.flag("lazy_rows", lazy_rows),
        ),
        Selection(
            _options.non_negative("weight_decay_rate", weight_decay_rate),
            patterns("include_in_weight_decay", include_in_weight_decay),
            patterns("exclude_from_weight_decay", exclude_from_weight_decay),
        ),
        Clipping(*map(threshold, _CLIPS, (clipvalue, clipnorm, global_clipnorm))),
        decay,
        _options.flag("skip_nonfinite", skip_nonfinite),
    )
