"""Private module: the drop-ins for `torch.optim.AdamW` and `torch.optim.Adam`."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from . import _recipes
from ._optimizer import FusedOptimizer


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
        defaults: dict[str, Any] = {
            "lr": lr,
            "betas": tuple(betas) if isinstance(betas, list) else betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": True,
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
        defaults: dict[str, Any] = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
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
