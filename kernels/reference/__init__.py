"""Private: the specification. Each step of the update on its own, in plain float64 NumPy.

Nothing here is fused or written in place. Callers silence NumPy's floating-point warnings.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..tables import Array, Group

DType = np.dtype[Any]


def widen(x: Array) -> Array:
    return np.array(x, np.float64)


def arithmetic_dtype(dtype: DType) -> DType:
    """What the kernels compute in, and keep moments in, for parameters of `dtype`."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def round_to(x: Array, dtype: DType) -> Array:
    """Rounds float64 to nearest even, once. A library's cast may go through float32 and round twice."""
    import ml_dtypes  # slow to import

    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    exponent = np.maximum(np.frexp(x)[1] - 1, info.minexp) - info.nmant
    return np.asarray(np.ldexp(np.rint(np.ldexp(x, -exponent)), exponent)).astype(dtype)


def round_scalar(x: float, dtype: DType) -> float:
    """The rate and multipliers are rounded to the arithmetic's dtype before anything uses them."""
    return float(arithmetic_dtype(dtype).type(x))


def sum_squares(x: Array) -> float:
    return float(np.sum(np.square(widen(x))))


def largest(x: Array) -> float:
    magnitude = float(np.max(np.abs(widen(x)), initial=0))
    return math.inf if math.isnan(magnitude) else magnitude


def global_norm(tensors: Iterable[Array]) -> float:
    return math.sqrt(sum(map(sum_squares, tensors)))


def sum_rows(rows: Array, indices: Array, length: int) -> Array:
    """The dense form of a sparse gradient. Repeats are added in their order, and in their own dtype."""
    dense = np.zeros((length, *rows.shape[1:]), rows.dtype)
    np.add.at(dense, indices, rows)
    return dense


def clip_by_value(g: Array, limit: float | None) -> Array:
    return g if limit is None else np.clip(g, -limit, limit)


def clip_factor(norm: float, max_norm: float | None) -> float:
    return 1.0 if max_norm is None or norm <= max_norm else max_norm / norm


def flush(moment: Array, dtype: DType) -> Array:
    return np.where(np.abs(moment) < np.finfo(arithmetic_dtype(dtype)).smallest_normal, 0.0, moment)


def first_moment(m: Array, g: Array, group: Group) -> Array:
    return group.beta1 * m + (1 - group.beta1) * g


def second_moment(v: Array, g: Array, group: Group) -> Array:
    return group.beta2 * v + ((1 - group.beta2) * g) * g


def new_weight(p: Array, m: Array, v: Array, step: int, lr: float, group: Group) -> Array:
    if lr == 0:
        return p
    root_correction = math.sqrt(1 - group.beta2**step)
    eps = group.eps if group.keras_eps else group.eps * root_correction
    step_size = lr * root_correction / (1 - group.beta1**step)
    return np.asarray(p * (1 - lr * group.weight_decay) - step_size * m / (np.sqrt(v) + eps))


def join_master(weight: Array, master: Array | None) -> Array:
    """The value that a parameter holds together with its master."""
    if master is None:
        return widen(weight)
    if weight.dtype == np.float16:
        edited = master.astype(np.float16).view(np.uint16) != weight.view(np.uint16)
        return np.where(edited, widen(weight), widen(master))
    counts = np.isfinite(widen(weight)) & (widen(weight) != 0)
    bits = weight.view(np.uint16).astype(np.int64) * 65536 + np.where(counts, master, 0)
    return widen(np.asarray(bits).astype(np.uint32).view(np.float32))


def split_master(value: Array, dtype: DType) -> tuple[Array, Array]:
    """The 16-bit parameter and the master that hold `value`, rounded to float32."""
    master = round_to(value, np.dtype(np.float32))
    if dtype == np.float16:
        return master.astype(np.float16), master
    bits = np.where(np.isnan(master), 0x7FC00000, master.view(np.uint32).astype(np.int64))
    weight = np.asarray((bits + 32768) // 65536)
    return weight.astype(np.uint16).view(dtype), np.asarray(bits - weight * 65536).astype(np.int16)
