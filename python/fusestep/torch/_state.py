"""Private: one parameter's entry in `Optimizer.state`: adopted from a load, or fitted to its parameter."""

from collections.abc import Mapping
from typing import Any

import torch

from .._arrays import device_of
from .._slots.bits import Bits
from ..kernels.tables import BFLOAT16
from . import _compact
from ._allocation import empty_like, zeros_like
from ._compact import CODES, RESIDUAL_BYTE, SCALES
from ._sharding import is_dtensor, local, placed_like

MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
MASTER_DTYPES = {"residual": torch.int16, RESIDUAL_BYTE: torch.int8, "master": torch.float32}
_MASTER_KEYS = {dtype: key for key, dtype in MASTER_DTYPES.items()}
_RESIDUAL_DTYPES = {"residual": (torch.int16, torch.int32), RESIDUAL_BYTE: (torch.int8,)}
_CODED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # parameters that can have 8-bit moments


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


def _fit(param: torch.Tensor, value: Any, dtype: torch.dtype, c_order: bool, label: str) -> torch.Tensor:
    """`value` itself if it can serve as it is, or else a copy that can."""
    if value is None:
        return zeros_like(param, dtype, c_order)
    _check_shape(param, value, label)
    if (
        is_dtensor(value)
        and value.dtype == torch.int16
        and value.placements != getattr(param, "placements", None)
    ):
        value = value.int()  # see `exported`
    value = placed_like(param, value, label)
    in_order = local(value).is_contiguous() if c_order else _same_order(local(value), local(param))
    if value.dtype == dtype and value.device == param.device and in_order:
        return value  # type: ignore[no-any-return]
    return empty_like(param, dtype, c_order).copy_(value)


def _fit_moment(param: torch.Tensor, entry: dict[str, Any], key: str, bits: Bits, name: str) -> None:
    """Gives the moment `key` the format of `bits`. A plain one wins over codes: a host put it there."""
    code, label = _compact.dtype_code(param.dtype), f"state[{name!r}][{key!r}]"
    dtype = _compact.torch_dtype(bits.moment_dtype(code, second=key != MOMENTS[0]))
    c_order, value, scales = bits.rounds_at_random(code), entry.pop(key, None), None
    if value is None and (value := entry.get(key + CODES)) is not None:
        _check_shape(param, value, label)
        scales = _compact.checked_scales(entry, key, name)
    entry.pop(key + CODES, None)
    entry.pop(key + SCALES, None)
    if bits.moment != 8 and scales is None:
        entry[key] = _fit(param, value, dtype, c_order, label)
        return

    _compact.refuse_shards(param, name)
    if bits.moment != 8:
        plain = empty_like(param, torch.float32 if dtype == torch.float64 else dtype, c_order)
        _compact.convert(value, scales, plain, None)
        entry[key] = plain.to(dtype)
    elif scales is not None:
        entry[key + CODES], entry[key + SCALES] = (
            _fit(param, value, dtype, True, label),
            scales.to(param.device),
        )
    else:
        entry[key + CODES], entry[key + SCALES] = zeros_like(param, dtype, True), _compact.new_scales(param)
        if value is not None:
            _check_shape(param, value, label)
            _compact.convert(placed_like(param, value, label), None, entry[key + CODES], entry[key + SCALES])


def _count(value: Any, param: torch.Tensor | None, label: str) -> torch.Tensor:
    """Beside a parameter on a GPU, as PyTorch's fused step keeps it, and else on the CPU."""
    value, part = local(value), local(param)
    device = part.device if device_of(part) else torch.device("cpu")
    fits = isinstance(value, torch.Tensor) and (value.dtype, value.device, value.ndim) == (
        torch.float32,
        device,
        0,
    )
    # Reading one would wait for the GPU, so there the kernel checks it.
    if not (fits and device_of(value)) and not ((number := float(value)) >= 0 and number.is_integer()):
        raise ValueError(f"{label} must be a whole number that is not negative, not {number}")
    return value if fits else torch.full((), number, dtype=torch.float32, device=device)


def _check_keys(entry: Mapping[str, Any], name: str) -> None:
    if missing := [
        key for key in ("step", *MOMENTS[:2]) if entry.get(key) is None and entry.get(key + CODES) is None
    ]:
        raise ValueError(f"state[{name!r}] lacks {', '.join(missing)}, so it is not AdamW's")


