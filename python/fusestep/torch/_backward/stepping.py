"""Private: `step_in_backward`, which steps each tensor as autograd finishes its gradient."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ..._engine.results import SKIPS_BEFORE_WARNING, DeviceStepResult, SkipWatch, StepResult, warn_of_skips
from ...kernels.native.cuda import Receipt
from ...kernels.tables import RESULT, new_records
from .. import _plain, _settings
from .._settings import Settings
from .._sharding import is_dtensor
from . import moved, reductions
from .mode import Mode, reconnect_hooks

_OFFSETS = {name: field[1] for name, field in (RESULT.fields or {}).items()}


class JoinedResult(StepResult):
    """The results of one step's tensors as one. They are read only on demand, which on a GPU waits."""

    __slots__ = ("_listed", "_parts", "_settings")

    def __init__(self, parts: Mapping[Any, StepResult], listed: Iterable[Any], settings: Settings) -> None:
        self._parts, self._listed, self._settings = parts, listed, settings

    @property
    def grad_norm(self) -> float | None:
        return None if self._settings.clipping.max_norm is None else math.hypot(*self.tensor_norms.values())

    @property
    def skipped(self) -> bool:
        return bool(self._parts) and all(part.skipped for part in self._parts.values())

    @property
    def tensor_norms(self) -> Any:
        if not self._settings.measures:
            return None
        norms = {param: part.tensor_norms[param] for param, part in self._parts.items()}
        return dict.fromkeys(self._listed, 0.0) | norms


class Stepping(Mode):
    method = "step_in_backward"
    without_scaler = "the tensors have moved once with scaled gradients. Train in bfloat16, without a scaler"

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self._parts: dict[torch.Tensor, StepResult] = {}
        # Autograd's number for the backward pass in which the groups were last read.
        self._prepared_in: int | None = None
        self._settings: Settings
        self._marks = moved.Marks()
        self._skips_in_a_row, self._watch = 0, SkipWatch()

    @property
    def is_pending(self) -> bool:
        return bool(self._parts)

    def check(self) -> None:
        """Also reads the groups for the steps that follow."""
        optimizer = self.optimizer
        if self.wrappers:
            raise ValueError(
                "step_in_backward would step each gradient before DistributedDataParallel has reduced it; "
                "use accumulate_in_backward, or fully_shard"
            )
        if self.hooks is None or reductions.world_size() > 1:
            reductions.averaged_by([], self.names, optimizer._span.norm_group)
        groups = optimizer.param_groups
        shared = _settings.shared_in_force(groups)
        if _settings.number(shared["clip_global_norm"]) not in (None, math.inf):
            raise ValueError(
                "step_in_backward steps each tensor before the global norm is known, so clip_global_norm "
                "must be infinite; use clip_tensor_norm, or accumulate_in_backward"
            )
        if optimizer._span.sums_over_ranks or any(map(is_dtensor, self.listed)):
            if shared["clip_tensor_norm"] is not None or shared["skip_nonfinite"]:
                raise ValueError(
                    "clip_tensor_norm and skip_nonfinite need the measures of other ranks, which "
                    "step_in_backward cannot wait for; use clip_value, or accumulate_in_backward"
                )
            # A rank that measured its own shard could skip it while the others stepped theirs.
            groups = [group | {"clip_global_norm": None} for group in groups]
        self._settings = optimizer._stepper.prepare(groups, optimizer.defaults).settings

    def check_can_resume_sums(self) -> None:
        raise ValueError(
            "the state has pending sums of accumulate_in_backward; load it, and step() or zero_grad(), "
            "before turning step_in_backward on"
        )

    def _prepare(self) -> None:
        self.follow_params()
        _settings.complete(self.optimizer.param_groups, self.optimizer.defaults)
        self.check()
        self.optimizer._exports.take_up_edits()

    def _second_gradient(self, param: torch.Tensor) -> RuntimeError:
        return RuntimeError(
            f"{self.names[param]!r} has a second gradient in one step, but step_in_backward has stepped it "
            "already. Call step() after each backward pass, checkpoint shared weights with "
            "use_reentrant=False, or use accumulate_in_backward"
        )

    def _step_tensor(self, param: torch.Tensor, grad: Any) -> None:
        if _plain.mutation_is_watched():
            _plain.announce_writes([param])
        self._parts[param] = self.optimizer._stepper.step_part([param], (grad,), self.optimizer.state)

    def take(self, param: torch.Tensor) -> None:
        # Freeing comes first, so that after an interrupt step() cannot use the gradient for a second time.
        grad, param.grad = param.grad, None
        if param in self._parts:
            raise self._second_gradient(param)
        # Outside a backward pass the number is -1.
        if (task := torch._C._current_graph_task_id()) != self._prepared_in or task < 0:
            moved.require_visible_reads()
            self._prepare()
            self._prepared_in = task
        if param in self.names:
            self._step_tensor(param, grad)
            self._marks.add(param, self.listed)
        else:
            param.grad = grad  # the parameter has left the optimizer

    def __del__(self) -> None:
        """An optimizer may be dropped in the middle of a step."""
        self._marks.clear()

    def unhook(self) -> None:
        self._marks.clear()
        super().unhook()

    def forget(self) -> None:
        self._marks.clear()
        self._parts, self._prepared_in = {}, None

    def step(self, grad_multiplier: Any, known_norm: Any) -> StepResult:
        self._marks.clear()
        if known_norm is not None or _settings.number(grad_multiplier) != 1:
            raise ValueError(
                "step_in_backward has stepped the tensors already, so grad_multiplier and known_norm come "
                "too late; scale the loss, or use accumulate_in_backward"
            )
        self.follow_params()
        by_hand = [param for param in self.names if param.grad is not None]
        if twice := [param for param in by_hand if param in self._parts]:
            raise self._second_gradient(twice[0])
        if by_hand or not self._parts:
            self._prepare()
        for param in by_hand:
            reconnect_hooks(param)
            self._step_tensor(param, param.grad)
            param.grad = None
        parts = self._parts
        result = JoinedResult(parts, self.listed, self._settings)
        self.forget()
        if receipts := [part._receipt for part in parts.values() if isinstance(part, DeviceStepResult)]:
            self._count_on_device(receipts)
        else:
            self._count(result.skipped)
        self.retire_if_idle()
        return result

    def _count(self, skipped: bool) -> None:
        self.optimizer._skipped_in_backward += skipped
        self._skips_in_a_row = self._skips_in_a_row + 1 if skipped else 0
        if self._skips_in_a_row == SKIPS_BEFORE_WARNING:
            warn_of_skips(stacklevel=1)

    def _count_on_device(self, receipts: list[Receipt]) -> None:
        """As `_count`, without waiting. The tensors share one record, whose runs of skips count tensors."""
        records = torch.stack([receipt.vector for receipt in receipts])
        self.optimizer._skipped_in_backward += records[:, _OFFSETS["skipped"]].bool().all().long()
        records[-1].view(torch.int64)[_OFFSETS["skips_in_a_row"] // 8].floor_divide_(len(receipts))
        last = DeviceStepResult(receipts[-1]._replace(vector=records[-1]), 1.0, list)
        self._watch.see(last, new_records(RESULT, 1), stacklevel=1)
