"""The floating-point formats, and arrays of values in them."""

import ml_dtypes
import numpy as np

F16, BF16, F32, F64 = map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64))
NARROW = (F16, BF16)
WIDE = (F32, F64)
FLOATS = (F32, BF16, F16, F64)

FINITE_FLAVOURS = ("ordinary", "tiny", "any exponent", "edges")
FLAVOURS = (*FINITE_FLAVOURS, "non-finite")


def arithmetic(dtype):
    """What parameters of `dtype` are computed in."""
    return F64 if dtype == F64 else F32


def wide(x):
    with np.errstate(invalid="ignore"):
        return np.array(x, F64)


def bits(x):
    return np.asarray(x).view(f"u{x.dtype.itemsize}")


def every_pattern(dtype):
    return np.arange(2**16, dtype=np.uint16).view(dtype)


def _edges(info):
    tiny, normal, largest = map(float, (info.smallest_subnormal, info.smallest_normal, info.max))
    return [0, tiny, normal - tiny, normal, normal**0.5, 1, 1 + float(info.eps), largest**0.5, largest]


def values(rng, shape, dtype, flavour="ordinary", *, within=None):
    """A dense array. Its finite values also fit the dtype `within`."""
    info = min(map(ml_dtypes.finfo, (dtype, dtype if within is None else within)), key=lambda i: i.maxexp)
    x = rng.standard_normal(shape)
    if flavour == "tiny":
        x = x * 1e-7  # where eps matters
    elif flavour == "any exponent":
        x = np.ldexp(rng.uniform(-1, 1, shape), rng.integers(info.minexp - info.nmant, info.maxexp, shape))
    elif flavour == "edges":
        x = np.where(rng.random(shape) < 0.5, np.copysign(rng.choice(_edges(info), shape), x), x)
    elif flavour == "non-finite":
        x = np.where(rng.random(shape) < 0.1, rng.choice([np.inf, -np.inf, np.nan], shape), x)
    return np.array(x).astype(dtype)
