"""Private: the reader for PyTorch tensors. It never imports PyTorch: whoever has a tensor already has."""

import sys
from collections.abc import Sequence
from typing import Any

from ..kernels.devices import Device
from ..kernels.tables import DTYPE_NAMES, Descriptor
from .errors import unsupported_device, unsupported_dtype
from .torch_device import TorchDevice

_CODES = {f"torch.{name}": code for code, name in DTYPE_NAMES.items()}


def loaded_torch() -> Any:
    """PyTorch, if its import has finished."""
    torch = sys.modules.get("torch")
    return torch if hasattr(torch, "nn") and hasattr(torch, "autograd") else None


def is_tensor(value: object) -> bool:
    return (torch := loaded_torch()) is not None and isinstance(value, torch.Tensor)


def device_of(value: Any) -> Device | None:
    # ROCm's tensors go by the name of CUDA too.
    if is_tensor(value) and value.is_cuda and not loaded_torch().version.hip:
        return TorchDevice(value.get_device())
    return None


def is_dtype(value: object) -> bool:
    return (torch := loaded_torch()) is not None and isinstance(value, torch.dtype)


def tensors_among(arrays: Sequence[Any]) -> list[Any]:
    torch = loaded_torch()
    return [] if torch is None else [x for x in arrays if x is not None and isinstance(x, torch.Tensor)]


def advance_versions(tensors: Sequence[Any]) -> None:
    sys.modules["torch"].autograd.graph.increment_version(tensors)


def describe(tensor: Any, label: str) -> Descriptor:
    torch = loaded_torch()
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or torch.nn.parameter.is_lazy(
        tensor
    ):
        raise TypeError(f"{label} is a {type(tensor).__name__}, which has no plain memory of its own")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(
            f"{label} is a {'nested' if tensor.is_nested else tensor.layout} tensor; it must be dense"
        )
    if not tensor.is_cpu and device_of(tensor) is None:
        raise unsupported_device(label, tensor.device)
    if str(tensor.dtype) not in _CODES:
        raise unsupported_dtype(label, tensor.dtype)
    if tensor.is_neg():
        raise ValueError(f"{label} is a view with the negative bit set; use .resolve_neg()")
    try:
        address, storage = tensor.data_ptr(), tensor.untyped_storage()
        storage_bytes = storage.nbytes() if storage.data_ptr() else 0
    except RuntimeError as error:
        raise TypeError(f"{label} has no memory of its own, as inside a function transform") from error
    item, shape, strides = tensor.element_size(), tuple(tensor.shape), tensor.stride()
    last = tensor.storage_offset() + sum(
        (length - 1) * stride for length, stride in zip(shape, strides, strict=True)
    )
    if 0 not in shape and (last + 1) * item > storage_bytes:
        raise ValueError(f"{label} has lost its memory: its storage was freed or shrunk")
    return Descriptor(
        _CODES[str(tensor.dtype)], address, shape, tuple(item * stride for stride in strides), False
    )
