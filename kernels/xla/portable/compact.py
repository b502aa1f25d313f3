"""Private: the compact formats in jnp, with the bits and the noise that docs/compact.md gives.

A step decodes the state, runs the one formula on it, and rounds the results at random.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...outliers import without_outliers
from ...tables import BLOCK
from ..promotion import standard_promotion
from ..protocol import Noise, XlaLeaf, widest
from . import formula
from .formula import Coefficients, Scaling, TracedCoefficients

_INFINITY = 0x7F800000
# A level is a float32's exponent and its first three fraction bits. This one is the smallest normal number's.
_LOWEST_LEVEL = 8
_HUGE = 2.0**32
# The dtype of 8-bit codes, by the kind of their slot. An exact slot has none.
CODES = {"signed": np.dtype(np.int8), "positive": np.dtype(np.uint8)}
_KINDS = {dtype: kind for kind, dtype in CODES.items()}


def _has_short_master(leaf: XlaLeaf) -> bool:
    return leaf.param.dtype == jnp.bfloat16 and (leaf.master is None or leaf.master.dtype == jnp.int8)


def is_compact(leaf: XlaLeaf) -> bool:
    return any(slot.dtype.itemsize < 4 for slot in leaf.slots) or _has_short_master(leaf)


def first_counters(noise: Noise, t: Array) -> list[Array]:
    """For each leaf, the counter of its first element here. `t` counts from 1."""
    key = jnp.uint32(0)
    for word in (noise.seed_low, noise.seed_high, np.array(noise.positions), t):
        x = key + jnp.asarray(word, jnp.uint32) + np.uint32(0x9E3779B9)
        x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
        x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
        key = x ^ x >> 16
    offsets = noise.offsets or (0,) * len(noise.positions)
    return [key[i] + jnp.asarray(offset, jnp.uint32) for i, offset in enumerate(offsets)]


def _noise(first_counter: Array, shape: tuple[int, ...]) -> Array:
    """Counts along each axis, since a flat range would have to be reshaped, and gathered if sharded."""
    counter = jnp.broadcast_to(first_counter, shape)
    for axis in range(len(shape)):
        counter += lax.broadcasted_iota(jnp.uint32, shape, axis) * np.uint32(
            math.prod(shape[axis + 1 :]) % 2**32
        )
    return counter * (counter * np.uint32(0x9E3779BA) + 1)


@jax.jit
def update(
    old: XlaLeaf, grad: Array, scaling: Scaling, c: Coefficients | TracedCoefficients, first_counter: Array
) -> XlaLeaf:
    noise, moves = _noise(first_counter, grad.shape), c.moves_moments != 0
    wide = old._replace(slots=tuple(map(_load_moment, old.slots, old.scales)))
    if _has_short_master(old):
        wide = wide._replace(param=whole_weight(old.param, old.master), master=None)
    param, state, master, _ = formula.update(wide, grad, scaling, c)
    if _has_short_master(old):
        param, master = _store_weight(param, old, noise, c.moves_weights != 0)
    if old.has_scales:
        kinds = [_KINDS.get(slot.dtype, "exact") for slot in old.slots]
        state = tuple(without_outliers(kinds, state, _outliers, jnp.where))
    stored = [_store_moment(*each, noise, moves) for each in zip(state, old.slots, old.scales, strict=True)]
    return XlaLeaf(param, tuple(x for x, _ in stored), master, tuple(scales for _, scales in stored))


def whole_weight(param: Array, master: Array | None = None) -> Array:
    """The float32 or float64 that a parameter and its master, of any format, hold together."""
    if master is None:
        return jnp.array(param, widest((param,)))
    return formula.join(param, master_as(master, jnp.int16) if master.dtype == jnp.int8 else master)


def master_as(master: Array, dtype: Any) -> Array:
    """A copy in this dtype. An 8-bit residual is a 16-bit one's high byte."""
    if master.dtype == dtype:
        return jnp.copy(master)
    return (master >> 8).astype(dtype) if dtype == jnp.int8 else master.astype(dtype) << 8


@jax.jit
@standard_promotion()
def decoded(codes: Array, scales: Array) -> Array:
    return _load_moment(codes, scales)


@functools.partial(jax.jit, static_argnames=("dtype", "scales_shape"))
@standard_promotion()
def encoded(moment: Array, dtype: Any, scales_shape: tuple[int, ...]) -> tuple[Array, Array | None]:
    """The codes and the scales that lie nearest to a float32 moment."""
    zeros = jnp.zeros(moment.shape, dtype), jnp.zeros(scales_shape, jnp.uint8)
    return _store_moment(moment, *zeros, noise=jnp.uint32(2**31), moves=jnp.bool(True))


