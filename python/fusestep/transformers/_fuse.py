"""Private module: hands a Trainer's step, clip and gradient norm over to a fused optimizer."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
import transformers

from .. import rules
from .._engine.options import flag
from ..torch import AdamW
from . import _recognition, _saving

T = TypeVar("T", bound="transformers.Trainer")


class Fusion:
    """Sets attributes on one trainer, which take the place of its class's methods."""

    def __init__(self, trainer: Any, kind: type, in_backward: bool, keywords: Mapping[str, Any]) -> None:
        self._trainer, self._kind, self._in_backward, self._keywords = trainer, kind, in_backward, keywords
        self._host_clips = trainer.is_deepspeed_enabled or _recognition.is_fsdp1(trainer)
        self._backward_mode = contextlib.ExitStack()
        # Trainer takes the norm before the step that measures it, so it gets this tensor, filled in later.
        self._logged_norm = torch.full((), math.nan, dtype=torch.float64, device="cpu")
        self._create_optimizer, self._train = trainer.create_optimizer, trainer.train
        self._log_save_evaluate = trainer._maybe_log_save_evaluate

    def install(self) -> None:
        trainer = self._trainer
        # The optimizer is built when training starts, which is too late to hear of a mistyped keyword.
        trial = self._kind([torch.nn.Parameter(torch.empty(0, device="cpu"))], **self._all_keywords())
        if trainer.args.weight_decay and "weight_decay" not in trial.defaults:
            raise ValueError("this rule has no weight_decay, so set that of TrainingArguments to 0")
        trainer.create_optimizer, trainer.train = self.create_optimizer, self.train
        if not self._host_clips:
            trainer._clip_grad_norm, trainer._get_grad_norm = lambda model: None, self.get_grad_norm
            trainer._maybe_log_save_evaluate = self.log_save_evaluate
        _saving.export_masters(trainer, self._optimizer)
        # A subclass would make importing this module load most of transformers.
        callback: Any = transformers.TrainerCallback()
        callback.on_train_begin = self.on_train_begin
        trainer.add_callback(callback)

    def _optimizer(self) -> Any:
        """From under Accelerate's and DeepSpeed's wrappers, or None before training."""
        optimizer = self._trainer.optimizer
        while hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        return optimizer

    def _clip(self) -> dict[str, float]:
        """The clip that `max_grad_norm` asks for. An infinite one only measures, for the log."""
        if self._host_clips or self._keywords.get("clip_tensor_norm") is not None:
            return {}
        limit = self._keywords.get("clip_global_norm", max(self._trainer.args.max_grad_norm or 0, 0) or None)
        return {"clip_global_norm": math.inf if limit is None else limit}

    def _all_keywords(self) -> dict[str, Any]:
        args = self._trainer.args
        given = {"lr": args.learning_rate}
        if issubclass(self._kind, torch.optim.Adam) or self._keywords.get("rule") in (
            rules.adam,
            rules.adamw,
        ):
            given |= {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
        return given | dict(self._keywords) | self._clip()

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """Reads the arguments only now, because a hyper-parameter search changes them for each trial."""
        self._trainer.optimizer_cls_and_kwargs = self._kind, self._all_keywords()
        if (config := _recognition.deepspeed_config(self._trainer)) is not None:
            # Under ZeRO-Offload, Accelerate would otherwise replace the optimizer by DeepSpeed's.
            config["zero_force_ds_cpu_optimizer"] = False
        return self._create_optimizer(*args, **kwargs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self._backward_mode:
            return self._train(*args, **kwargs)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        optimizer = self._optimizer()
        if self._kind not in type(optimizer).__mro__:
            raise TypeError(
                f"{type(self._trainer).__name__} built a {type(optimizer).__name__} of its own, so fuse has "
                "no effect; let its create_optimizer use self.optimizer_cls_and_kwargs"
            )
        # As with PyTorch's optimizer, the clip is that of the present arguments, not a checkpoint's.
        self._set_clip()
        if self._in_backward:
            # auto_find_batch_size begins again after running out of memory.
            self._backward_mode.close()
            optimizer.zero_grad()
            self._backward_mode.enter_context(optimizer.accumulate_in_backward(self._trainer.model_wrapped))

    def _set_clip(self) -> None:
        for group in self._optimizer().param_groups:
            group.update(self._clip())

    def get_grad_norm(self, model: torch.nn.Module, grad_norm: object = None) -> torch.Tensor:
        self._set_clip()
        if self._trainer.accelerator.scaler is not None:
            # Trainer's own clip unscales, so callbacks count on true gradients.
            self._trainer.accelerator.unscale_gradients()
        return self._logged_norm

    def log_save_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        # On a GPU, reading the norm waits for the step, so it is read only for a log.
        if self._trainer.control.should_log and (step := self._optimizer().last_step):
            self._logged_norm.fill_(step.grad_norm)
        return self._log_save_evaluate(*args, **kwargs)


def fuse(
    trainer: T, optimizer: type[torch.optim.Optimizer] = AdamW, *, in_backward: bool = False, **keywords: Any
) -> T:
    """Makes `trainer` step with `optimizer`, and returns it. Call it before `train()`.

    The learning rate, betas, epsilon, decay groups and `max_grad_norm` come from the trainer's arguments.
    The step clips and measures the gradients, except where DeepSpeed or FSDP1 does. `save_model` writes the
    float32 masters of 16-bit weights.

    Args:
        optimizer: An optimizer class of `fusestep.torch`.
        in_backward: Turns on the optimizer's `accumulate_in_backward` while `train()` runs.
        keywords: For the optimizer, such as `moment_bits=8`. They override the trainer's arguments.
    """
    if isinstance(getattr(getattr(trainer, "create_optimizer", None), "__self__", None), Fusion):
        raise ValueError("this Trainer is fused already")
    _recognition.check_methods(trainer)
    _recognition.check_settings(trainer, optimizer, flag("in_backward", in_backward), keywords)
    Fusion(trainer, optimizer, bool(in_backward), keywords).install()
    return trainer
