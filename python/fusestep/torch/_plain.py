"""Private: finds the real numbers in memory behind a DTensor, a wrapper subclass or a complex tensor."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ._sharding import local

_ORDINARY = (torch.Tensor, torch.nn.Parameter)


def unwrapped(tensor: Any) -> Any:
    """The one tensor inside a wrapper subclass. Any other value is returned as it is."""
    while type(tensor) not in _ORDINARY and is_traceable_wrapper_subclass(tensor):
        wrapper: Any = tensor
        inner, *others = [getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]] or [None]
        same_form = isinstance(inner, torch.Tensor) and (inner.shape, inner.dtype) == (
            wrapper.shape,
            wrapper.dtype,
        )
        if others or not same_form:
            break
        tensor = inner
    return tensor


def plain(tensor: Any) -> Any:
    """A real tensor over this rank's memory of `tensor`. What has none is left for the reader to refuse."""
    if type(tensor) not in _ORDINARY:
        tensor = unwrapped(local(tensor))
        if not isinstance(tensor, torch.Tensor):
            return tensor
    if tensor.is_complex() and tensor.layout == torch.strided and not tensor.is_conj():
        return torch.view_as_real(tensor.detach())
    return tensor


def readable(grad: Any) -> Any:
    """As `plain`, but a gradient whose values autograd left implicit is copied out."""
    if not isinstance(grad := unwrapped(local(grad)), torch.Tensor):
        return grad
    if grad._is_zerotensor():
        return plain(torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device))
    return plain(grad.resolve_conj().resolve_neg())


def check_wrapper(param: torch.Tensor, name: str) -> None:
    """Refuses a wrapper that transforms its inner tensor, since a step would then update the wrong values."""
    wrapper = local(param)
    if (inner := unwrapped(wrapper)) is wrapper or inner.is_meta:
        return
    shown = torch.empty_like(inner).copy_(wrapper)
    if not torch.allclose(shown, inner, rtol=0, atol=0, equal_nan=True):
        raise TypeError(
            f"{name!r} is a {type(wrapper).__name__}, whose values are not those of the tensor that it "
            "wraps; train it with torch.optim.AdamW"
        )


def mutation_is_watched() -> bool:
    """Whether `torch.autograd.graph.allow_mutation_on_saved_tensors` is in force."""
    return torch.autograd.graph._allow_mutation_on_saved_tensors_enabled


def announce_writes(tensors: Iterable[torch.Tensor]) -> None:
    """Makes that context copy the tensors that a graph has saved. It sees only PyTorch's own operations."""
    with torch.no_grad():
        for tensor in tensors:
            tensor.copy_(tensor)