def _residual(entry: Mapping[str, Any], dtype: torch.dtype) -> Any:
    """None if there is none, or if PyTorch's own loader ruined it by a cast to the parameter's dtype."""
    whole, byte = (
        entry[key] if getattr(entry.get(key), "dtype", None) in dtypes else None
        for key, dtypes in _RESIDUAL_DTYPES.items()
    )
    return _compact.residual_as(dtype, whole, byte)


@torch.inference_mode(False)
@torch.no_grad()
def fitted(
    param: torch.Tensor, entry: Mapping[str, Any], amsgrad: bool, bits: Bits, name: str
) -> dict[str, Any]:
    """What `entry` must hold for a step on `param` as it is now. It may be empty, and is not changed."""
    if any(key in entry for key in ("step", *MOMENTS, MOMENTS[0] + CODES, MOMENTS[1] + CODES)):
        _check_keys(entry, name)
    code = _compact.dtype_code(param.dtype)
    bits.check(code, repr(name))
    new = {key: value for key, value in entry.items() if key not in MASTER_DTYPES}
    new["step"] = _count(entry.get("step", 0), param, f"state[{name!r}]['step']")
    for key in MOMENTS[: 2 + amsgrad]:
        _fit_moment(param, new, key, bits, name)
    if master_code := bits.master_dtype(code):
        dtype = _compact.torch_dtype(master_code)
        key = _MASTER_KEYS[dtype]
        master = _residual(entry, dtype) if key in _RESIDUAL_DTYPES else entry.get(key)
        new[key] = _fit(param, master, dtype, bits.rounds_at_random(code), f"state[{name!r}][{key!r}]")
    return new


def _adopted_dtype(key: str, dtype: torch.dtype, bits: Bits) -> torch.dtype:
    if key in MOMENTS:
        return torch.bfloat16 if bits.moment == 16 else torch.promote_types(dtype, torch.float32)
    return MASTER_DTYPES.get(key, dtype)


@torch.inference_mode(False)
@torch.no_grad()
def adopted(
    param: torch.Tensor, saved: Mapping[str, Any], live: Mapping[str, Any], bits: Bits, name: str
) -> dict[str, Any]:
    """A saved entry for our own, in the formats of `bits`, with no memory shared with its source.

    The weights may be loaded, converted or sharded after this, so fitting it to them waits for the step.
    """
    if not saved:
        return {}
    _check_keys(saved, name)
    tensors = {key: saved.get(key) for key in (*(key + CODES for key in MOMENTS), *MOMENTS, "master")}
    entry = {key: value for key, value in saved.items() if key not in (*tensors, *_RESIDUAL_DTYPES)}
    entry["step"] = _count(saved["step"], None, f"state[{name!r}]['step']").clone()
    if residual_code := bits.master_dtype(BFLOAT16):
        dtype = _compact.torch_dtype(residual_code)
        tensors[_MASTER_KEYS[dtype]] = _residual(saved, dtype)
    lazy = torch.nn.parameter.is_lazy(param)
    converts = not (lazy or param.is_meta) and param.dtype in _CODED_DTYPES
    for key, value in tensors.items():
        if value is None:
            continue
        if not lazy:
            _check_shape(param, value, f"state[{name!r}][{key!r}]")
        device = value.device if param.is_meta or is_dtensor(value) else param.device
        entry[key], moment, coded = value, key.removesuffix(CODES), key.endswith(CODES)
        if coded:
            entry[moment + SCALES] = _compact.loaded_scales(saved, moment, name).to(device, copy=True)
        if converts and moment in MOMENTS and coded != (bits.moment == 8):
            # Waiting would keep a float32 copy of it all, or leave codes in the next state_dict().
            _fit_moment(param, entry, moment, bits, name)
        # torch.distributed.checkpoint reads into the live tensors, and then hands them back.
        elif value is not live.get(key):
            entry[key] = empty_like(value.to(device), _adopted_dtype(key, value.dtype, bits)).copy_(value)
    return entry


def exported(entry: Any) -> Any:
    """An entry that a checkpoint can gather or broadcast: no collective takes int16."""
    if not (isinstance(entry, dict) and "residual" in entry):
        return entry
    return {**entry, "residual": entry["residual"].int()}
