"""Private: follows `torch.amp.GradScaler`, which unscales and skips for this optimizer as for PyTorch's.

The scaler's only contact with an optimizer before a skip is to read `_step_supports_amp_scaling`. That read
is therefore where float16 gradients are widened, where a possible skip is noted, and where ranks agree on it.
_hosts.py widens the gradients for a direct call of `unscale_`.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler, OptState
from torch.utils.hooks import RemovableHandle

from .._engine.results import SKIPS_BEFORE_WARNING, warn_of_skips
from . import _hosts
from ._sharding import is_dtensor, is_flat_shard


def _widen_grad(param: Any) -> None:
    # An assignment to .grad is checked against the parameter's dtype, and one to its .data is not. The
    # detached tensor keeps the change away from DDP, whose bucket the old gradient may be a view of.
    wide, param.grad = param.grad.float(), param.grad.detach()
    param.grad.data = wide
    if is_dtensor(wide):
        param.grad._local_tensor, param.grad._spec = wide._local_tensor, wide._spec


def _record_of(scaler: Any, optimizer: Any) -> dict[str, Any]:
    """What the scaler keeps of `optimizer` until its next `update`."""
    # The scaler reads our attribute with a default, so an AttributeError from here would pass unseen.
    records = getattr(scaler, "_per_optimizer_states", None)
    record: dict[str, Any] = {} if records is None or optimizer is None else records[id(optimizer)]
    if not record.keys() >= {"stage", "found_inf_per_device"}:
        raise RuntimeError(
            f"fusestep does not recognise this {type(scaler).__name__} of PyTorch {torch.__version__}, so it "
            "would miss its skips; scale the loss yourself and call step(grad_multiplier=1 / scale)"
        )
    return record


class ScalerWatch:
    """What one optimizer knows of the scaler that drives it.

    Attributes:
        call: The scaler's record of its current or latest `step`, until the outcome has been taken.
        skips: How many steps the scaler has skipped.
    """

    def __init__(self) -> None:
        self.call: dict[str, Any] | None = None
        self.skips = 0
        self._skips_in_a_row = 0
        self._narrowing_hooks: list[RemovableHandle] = []

    def note_caller(self) -> tuple[GradScaler, Any] | None:
        """The scaler whose `step` is reading the attribute, and what it was given, which may be a wrapper.

        Lightning reads the attribute too, and that gives None.
        """
        for variables in _hosts.callers_named("step"):
            if isinstance(scaler := variables.get("self"), GradScaler):
                self.call = _record_of(scaler, given := variables.get("optimizer"))
                return scaler, given
        return None

    def share_overflow(self, scaler: GradScaler, given: Any, on_any_rank: Callable[[bool], bool]) -> None:
        """Makes the scalers of all ranks skip and back off, if one of them finds an overflow."""
        record = _record_of(scaler, given)
        if record["stage"] is OptState.READY:
            scaler.unscale_(given)
        flags = record["found_inf_per_device"].values()
        if on_any_rank(any(flags)):
            for flag in flags:
                flag.fill_(1)

    def take_skip(self) -> bool:
        """True once for each call of the scaler that found an overflow, and so did not step."""
        if self.call is None or self.call["stage"] in (OptState.READY, OptState.UNSCALED):
            return False
        overflows, self.call = self.call["found_inf_per_device"].values(), None
        # A wrapper may also keep a step back, as one that accumulates gradients does.
        if not any(overflows):
            return False
        self.skips += 1
        self._skips_in_a_row += 1
        if self._skips_in_a_row == SKIPS_BEFORE_WARNING:
            warn_of_skips(stacklevel=1)
        return True

    def note_step(self) -> None:
        self.call, self._skips_in_a_row = None, 0

    def widen_gradients(self, params: Iterable[Any]) -> None:
        """Replaces float16 gradients by float32 ones, since unscaling in float16 would lose the small values.

        GradScaler refuses float16 for that reason. FSDP1 has its own scaler, and its own rules for .grad.
        """
        widened = [
            param
            for param in params
            if (grad := param.grad) is not None and grad.dtype == torch.float16 and not is_flat_shard(param)
        ]
        if not widened:
            return

        # A gradient that is zeroed and kept must be float16 again at the next backward pass, or DDP raises.
        @torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
        def narrow(_: torch.Tensor) -> None:
            self._remove_hooks()
            for param in widened:
                if param.grad is not None and param.dtype == torch.float16:
                    param.grad = param.grad.half()

        self._remove_hooks()
        for param in widened:
            _widen_grad(param)
            if param.requires_grad:
                self._narrowing_hooks.append(param.register_hook(narrow))

    def _remove_hooks(self) -> None:
        while self._narrowing_hooks:
            self._narrowing_hooks.pop().remove()


def refused_attribute(name: str) -> property:
    """For `grad_scale` and `found_inf`, which PyTorch's fused step obeys, and which must not be ignored."""

    def missing(_: object) -> None:
        raise AttributeError(name)

    def refuse(_: object, value: object) -> None:
        if value is not None:
            raise ValueError(
                f"fusestep.torch.AdamW does not read {name}; let GradScaler unscale and skip, or call "
                "step(grad_multiplier=1 / scale) on an optimizer with skip_nonfinite=True"
            )

    return property(missing, refuse, doc="Setting it raises, since only PyTorch's fused step obeys it.")
