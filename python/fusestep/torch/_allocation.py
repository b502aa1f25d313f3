"""Private: new tensors for the state, laid out in memory so that a step is fast."""

import ctypes
import mmap
from collections.abc import Sequence
from typing import Any

import torch

from . import _threads
from ._sharding import is_dtensor, local

_HUGE_PAGE = 2 << 20
# In elements. PyTorch fills no more than this without its threads, so it is safe in a forked child too.
_SMALL = 1 << 14


def empty_like(param: torch.Tensor, dtype: torch.dtype, c_order: bool = False) -> torch.Tensor:
    """In the parameter's order of axes or C's, and in huge pages, which PyTorch does not ask for."""
    order = torch.contiguous_format if c_order else torch.preserve_format
    tensor = torch.empty_like(param, dtype=dtype, requires_grad=False, memory_format=order)
    part = local(tensor)
    if part.nbytes >= _HUGE_PAGE and part.is_cpu and hasattr(mmap, "MADV_HUGEPAGE"):
        lead = -part.data_ptr() % mmap.PAGESIZE
        pages = (part.nbytes - lead) // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(part.data_ptr() + lead), ctypes.c_size_t(pages), mmap.MADV_HUGEPAGE
        )
    return tensor


def zeros_like(param: torch.Tensor, dtype: torch.dtype, c_order: bool) -> torch.Tensor:
    tensor = empty_like(param, dtype, c_order)
    if not (_threads.in_forked_child() and local(tensor).is_cpu):
        return tensor.zero_()
    ctypes.memset(local(tensor).data_ptr(), 0, local(tensor).nbytes)
    return tensor


@torch.inference_mode(False)
def first_entries(params: Sequence[torch.Tensor]) -> dict[torch.Tensor, dict[str, Any]]:
    """Entries for the small, ordinary ones among `params`; `_state.fitted` makes the others.

    Every step looks at each state tensor's header, which for small tensors takes as long as the update.
    Making all the headers before any data puts them side by side, and more than halves that.
    """
    small = [
        p
        for p in params
        if not is_dtensor(p)
        and p.is_cpu
        and p.numel() <= _SMALL
        and p.is_contiguous()
        and p.dtype != torch.float64
    ]
    columns = {
        key: [torch.empty(0, dtype=torch.float32, device="cpu") for _ in small]
        for key in ("step", "exp_avg", "exp_avg_sq")
    }
    return {
        param: {
            key: column[row].resize_(() if key == "step" else param.shape).zero_()
            for key, column in columns.items()
        }
        for row, param in enumerate(small)
    }
