"""Private: reads the hyper-parameters in `param_groups`, which anyone may change between steps."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .._arrays import device_of
from .._engine import options as _options
from .._slots.bits import Bits, read_bits
from ..kernels.protocol import Clipping
from ..kernels.tables import Group

_CLIPS = ("clip_value", "clip_tensor_norm", "clip_global_norm")
# One step has one norm and one skip, so the groups must agree on these.
SHARED = (*_CLIPS, "skip_nonfinite")
BITS = ("master_bits", "moment_bits")
_KEYS = (
    "eps",
    "weight_decay",
    "decoupled_weight_decay",
    "amsgrad",
    "maximize",
    "differentiable",
    "seed",
    *BITS,
    *SHARED,
)

_ROUNDING = 2**-20  # a few operations on a float32 rate

ParamGroups = Sequence[Mapping[str, Any]]


def number(value: Any) -> Any:
    """PyTorch takes a tensor of one element, in any shape, for a number."""
    return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value


class Settings(NamedTuple):
    """Everything but the rates."""

    groups: list[Group]
    bits: list[Bits]
    clipping: Clipping
    skip_nonfinite: bool


def _read_group(group: Mapping[str, Any]) -> Group:
    if group["differentiable"]:
        raise ValueError("differentiable=True is not supported: the fused step records no graph")
    base = _options.base_group(
        list(map(number, group["betas"])), number(group["eps"]), "torch", bool(group["amsgrad"])
    )
    weight_decay = _options.non_negative("weight_decay", number(group["weight_decay"]))
    if weight_decay and not group["decoupled_weight_decay"]:
        raise ValueError(
            "decoupled_weight_decay=False is not supported: that is Adam's L2 penalty, not AdamW's"
        )
    return base._replace(
        weight_decay=weight_decay, maximize=bool(group["maximize"]), seed=_options.seed(group["seed"])
    )


def read(param_groups: ParamGroups) -> Settings:
    first = param_groups[0]
    clipping = _options.clipping(*(number(first[key]) for key in _CLIPS))
    for index, group in enumerate(param_groups):
        for key in SHARED:
            if group[key] != first[key]:
                raise ValueError(
                    f"{key} is {first[key]} in parameter group 0 but {group[key]} in group {index}; it "
                    "spans all groups, so they must agree"
                )
    return Settings(
        list(map(_read_group, param_groups)),
        [read_bits(*(group[key] for key in BITS)) for group in param_groups],
        clipping,
        _options.flag("skip_nonfinite", first["skip_nonfinite"]),
    )


def snapshot(param_groups: ParamGroups) -> list[Any]:
    """Equal snapshots give equal settings, and are quicker to take."""
    values = [value for group in param_groups for value in (*group["betas"], *map(group.__getitem__, _KEYS))]
    # A tensor may be changed in place, so its value is what counts.
    return [value if value is None or type(value) in (float, bool) else number(value) for value in values]


def _rate(group: Mapping[str, Any]) -> Any:
    # A schedule that multiplies its way down to zero, as LinearLR does, may end a rounding error below it.
    if type(lr := group["lr"]) is not float and device_of(lr) is not None:
        if "initial_lr" not in group:
            return lr
        return torch.where(lr < -_ROUNDING * group["initial_lr"], lr, lr.clamp(min=0))
    lr = _options.real("lr", number(lr))
    if lr < 0 and -lr <= _ROUNDING * number(group.get("initial_lr", 0)):
        return 0.0
    return _options.non_negative("lr", lr)


def rates(param_groups: ParamGroups) -> list[Any]:
    """Floats, apart from tensors on a GPU, which reading would wait for."""
    return list(map(_rate, param_groups))
