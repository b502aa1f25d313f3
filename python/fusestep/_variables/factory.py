"""Private module: create_optimizer."""

import warnings
from typing import Any

from .._engine import options as _options
from .adam import AdamWeightDecay
from .schedules import PolynomialDecay, Schedule, WarmUp, step_count


def create_optimizer(
    init_lr: float,
    num_train_steps: float,
    num_warmup_steps: float,
    end_lr: float = 0.0,
    optimizer_type: str = "adamw",
    *,
    offset_decay: bool = False,
    power: float = 1.0,
    **adam_weight_decay_arguments: Any,
) -> AdamWeightDecay:
    """An `AdamWeightDecay` with a linear warm-up and a polynomial decay, as transformers 2.9.1 makes it.

    By default `epsilon` is 1e-6, `weight_decay_rate` is 0.01, and "layer_norm" and "bias" are excluded.

    Args:
        optimizer_type: Ignored, with a warning if it is not "adamw".
        offset_decay: Starts the decay where the warm-up ends, as later releases do.
        power: Of the decay.
    """
    if optimizer_type != "adamw":
        warnings.warn(f"optimizer_type={optimizer_type!r} is ignored: this is AdamW", stacklevel=2)
    init_lr, end_lr = _options.non_negative("init_lr", init_lr), _options.non_negative("end_lr", end_lr)
    train = step_count("num_train_steps", num_train_steps)
    warmup = step_count("num_warmup_steps", num_warmup_steps)
    if (decay_steps := train - warmup * _options.flag("offset_decay", offset_decay)) <= 0:
        raise ValueError(f"num_train_steps must be above {warmup * offset_decay}, not {train}")
    schedule: Schedule = PolynomialDecay(init_lr, decay_steps, end_lr, power)
    if warmup:
        schedule = WarmUp(init_lr, schedule, warmup, offset_decay=offset_decay)
    defaults = {
        "epsilon": 1e-6,
        "weight_decay_rate": 0.01,
        "exclude_from_weight_decay": ["layer_norm", "bias"],
    }
    return AdamWeightDecay(**{"learning_rate": schedule, **defaults, **adam_weight_decay_arguments})
