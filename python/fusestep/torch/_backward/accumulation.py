"""Private: `accumulate_in_backward`, which adds each gradient to a float32 sum as autograd finishes it."""

import contextlib
import functools
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from ..._engine.results import StepResult
from .. import _hosts, _plain
from . import ddp, reductions, zero_grad
from .mode import Mode, reconnect_hooks
from .sums import Sums


def _drop(reference: "weakref.ref[Accumulation]", params: list[Any]) -> None:
    if (mode := reference()) is not None:
        with mode.optimizer._lock:
            mode.zero_grad(params)


class Accumulation(Mode):
    method = "accumulate_in_backward"
    without_scaler = "train in bfloat16, or scale the loss yourself and call step(grad_multiplier=1 / scale)"

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self.sums = Sums()
        # torch.distributed.checkpoint steps an optimizer that has no state, which would use up the sums. So
        # before the first step, this parameter has an empty entry.
        self._placeholder: torch.Tensor | None = None
        # zero_grad must reach the sums for as long as there are any, which may be after the hooks are gone.
        self._listening = contextlib.ExitStack()

    @property
    def is_pending(self) -> bool:
        return self.sums.is_pending

    def check(self) -> None:
        reductions.averaged_by(self.wrappers, self.names, self.optimizer._span.norm_group)

    def _averaged(self) -> list[tuple[Any, list[torch.Tensor]]]:
        if not self.wrappers and reductions.world_size() == 1:
            return []
        return reductions.averaged_by(self.wrappers, self.names, self.optimizer._span.norm_group)

    def watch(self, model: torch.nn.Module, hooks: contextlib.ExitStack) -> None:
        for wrapper in self.wrappers:
            ddp.suppress_reduction(wrapper, self, hooks)
        self._listening.close()
        for module in model.modules():
            if params := list(module.parameters()):
                drop = functools.partial(_drop, weakref.ref(self), params)
                zero_grad.listen(module, drop, self._listening)

    def retire_if_idle(self) -> None:
        if not self.is_pending:
            if self._placeholder is not None and self.optimizer.state.get(self._placeholder) == {}:
                del self.optimizer.state[self._placeholder]
            self._placeholder = None
            if self.hooks is None:
                self._listening.close()
        super().retire_if_idle()

    def params_changed(self, listed: tuple[torch.Tensor, ...]) -> None:
        places = {param: (place, self.names[param]) for place, param in reversed(list(enumerate(listed)))}
        # The optimizer's table has a spare last row.
        self.sums.rearrange(places, len(listed) + 1)

    def zero_grad(self, params: list[torch.Tensor] | None = None) -> None:
        self.sums.drop(params)
        self.retire_if_idle()

    def forget(self) -> None:
        self.sums.drop()

    def _add(self, param: torch.Tensor, grad: torch.Tensor) -> None:
        self.sums.add(param, grad)
        if not (state := self.optimizer.state):
            self._placeholder, state[param] = param, {}

    def take(self, param: Any) -> None:
        # Freeing comes first, so that no interrupt can leave a gradient in both places.
        grad, param.grad = param.grad, None
        try:
            self._add(param, grad)
        except (TypeError, ValueError):
            param.grad = grad
            raise

    def step(self, grad_multiplier: Any, known_norm: Any) -> StepResult:
        self.follow_params()
        averaged, optimizer = self._averaged(), self.optimizer
        for param, name in self.names.items():
            if param.grad is not None:
                if not averaged and self.hooks is not None and self.sums.holds(param):
                    reductions.refuse_hidden_wrapper(param, name)
                reconnect_hooks(param)
                self.take(param)
        for wrapper, params in averaged:
            self._average(wrapper, params)
        if _plain.mutation_is_watched():
            _plain.announce_writes(self.sums.pending())
        with self.sums.used_up(measured=not averaged) as sums:
            result: StepResult = optimizer._stepper.step(
                optimizer.param_groups, optimizer.defaults, optimizer.state, grad_multiplier, known_norm, sums
            )
        self.retire_if_idle()
        return result

    def _average(self, wrapper: Any, params: list[torch.Tensor]) -> None:
        """As in DDP, a parameter that only other ranks used counts as zero here."""
        sums = self.sums.pending()
        has_dense = [param in sums and not sums[param].is_sparse for param in params]
        flags = ddp.on_any_rank([*has_dense, *map(sums.__contains__, params)], wrapper)
        dense = []
        for param, is_ours, is_dense, is_used in zip(
            params, has_dense, flags, flags[len(params) :], strict=False
        ):
            if is_dense:
                dense.append(param)
                if not is_ours:
                    self._add(param, torch.zeros_like(param))
            elif is_used:
                total = ddp.sparse_average(param, sums.get(param), wrapper)
                self.sums.drop([param])
                self._add(param, total)
        sums = self.sums.pending()
        ddp.average((_plain.plain(sums[param]) for param in dense), wrapper)

    def pending_sums(self) -> Mapping[torch.Tensor, torch.Tensor]:
        """For a state dict or a pickle."""
        if not (pending := self.sums.pending()):
            return {}
        if reductions.world_size() > 1:
            raise RuntimeError(
                "each rank has pending gradient sums of its own, which one checkpoint cannot hold; save "
                "after step(), or drop them with zero_grad()"
            )
        if _hosts.is_called_from("torch.distributed.checkpoint"):
            raise RuntimeError(
                "torch.distributed.checkpoint loads only the keys that a new optimizer has, so it would lose "
                "the pending gradient sums; save after step(), or torch.save the optimizer's state_dict()"
            )
        return pending

    @classmethod
    def resume(cls, optimizer: Any, saved: Mapping[torch.Tensor, torch.Tensor]) -> None:
        """Makes loaded sums the pending ones. They wait for the next step even if the mode is off."""
        mode = optimizer._mode = optimizer._mode or cls(optimizer)
        mode.follow_params()
        for param, total in saved.items():
            mode._add(param, total.to(param.device))
