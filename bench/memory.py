"""Measures memory: the peak of this process, and what an optimizer holds."""

import ctypes
import gc
import re
from collections.abc import Sequence
from pathlib import Path

import torch


def peak_resident_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def reset_peak() -> None:
    """Lower the peak to what is now in use."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or an allocation could hide in freed, still resident memory
    Path("/proc/self/clear_refs").write_text("5")


def state_bytes_per_parameter(optimizer: torch.optim.Optimizer, params: Sequence[torch.Tensor]) -> float:
    """Count the optimizer's tensors, with any masters that it steps in place of the model's `params`.

    The step counts are left out: they are one number a tensor, whatever its size.
    """
    held = [value for entry in optimizer.state.values() for key, value in entry.items() if key != "step"]
    held += {tensor for group in optimizer.param_groups for tensor in group["params"]} - set(params)
    size: int = sum(tensor.untyped_storage().nbytes() for tensor in held)
    return size / sum(param.numel() for param in params)
