"""Private: the entries of compact state, and its changes of format."""

from collections.abc import Mapping
from typing import Any

import torch

from .._engine.engine import Engine
from .._slots.bits import convert_moment, count_blocks
from .._slots.saved_values import check_loaded
from ..kernels.rules import ADAMW_SLOTS
from ..kernels.tables import DTYPE_CODES, DTYPE_NAMES
from ._sharding import is_dtensor

# Codes and byte residuals have keys of their own, so that no other optimizer takes them for plain numbers.
CODES, SCALES, RESIDUAL_BYTE = "_codes", "_scales", "residual_byte"


def dtype_code(dtype: torch.dtype) -> int:
    return DTYPE_CODES[str(dtype).removeprefix("torch.")]


def torch_dtype(code: int) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, DTYPE_NAMES[code])
    return dtype


def refuse_shards(param: torch.Tensor, name: str) -> None:
    if is_dtensor(param):
        raise ValueError(
            f"8-bit moments are not supported for {name!r}, which is a DTensor: their blocks could straddle "
            "its shards; use moment_bits=16, and convert a saved 8-bit state in one process first"
        )


def new_scales(param: torch.Tensor) -> torch.Tensor:
    return torch.zeros(count_blocks(param.numel()), dtype=torch.uint8, device=param.device)


def checked_scales(entry: Mapping[str, Any], key: str, name: str) -> torch.Tensor:
    """The scales of the moment `key`, whose codes are a tensor."""
    codes, scales = entry[key + CODES], entry.get(key + SCALES)
    dtype, blocks = torch.int8 if key == "exp_avg" else torch.uint8, count_blocks(codes.numel())
    if not (
        codes.dtype == dtype
        and isinstance(scales, torch.Tensor)
        and scales.dtype == torch.uint8
        and scales.shape == (blocks,)
    ):
        raise ValueError(
            f"state[{name!r}] must have {key + CODES} as {dtype}, and {key + SCALES} as torch.uint8 of "
            f"length {blocks}"
        )
    return scales.contiguous()


def loaded_scales(saved: Mapping[str, Any], key: str, name: str) -> torch.Tensor:
    """Likewise, and it reads the values, which a step must not wait for."""
    codes, scales = saved[key + CODES], checked_scales(saved, key, name)
    if not (codes.is_meta or is_dtensor(codes)):
        slot = ADAMW_SLOTS[key != "exp_avg"]
        check_loaded(f"state[{name!r}][{key + CODES!r}]", slot, codes.cpu().numpy(), scales.cpu().numpy())
    return scales


def convert(source: torch.Tensor, source_scales: Any, target: torch.Tensor, target_scales: Any) -> None:
    def beside_target(tensor: Any) -> Any:
        return None if tensor is None else tensor.to(target.device)

    convert_moment(Engine(None), beside_target(source), beside_target(source_scales), target, target_scales)


def residual_as(dtype: torch.dtype, whole: Any, byte: Any) -> Any:
    """From whichever of the two there is. An 8-bit residual is a 16-bit one's high byte."""
    if dtype == torch.int8:
        return byte if whole is None else torch.div(whole, 256, rounding_mode="floor")
    return whole if whole is not None or byte is None else byte.to(torch.int16) * 256
