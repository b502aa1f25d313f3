"""Private module: the drop-in for `torch.optim.SGD`, and the optimizer for any rule."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from ..rules._rule import Rule, checked_rule
from . import _recipes
from ._optimizer import FusedOptimizer


class SGD(FusedOptimizer, torch.optim.SGD):
    """`torch.optim.SGD` on the CPU, with all that `AdamW` has. The decay is added after any clip."""

    __module__ = "fusestep.torch"
    _recipe = _recipes.SGD

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | torch.Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        clip_value: float | None = None,
        clip_tensor_norm: float | None = None,
        clip_global_norm: float | None = None,
        skip_nonfinite: bool = False,
        master_bits: int | None = None,
        moment_bits: int | None = None,
        seed: int = 0,
        lazy_rows: bool = False,
        norm_group: Any = None,
    ) -> None:
        defaults: dict[str, Any] = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "foreach": foreach,
            "differentiable": differentiable,
            "fused": fused,
            "clip_value": clip_value,
            "clip_tensor_norm": clip_tensor_norm,
            "clip_global_norm": clip_global_norm,
            "skip_nonfinite": skip_nonfinite,
            "master_bits": master_bits,
            "moment_bits": moment_bits,
            "seed": seed,
            "lazy_rows": lazy_rows,
        }
        super().__init__(params, defaults, norm_group)


class Optimizer(FusedOptimizer):
    """Any rule of `fusestep.rules` as a PyTorch optimizer, with all that `AdamW` has.

    The rule's hyper-parameters are keywords here and keys of `param_groups`, and its states are keys of
    `state`. Only `rules.adamw` runs on a GPU.
    """

    __module__ = "fusestep.torch"

    def __init__(
        self,
        params: ParamsT,
        rule: Rule,
        lr: float | torch.Tensor = 1e-3,
        *,
        maximize: bool = False,
        clip_value: float | None = None,
        clip_tensor_norm: float | None = None,
        clip_global_norm: float | None = None,
        skip_nonfinite: bool = False,
        master_bits: int | None = None,
        moment_bits: int | None = None,
        seed: int = 0,
        lazy_rows: bool = False,
        norm_group: Any = None,
        **hyper: Any,
    ) -> None:
        checked_rule(rule)._check_names(hyper)
        self._recipe = _recipes.Recipe(rule)
        defaults: dict[str, Any] = {
            "rule": self._recipe.name,
            "lr": lr,
            **rule._defaults,
            **hyper,
            "maximize": maximize,
            "differentiable": False,
            "clip_value": clip_value,
            "clip_tensor_norm": clip_tensor_norm,
            "clip_global_norm": clip_global_norm,
            "skip_nonfinite": skip_nonfinite,
            "master_bits": master_bits,
            "moment_bits": moment_bits,
            "seed": seed,
            "lazy_rows": lazy_rows,
        }
        super().__init__(params, defaults, norm_group)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"rule": self._recipe.rule}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if "rule" in state:  # `load_state_dict` comes here too, without one
            self._recipe = _recipes.Recipe(state.pop("rule"))
        super().__setstate__(state)
