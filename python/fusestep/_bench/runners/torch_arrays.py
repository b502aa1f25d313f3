"""Copies between NumPy and PyTorch, neither of which knows the other's bfloat16."""

import warnings

import numpy as np
import torch

from fusestep._bench.inputs import Array
from fusestep._bench.workloads import DTYPES


def _as_array(tensor: torch.Tensor) -> Array:
    name = str(tensor.dtype).removeprefix("torch.")
    return tensor.detach().view(torch.uint8).numpy().view(DTYPES.get(name, name))


def empty_tensor(shape: tuple[int, ...], dtype_name: str) -> torch.Tensor:
    return torch.empty(shape, dtype=getattr(torch, dtype_name))


def to_tensor(array: Array) -> torch.Tensor:
    tensor = empty_tensor(array.shape, array.dtype.name)
    np.copyto(_as_array(tensor), array)
    return tensor


def as_read_only_tensor(array: Array) -> torch.Tensor:
    """Share the array's memory. PyTorch cannot keep the caller from writing to it, and warns of that."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))


def to_array(tensor: torch.Tensor | Array) -> Array:
    return _as_array(tensor).copy() if isinstance(tensor, torch.Tensor) else tensor
