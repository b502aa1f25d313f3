"""Private module: the floating-point formats, and arrays of values in them."""

import math
import struct
import sys
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..kernels.reference import DType
from ..kernels.tables import Array

F16, BF16, F32, F64 = map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64))
NARROW = (F16, BF16)
WIDE = (F32, F64)
FLOATS = (F32, BF16, F16, F64)

FINITE_FLAVOURS = ("ordinary", "tiny", "any exponent", "edges")
FLAVOURS = (*FINITE_FLAVOURS, "non-finite")


def float_dtype(name: str, dtype: DTypeLike, allowed: tuple[DType, ...] = FLOATS) -> DType:
    """Checks a dtype argument. None is refused, since NumPy would take it for float64."""
    if dtype is None or np.dtype(dtype) not in allowed:
        shown = dtype if dtype is None else np.dtype(dtype)
        raise TypeError(f"{name} must be {' or '.join(map(str, allowed))}, not {shown}")
    return np.dtype(dtype)


def checked_arrays(named: Mapping[str, ArrayLike]) -> list[Array]:
    """Float arrays of one shape, of which the first is `p`."""
    arrays = [np.asarray(x) for x in named.values()]
    for name, x in zip(named, arrays, strict=True):
        float_dtype(name, x.dtype)
        if x.shape != arrays[0].shape:
            raise ValueError(f"{name} has shape {x.shape}, but p has {arrays[0].shape}")
    return arrays


def ramp(shape: tuple[int, ...]) -> Array:
    return np.arange(1, math.prod(shape) + 1).reshape(shape)


def limits(dtype: DTypeLike) -> Any:
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def wide(x: ArrayLike) -> Array:
    with np.errstate(invalid="ignore"):
        return np.array(x, F64)


def bits(x: Array) -> Array:
    return np.asarray(x).view(f"u{x.dtype.itemsize}")


def float_mode() -> bytes:
    """Results that change with this thread's flushing of subnormals and its direction of rounding."""
    normal, subnormal = sys.float_info.min, sys.float_info.min * sys.float_info.epsilon
    return struct.pack("4d", normal / 2, subnormal / normal, 1 + normal, 1 - normal)


def every_pattern(dtype: DType) -> Array:
    return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)


def spacing(x: ArrayLike, dtype: DType) -> Array:
    """The distance between the numbers of `dtype` around each `x`."""
    info = limits(dtype)
    return np.asarray(np.ldexp(1.0, np.maximum(np.frexp(x)[1] - 1, info.minexp) - info.nmant))


def edges(dtype: DTypeLike) -> list[float]:
    """The magnitudes at which a number or its square changes its kind."""
    info = limits(dtype)
    tiny, normal, largest = map(float, (info.smallest_subnormal, info.smallest_normal, info.max))
    return [0, tiny, normal - tiny, normal, normal**0.5, 1, 1 + float(info.eps), largest**0.5, largest]


def values(
    rng: np.random.Generator,
    shape: int | tuple[int, ...],
    dtype: DType,
    flavour: str = "ordinary",
    *,
    within: DType | None = None,
) -> Array:
    """A dense array of random values of one flavour. Its finite values also fit the dtype `within`."""
    narrowest = min(dtype, dtype if within is None else within, key=lambda each: limits(each).maxexp)
    info, x = limits(narrowest), rng.standard_normal(shape)
    if flavour == "tiny":
        x = x * 1e-7  # where eps matters
    elif flavour == "any exponent":
        x = np.ldexp(rng.uniform(-1, 1, shape), rng.integers(info.minexp - info.nmant, info.maxexp, shape))
    elif flavour == "edges":
        x = np.where(rng.random(shape) < 0.5, np.copysign(rng.choice(edges(narrowest), shape), x), x)
    elif flavour == "non-finite":
        x = np.where(rng.random(shape) < 0.1, rng.choice([np.inf, -np.inf, np.nan], shape), x)
    return np.array(x).astype(dtype)
