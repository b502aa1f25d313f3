"""Copies between NumPy and PyTorch, neither of which knows the other's bfloat16."""

import numpy as np
import torch

from fusestep._bench.inputs import Array
from fusestep._bench.workloads import DTYPES


def _as_array(tensor: torch.Tensor) -> Array:
    dtype = DTYPES[str(tensor.dtype).removeprefix("torch.")]
    return tensor.detach().view(torch.uint8).numpy().view(dtype)


def empty_tensor(shape: tuple[int, ...], dtype_name: str) -> torch.Tensor:
    return torch.empty(shape, dtype=getattr(torch, dtype_name))


def to_tensor(array: Array) -> torch.Tensor:
    tensor = empty_tensor(array.shape, array.dtype.name)
    np.copyto(_as_array(tensor), array)
    return tensor


def to_array(tensor: torch.Tensor | Array) -> Array:
    return _as_array(tensor).copy() if isinstance(tensor, torch.Tensor) else tensor
