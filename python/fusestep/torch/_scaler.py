"""Private: what `torch.amp.GradScaler` tells an optimizer that unscales and skips by itself."""

from typing import Any

import torch

from .._arrays import device_of
from .._engine import options as _options
from ..kernels.devices import Device


def verdict(scale: Any, found_inf: Any) -> tuple[Any, Any]:
    """The multiplier that undoes the scale, and what the scaler found, or None without one.

    The scale is None after `unscale_`, and may have sunk to nothing in a long run of skips. Values that are
    on a GPU stay there.
    """
    if device_of(found_inf) is not None:
        found = found_inf != 0
        # A scale that is not positive gives an infinite multiplier, which the kernel refuses.
        return 1.0 if scale is None else torch.where(found, 1.0, 1 / scale.double().clamp(min=0)), found
    found = None if found_inf is None else bool(found_inf)
    if scale is None or found:
        return 1.0, found
    if not float(scale) > 0:
        raise ValueError(f"the gradient scale must be positive, not {float(scale)}")
    return 1 / float(scale), found


def for_step(multiplier: Any, found: Any, device: Device | None) -> tuple[Any, Any]:
    """A verdict as the engine's multiplier and skip, on `device` or else on the host."""
    multiplier = _options.scalar("the gradient scale", multiplier, device, _options.real)
    if device is None or device_of(found) is None:
        return multiplier, bool(found)
    return multiplier, _options.scalar("found_inf", found, device, _options.real)
