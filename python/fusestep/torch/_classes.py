"""Private module: the drop-ins for PyTorch's AdamW, Adam and SGD, and the optimizer for any rule."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from ..rules._rule import Rule, checked_rule
from . import _recipes, _settings
from ._optimizer import FusedOptimizer

_PYTORCH_FLAGS = ("maximize", "foreach", "capturable", "differentiable", "fused", "decoupled_weight_decay")


def _defaults(recipe: _recipes.Recipe, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a constructor's arguments that the parameter groups hold, in PyTorch's order."""
    keys = ("lr", *recipe.rule._defaults, *_PYTORCH_FLAGS, *_settings.ADDED, "lazy_rows")
    return {key: arguments[key] for key in keys if key in arguments}


class AdamW(FusedOptimizer, torch.optim.AdamW):
    """`torch.optim.AdamW` in one fused pass, with clipping, skipping and float32 masters for 16-bit weights.

    It takes PyTorch's arguments; `foreach`, `fused` and `capturable` are kept but change nothing, and
    `differentiable=True` is refused. The keywords from `clip_value` to `lazy_rows` are those of
    `fusestep.AdamW`. The clips and the skip span all parameter groups, and leave `.grad` as it is.

    Args:
        norm_group: The ranks that the norm and the skip of plain tensors span. With None every rank must
            hold the same gradients, and a step raises if their norms differ. `"world"` or a process group
            adds up ranks that hold different tensors. `"self"` is this rank alone, unchecked.
    """

    # Pickles name the class, and must not depend on a private module.
    __module__ = "fusestep.torch"
    _recipe = _recipes.ADAMW

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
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
        betas = tuple(betas) if isinstance(betas, list) else betas
        defaults = _defaults(self._recipe, locals() | {"decoupled_weight_decay": True})
        super().__init__(params, defaults, norm_group)


class Adam(FusedOptimizer, torch.optim.Adam):
    """`torch.optim.Adam`, with all that `AdamW` has. The L2 penalty joins the gradient after any clip.

    With an L2 penalty it runs on the CPU only.
    """

    __module__ = "fusestep.torch"
    _recipe = _recipes.ADAM

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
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
        betas = tuple(betas) if isinstance(betas, list) else betas
        super().__init__(params, _defaults(self._recipe, locals()), norm_group)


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
        super().__init__(params, _defaults(self._recipe, locals()), norm_group)


class Optimizer(FusedOptimizer):
    """Any rule of `fusestep.rules` as a PyTorch optimizer, with all that `AdamW` has.

    The rule's hyper-parameters are keywords here and keys of `param_groups`, and its states are keys of
    `state`. Only `rules.adamw` runs on a GPU.
    """

    __module__ = "fusestep.torch"

    @torch.compiler.disable  # type: ignore[untyped-decorator]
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
        arguments = locals() | {"differentiable": False}
        checked_rule(rule)._check_names(hyper)
        self._recipe = _recipes.Recipe(rule)
        defaults = _defaults(self._recipe, arguments | rule._defaults | hyper)
        super().__init__(params, {"rule": self._recipe.name} | defaults, norm_group)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"rule": self._recipe.rule}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if "rule" in state:  # `load_state_dict` comes here too, without one
            self._recipe = _recipes.Recipe(state.pop("rule"))
        super().__setstate__(state)
