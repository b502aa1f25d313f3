"""Private module: create_optimizer."""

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
    offset_decay: bool = True,
    power: float = 1.0,
    **adam_weight_decay_arguments: Any,
) -> AdamWeightDecay:
    """An `AdamWeightDecay` whose rate rises linearly to `init_lr`, and then decays to `end_lr`.

    By default `epsilon` is 1e-6 and `weight_decay_rate` is 0.01, and variables whose names hold "LayerNorm",
    "layer_norm" or "bias" are not decayed.

    Args:
        optimizer_type: Must be "adamw".
        offset_decay: Starts the decay where the warm-up ends. Without it the decay counts from step 0, as in
            transformers 2.9.1, and the rate drops at the end of the warm-up.
        power: The exponent of the decay.
    """
    if not isinstance(optimizer_type, str) or optimizer_type.lower() != "adamw":
        raise ValueError(
            f'optimizer_type must be "adamw", the only one that there is, not {optimizer_type!r}'
        )
    if "learning_rate" in adam_weight_decay_arguments:
        raise TypeError("create_optimizer makes the learning_rate; to pass your own, use AdamWeightDecay")
    init_lr, end_lr = _options.non_negative("init_lr", init_lr), _options.non_negative("end_lr", end_lr)
    train = step_count("num_train_steps", num_train_steps)
    warmup = step_count("num_warmup_steps", num_warmup_steps)
    if not train:
        raise ValueError("num_train_steps must be positive, not 0")
    # A warm-up as long as the run leaves no steps to decay in. Counted from step 0, the decay is then over.
    offset_decay = _options.flag("offset_decay", offset_decay) and warmup < train
    schedule: Schedule = PolynomialDecay(init_lr, train - warmup * offset_decay, end_lr, power)
    if warmup:
        schedule = WarmUp(init_lr, schedule, warmup, offset_decay=offset_decay)
    defaults: dict[str, Any] = {
        "epsilon": 1e-6,
        "weight_decay_rate": 0.01,
        "exclude_from_weight_decay": ["LayerNorm", "layer_norm", "bias"],
    }
    return AdamWeightDecay(schedule, **defaults | adam_weight_decay_arguments)
