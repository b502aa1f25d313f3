"""Private: the entries of compact state, and the conversions between formats, which the engine makes."""

from collections.abc import Mapping
from typing import Any

import torch

from .. import _arrays
from .._engine.engine import Engine
from .._slots.bits import convert_moment, count_blocks
from ..kernels.rules import Slot
from ..kernels.tables import DTYPE_CODES, DTYPE_NAMES
from ._allocation import empty_like
from ._plain import plain

# Codes and byte residuals have keys of their own, so that no other optimizer takes them for plain numbers.
CODES, SCALES, RESIDUAL_BYTE = "_codes", "_scales", "residual_byte"


def dtype_code(dtype: torch.dtype) -> int:
    """Of the real numbers in a tensor of this dtype."""
    return DTYPE_CODES[str(dtype.to_real()).removeprefix("torch.")]


def torch_dtype(code: int) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, DTYPE_NAMES[code])
    return dtype


def new_scales(param: torch.Tensor) -> torch.Tensor:
    """A DTensor's blocks start at its local shard, so their scales are a plain tensor."""
    part = plain(param)
    return torch.zeros(count_blocks(part.numel()), dtype=torch.uint8, device=part.device)


def checked_scales(entry: Mapping[str, Any], key: str, slot: Slot, name: str) -> torch.Tensor:
    """The scales of the moment `key`, whose codes are a tensor. No value is read, so a GPU is not awaited."""
    codes, scales = entry[key + CODES], entry.get(key + SCALES)
    dtype, blocks = torch.int8 if slot.kind == "signed" else torch.uint8, count_blocks(plain(codes).numel())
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


def _beside(target: torch.Tensor, tensor: Any) -> Any:
    return None if tensor is None else plain(tensor).to(plain(target).device)


def convert(source: torch.Tensor, source_scales: Any, target: torch.Tensor, target_scales: Any) -> None:
    """Rounds this rank's part of a moment into another format. Scales are None except beside codes."""
    convert_moment(
        Engine(None), _beside(target, source), _beside(target, source_scales), plain(target), target_scales
    )


def decoded(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """An 8-bit moment as bfloat16, which has the exponent and the fraction to hold it exactly."""
    moment = empty_like(codes, torch.bfloat16, c_order=True)
    convert(codes, scales, moment, None)
    return moment


def cast(
    source: torch.Tensor, target: torch.Tensor, source_master: Any = None, target_master: Any = None
) -> None:
    """Copies this rank's part of a weight, joined with its master or split into one."""
    sources = _arrays.read("the weight", _beside(target, source))
    Engine(None).cast(
        sources,
        _arrays.read("the copy", plain(target), sources.structure),
        source_masters=_arrays.read_optional("its master", _beside(target, source_master), sources.structure),
        target_masters=_arrays.read_optional("the master", plain(target_master), sources.structure),
    )


def residual_as(dtype: torch.dtype, whole: Any, byte: Any) -> Any:
    """From whichever of the two there is. An 8-bit residual is a 16-bit one's high byte."""
    if dtype == torch.int8:
        return byte if whole is None else torch.div(whole, 256, rounding_mode="floor")
    return whole if whole is not None or byte is None else byte.to(torch.int16) * 256
