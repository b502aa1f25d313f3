"""Private: one parameter's entry in `Optimizer.state`: made, adopted, or fitted to a change."""

import ctypes
import mmap
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from . import _threads
from ._sharding import is_dtensor, local, placed_like

MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
# For each 16-bit dtype, the key and dtype of its master.
MASTERS = {torch.bfloat16: ("residual", torch.int16), torch.float16: ("master", torch.float32)}
_MASTER_DTYPES = dict(MASTERS.values())
_RESIDUAL_DTYPES = (torch.int16, torch.int32)
_HUGE_PAGE = 2 << 20
# In elements. PyTorch fills no more than this without its threads, so it is safe in a forked child too.
_SMALL = 1 << 14


def _empty_like(param: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """With the parameter's order of axes, and in huge pages, for which PyTorch's allocator does not ask."""
    tensor = torch.empty_like(param, dtype=dtype, requires_grad=False)
    part = local(tensor)
    if part.nbytes >= _HUGE_PAGE and part.is_cpu and hasattr(mmap, "MADV_HUGEPAGE"):
        lead = -part.data_ptr() % mmap.PAGESIZE
        pages = (part.nbytes - lead) // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(part.data_ptr() + lead), ctypes.c_size_t(pages), mmap.MADV_HUGEPAGE
        )
    return tensor


def _zeros_like(param: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    tensor = _empty_like(param, dtype)
    if not _threads.in_forked_child():
        return tensor.zero_()
    ctypes.memset(local(tensor).data_ptr(), 0, local(tensor).nbytes)
    return tensor


@torch.inference_mode(False)
def first_entries(params: Sequence[torch.Tensor]) -> dict[torch.Tensor, dict[str, Any]]:
    """Entries for the small, ordinary ones among `params`; `fitted` makes the others.

    Every step looks at each state tensor's header, which for small tensors takes as long as the update.
    Making all the headers before any data puts them side by side, and more than halves that.
    """
    small = [
        p
        for p in params
        if not is_dtensor(p) and p.numel() <= _SMALL and p.is_contiguous() and p.dtype != torch.float64
    ]
    columns = {
        key: [torch.empty(0, dtype=torch.float32, device="cpu") for _ in small]
        for key in ("step", *MOMENTS[:2])
    }
    return {
        param: {
            key: column[row].resize_(() if key == "step" else param.shape).zero_()
            for key, column in columns.items()
        }
        for row, param in enumerate(small)
    }


def _same_order(a: torch.Tensor, b: torch.Tensor) -> bool:
    def order(tensor: torch.Tensor) -> list[int]:
        return sorted((axis for axis, length in enumerate(tensor.shape) if length > 1), key=tensor.stride)

    return a.stride() == b.stride() or order(a) == order(b)


def _check_shape(param: torch.Tensor, value: Any, label: str) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{label} must be a tensor, not {type(value).__name__}")
    if value.shape != param.shape:
        raise ValueError(
            f"{label} has shape {tuple(value.shape)}, but its parameter has {tuple(param.shape)}"
        )


def _fit(param: torch.Tensor, value: Any, dtype: torch.dtype, label: str) -> torch.Tensor:
    """`value` itself if it can serve as it is, or else a copy that can."""
    if value is None:
        return _zeros_like(param, dtype)
    _check_shape(param, value, label)
    if (
        is_dtensor(value)
        and value.dtype == torch.int16
        and value.placements != getattr(param, "placements", None)
    ):
        value = value.int()  # see `exported`
    value = placed_like(param, value, label)
    if value.dtype == dtype and value.device == param.device and _same_order(local(value), local(param)):
        return value  # type: ignore[no-any-return]
    return _empty_like(param, dtype).copy_(value)


def _count(value: Any, label: str) -> torch.Tensor:
    value = local(value)
    if isinstance(value, torch.Tensor) and value.dtype == torch.float32 and value.is_cpu and value.ndim == 0:
        count = value
    else:
        count = torch.tensor(float(value), dtype=torch.float32, device="cpu")
    if not (count.item() >= 0 and float(count).is_integer()):
        raise ValueError(f"{label} must be a whole number that is not negative, not {count.item()}")
    return count


def _check_keys(entry: Mapping[str, Any], name: str) -> None:
    if missing := [key for key in ("step", *MOMENTS[:2]) if entry.get(key) is None]:
        raise ValueError(f"state[{name!r}] lacks {', '.join(missing)}, so it is not AdamW's")


def _usable_master(entry: Mapping[str, Any], key: str) -> Any:
    """PyTorch's own loader casts every entry to the parameter's dtype, which ruins a residual."""
    master = entry.get(key)
    return None if key == "residual" and getattr(master, "dtype", None) not in _RESIDUAL_DTYPES else master


@torch.inference_mode(False)
@torch.no_grad()
def fitted(param: torch.Tensor, entry: Mapping[str, Any], amsgrad: bool, name: str) -> dict[str, Any]:
    """What `entry` must hold for a step on `param` as it is now. It may be empty, and is not changed."""
    if any(key in entry for key in ("step", *MOMENTS)):
        _check_keys(entry, name)
    new = {key: value for key, value in entry.items() if key not in _MASTER_DTYPES}
    new["step"] = _count(entry.get("step", 0), f"state[{name!r}]['step']")
    dtype = torch.float64 if param.dtype == torch.float64 else torch.float32
    for key in MOMENTS[: 2 + amsgrad]:
        new[key] = _fit(param, entry.get(key), dtype, f"state[{name!r}][{key!r}]")
    if param.dtype in MASTERS:
        key, dtype = MASTERS[param.dtype]
        new[key] = _fit(param, _usable_master(entry, key), dtype, f"state[{name!r}][{key!r}]")
    return new


@torch.inference_mode(False)
@torch.no_grad()
def adopted(
    param: torch.Tensor, saved: Mapping[str, Any], live: Mapping[str, Any], name: str
) -> dict[str, Any]:
    """A saved entry for our own, with nothing rounded and no memory shared with its source.

    The weights may be loaded, converted or sharded after this, so fitting it to them waits for the step.
    """
    if not saved:
        return {}
    _check_keys(saved, name)
    entry = dict(saved)
    entry["step"] = _count(saved["step"], f"state[{name!r}]['step']").clone()
    for key in (*MOMENTS, *_MASTER_DTYPES):
        if (value := _usable_master(saved, key)) is None:
            entry.pop(key, None)
            continue
        if not torch.nn.parameter.is_lazy(param):
            _check_shape(param, value, f"state[{name!r}][{key!r}]")
        dtype = _MASTER_DTYPES.get(key) or torch.promote_types(value.dtype, torch.float32)
        # torch.distributed.checkpoint reads into the live tensors, and then hands them back.
        if value is not live.get(key):
            device = value.device if param.is_meta or is_dtensor(value) else param.device
            entry[key] = _empty_like(value.to(device), dtype).copy_(value)
    return entry


def exported(entry: Any) -> Any:
    """An entry that a checkpoint can gather or broadcast: no collective takes int16."""
    if not (isinstance(entry, dict) and "residual" in entry):
        return entry
    return {**entry, "residual": entry["residual"].int()}