def _rounded(x: Array, noise: Array, dropped: int) -> Array:
    """The float32's bits, as int32, less the lowest `dropped`."""
    bits = formula.bits_with_one_nan(x) + (noise >> 32 - dropped).astype(jnp.int32)
    return bits >> dropped


def _store_weight(weight: Array, old: XlaLeaf, noise: Array, moves: Array) -> tuple[Array, Array | None]:
    if old.master is None:
        return formula.bfloat16_if(moves, _rounded(weight, noise, 16), old.param), None
    kept = _rounded(weight, noise, 8)
    residual = jnp.where(moves, kept, old.master).astype(jnp.int8)
    return formula.bfloat16_if(moves, (kept - residual) >> 8, old.param), residual


def _load_moment(stored: Array, scales: Array | None) -> Array:
    if scales is None:
        return stored.astype(jnp.float32)
    codes = stored.astype(jnp.int32)
    magnitude = lax.bitcast_convert_type((jnp.abs(codes) + _bases(scales, codes.shape)) << 20, jnp.float32)
    return jnp.where(codes == 0, 0, jnp.where(codes < 0, -magnitude, magnitude))


def _outliers(v: Array) -> tuple[Array, Array]:
    """Which values are so huge that they would stop their whole block, and the largest of the others."""
    ordinary = v < _HUGE
    largest = _blocks(jnp.where(ordinary, v, 0)).max(-1)
    majority = _blocks(jnp.where(ordinary, (v > 0).astype(jnp.int32), -1)).sum(-1)
    floors = jnp.where(majority > 0, _HUGE * jnp.maximum(largest, 1), jnp.inf)
    return v >= _each_element(floors, v.shape), _each_element(largest, v.shape)


def _store_moment(
    x: Array, old: Array, old_scales: Array | None, noise: Array, moves: Array
) -> tuple[Array, Array | None]:
    """`x` is already the old value unless it `moves`, but would be rounded anew."""
    if old_scales is None:
        return (x if old.dtype == x.dtype else formula.bfloat16_if(moves, _rounded(x, noise, 16), old)), None
    signed = old.dtype == jnp.int8
    bits = jnp.where(jnp.isnan(x), _INFINITY, lax.bitcast_convert_type(x, jnp.uint32))
    magnitude = bits & 0x7FFFFFFF if signed else jnp.minimum(bits, _INFINITY)
    levels = ((magnitude + (noise >> 12)) >> 20).astype(jnp.int32)
    scales = jnp.maximum((_blocks(levels).max(-1) >> 3) - (16 if signed else 32), 0)
    scales = jnp.where(moves, scales.reshape(old_scales.shape), old_scales).astype(jnp.uint8)
    codes = levels - _bases(scales, x.shape)
    if signed:
        codes = jnp.maximum(codes, 0) * jnp.where(x < 0, -1, 1)
    else:
        # A second moment that rounded to zero beside a surviving first one would make the step explode.
        codes = jnp.where(levels > _LOWEST_LEVEL, jnp.maximum(codes, 1), 0)
    return jnp.where(moves, codes, old).astype(old.dtype), scales


def _has_whole_blocks(shape: tuple[int, ...]) -> bool:
    """Then blocks lie along the last axis, and the leaf need not be flattened."""
    return bool(shape) and shape[-1] % BLOCK == 0


def _blocks(x: Array) -> Array:
    """`x` with its blocks along a new last axis, and the last block padded with zeros."""
    if not _has_whole_blocks(x.shape):
        x = jnp.pad(x.ravel(), (0, -x.size % BLOCK))
    return x.reshape(*x.shape[:-1], x.shape[-1] // BLOCK, BLOCK)


def _each_element(of_blocks: Array, shape: tuple[int, ...]) -> Array:
    blocks = (*shape[:-1], shape[-1] // BLOCK) if _has_whole_blocks(shape) else (of_blocks.size,)
    each = lax.broadcast_in_dim(of_blocks.reshape(blocks), (*blocks, BLOCK), range(len(blocks)))
    return (each if _has_whole_blocks(shape) else each.ravel()[: math.prod(shape)]).reshape(shape)


def _bases(scales: Array, shape: tuple[int, ...]) -> Array:
    """For each element, the level that its code counts up from."""
    return 8 * _each_element(scales, shape).astype(jnp.int32) + _LOWEST_LEVEL
