"""Private: refuses a Trainer in which `fuse` would lose a setting, or whose methods it does not know."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from ..torch._optimizer import FusedOptimizer

# Trainer has no public way to hand its clip to an optimizer, so fuse replaces these two methods.
NORM_METHODS = ("_clip_grad_norm", "_get_grad_norm")
_WRAPPED = ("_maybe_log_save_evaluate", "_load_best_model", "_load_optimizer_and_scheduler")
_LOOPS = ("_inner_training_loop", "_run_epoch")
_PLAIN_ADAMW = ("adamw_torch", "adamw_torch_fused")
_BY_HAND = "give it the optimizer through optimizer_cls_and_kwargs, and leave the clip to it"


def _names_used(kind: type, method: str) -> set[str]:
    function = vars(kind).get(method)
    return set(inspect.unwrap(function).__code__.co_names) if inspect.isfunction(function) else set()


def check_methods(trainer: Any) -> None:
    base = transformers.Trainer
    if not isinstance(trainer, base):
        raise TypeError(f"fuse takes a transformers.Trainer, not {type(trainer).__name__}")
    called = set().union(*(_names_used(base, loop) for loop in _LOOPS))
    unknown = [name for name in (*NORM_METHODS, *_WRAPPED) if not hasattr(base, name)]
    if unknown := unknown or [name for name in NORM_METHODS if name not in called]:
        raise TypeError(
            f"fuse does not recognise the Trainer of transformers {transformers.__version__}, whose loop "
            f"does not call {unknown[0]}; use transformers 5.27, or {_BY_HAND}"
        )
    kind = type(trainer)
    own = [name for name in NORM_METHODS if name in vars(trainer) or getattr(kind, name) != vars(base)[name]]
    own += [
        loop
        for subclass in kind.__mro__[: kind.__mro__.index(base)]
        for loop in _LOOPS
        if "clip_grad_norm_" in _names_used(subclass, loop)
    ]
    if own:
        raise TypeError(
            f"fuse does not recognise this {kind.__name__}, which clips or measures gradients in its own "
            f"{own[0]}; remove that method, or {_BY_HAND}"
        )


def is_fsdp1(trainer: Any) -> bool:
    return bool(trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version == 1)


def deepspeed_config(trainer: Any) -> dict[str, Any] | None:
    state = trainer.accelerator.state
    return state.deepspeed_plugin.deepspeed_config if trainer.is_deepspeed_enabled else None


def check_settings(trainer: Any, optimizer: Any, in_backward: bool, keywords: Mapping[str, Any]) -> None:
    if not (isinstance(optimizer, type) and issubclass(optimizer, FusedOptimizer)):
        raise TypeError(f"optimizer must be an optimizer class of fusestep.torch, not {optimizer!r}")
    if trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None:
        raise ValueError(
            "this Trainer has an optimizer already; call fuse before train(), and give it the optimizer's "
            "class and keywords in place of Trainer's optimizers or optimizer_cls_and_kwargs"
        )
    if issubclass(optimizer, torch.optim.AdamW) and trainer.args.optim not in _PLAIN_ADAMW:
        raise ValueError(
            f"TrainingArguments asks for optim={trainer.args.optim.value!r}, which fuse would replace by "
            "AdamW; leave optim at its default, and pass fuse moment_bits=8 for 8-bit moments"
        )
    if trainer.args.optim_args and trainer.args.optim not in _PLAIN_ADAMW:
        raise ValueError("optim_args do not reach a fused optimizer; pass them to fuse as keywords")
    if "weight_decay" in keywords:
        raise ValueError("Trainer writes weight_decay into each group, so set it in TrainingArguments")
    if "optimizer" in (deepspeed_config(trainer) or ()):
        raise ValueError('DeepSpeed\'s config names an "optimizer", which would be used; delete that entry')
    if in_backward and (trainer.is_deepspeed_enabled or is_fsdp1(trainer)):
        raise ValueError(
            "DeepSpeed and FSDP1 keep the gradients themselves, so in_backward=True cannot work there; "
            "leave it out, or use FSDP2"
        )
    if in_backward and trainer.accelerator.scaler is not None:
        raise ValueError(
            "fp16=True uses GradScaler, which needs .grad, so in_backward=True cannot work; use bf16=True"
        )
