"""Private: follows `torch.amp.GradScaler`, which unscales and skips for this optimizer as for PyTorch's.

The scaler's only contact with an optimizer before a skip is to read `_step_supports_amp_scaling`. That read
is therefore where float16 gradients are widened, and where a possible skip is noted. _hosts.py widens them
for a direct call of `unscale_`.
"""

from collections.abc import Iterable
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

    def note_caller(self) -> None:
        """Lightning reads the attribute too, so only a read from within a scaler's `step` counts."""
        for variables in _hosts.callers_with("optimizer_state"):
            if isinstance(variables.get("self"), GradScaler):
                self.call = variables["optimizer_state"]
                return

    def take_skip(self) -> bool:
        """True once for each call of the scaler that found an overflow, and so did not step."""
        if self.call is None or self.call["stage"] is not OptState.STEPPED:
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
