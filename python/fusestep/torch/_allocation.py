"""Private: new tensors for the state, laid out in memory so that a step is fast."""

import contextlib
import ctypes
import mmap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from . import _threads
from ._plain import plain, unwrapped
from ._sharding import is_dtensor

_HUGE_PAGE = 2 << 20
_SMALL = 1 << 14  # elements


@contextlib.contextmanager
def serial_in_forked_child() -> Iterator[None]:
    """Keeps PyTorch's operations off its OpenMP threads, for which a forked child would wait for ever."""
    if (count := torch.get_num_threads()) == 1 or not _threads.in_forked_child():
        yield
        return
    try:
        torch.set_num_threads(1)
        yield
    finally:
        torch.set_num_threads(count)


def empty_like(param: torch.Tensor, dtype: torch.dtype, c_order: bool = False) -> torch.Tensor:
    """In the parameter's order of axes or C's, and in huge pages, which PyTorch does not ask for."""
    order = torch.contiguous_format if c_order else torch.preserve_format
    model = param if is_dtensor(param) else unwrapped(param)
    tensor = torch.empty_like(model, dtype=dtype, requires_grad=False, memory_format=order)
    part = plain(tensor)
    if part.nbytes >= _HUGE_PAGE and part.is_cpu:
        lead = -part.data_ptr() % mmap.PAGESIZE
        pages = (part.nbytes - lead) // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(part.data_ptr() + lead), ctypes.c_size_t(pages), mmap.MADV_HUGEPAGE
        )
    return tensor


def zeros_like(param: torch.Tensor, dtype: torch.dtype, c_order: bool) -> torch.Tensor:
    return empty_like(param, dtype, c_order).zero_()


@torch.inference_mode(False)
def first_entries(params: Mapping[torch.Tensor, Sequence[str]]) -> dict[torch.Tensor, dict[str, Any]]:
    """Entries for the small, ordinary ones among `params`, with these keys. `_state.fitted` makes the rest.

    Every step looks at each state tensor's header, which for small tensors takes as long as the update.
    Making all the headers before any data puts them side by side, and more than halves that time.
    """
    small = [
        p
        for p in params
        if plain(p) is p
        and p.is_cpu
        and p.numel() <= _SMALL
        and p.is_contiguous()
        and p.dtype != torch.float64
    ]
    columns = {
        key: [torch.empty(0, dtype=torch.float32, device="cpu") for _ in small]
        for key in dict.fromkeys(["step", *(key for param in small for key in params[param])])
    }
    return {
        param: {
            key: columns[key][row].resize_(() if key == "step" else param.shape).zero_()
            for key in ("step", *params[param])
        }
        for row, param in enumerate(small)
    }
