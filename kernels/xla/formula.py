"""Private: the step's per-element formula in jnp, as csrc/math has it in C.

This is also the body of the Pallas kernel, so it keeps to what Mosaic compiles for every TPU: element-wise
operations, with integers and selections in 32 bits.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .protocol import Leaf


class Scaling(NamedTuple):
    """A gradient becomes clamp(grad * multiplier, limit) * factor. None leaves that part out."""

    multiplier: Array
    limit: Array | None = None
    factor: Array | None = None


class Coefficients(NamedTuple):
    decay: Array
    beta1: Array
    gain1: Array
    beta2: Array
    gain2: Array
    step_size: Array
    eps: Array
    # Zero or one, in the others' dtype, so that a kernel gets all its scalars in one vector.
    moves_moments: Array
    moves_weights: Array


def clipped(grad: Array, scaling: Scaling) -> Array:
    """NaN fails both of the clamp's comparisons, and so passes through."""
    multiplier, limit, factor = scaling
    g = grad.astype(multiplier.dtype) * multiplier
    if limit is not None:
        g = jnp.where(g > limit, limit, jnp.where(g < -limit, -limit, g))
    return g if factor is None else g * factor


def update(old: Leaf, grad: Array, scaling: Scaling, c: Coefficients) -> Leaf:
    """One step. A skip selects the old values, which are being read anyway, so it costs no traffic."""
    g = clipped(grad, scaling)
    m = _flush(c.beta1 * old.m + c.gain1 * g)
    v = v_max = _flush(c.beta2 * old.v + (c.gain2 * g) * g)
    if old.v_max is not None:
        v_max = _flush(jnp.where((old.v_max < v) | jnp.isnan(v), v, old.v_max))
    weight = _join(old.param, old.master) * c.decay - c.step_size * m / (jnp.sqrt(v_max) + c.eps)

    param, master = _store(weight, old, c.moves_weights != 0)
    moves = c.moves_moments != 0
    return Leaf(
        param,
        jnp.where(moves, m, old.m),
        jnp.where(moves, v, old.v),
        None if old.v_max is None else jnp.where(moves, v_max, old.v_max),
        master,
    )


def _flush(moment: Array) -> Array:
    return jnp.where(jnp.abs(moment) < jnp.finfo(moment.dtype).smallest_normal, 0, moment)


def _bits(x: Array) -> Array:
    """Sign-extended to 32. Unlike a float's conversion, this keeps subnormals and is never optimised away."""
    return lax.bitcast_convert_type(x, jnp.int16 if x.dtype.itemsize == 2 else jnp.int32).astype(jnp.int32)


def _join(param: Array, master: Array | None) -> Array:
    """The full-precision weight. The parameter is the truth, since it may have been edited."""
    if master is None:
        return param
    if param.dtype == jnp.float16:
        unedited = _bits(master.astype(jnp.float16)) == _bits(param)
        return jnp.where(unedited, master, param.astype(jnp.float32))
    # A stale residual would borrow its way from a zeroed weight to NaN, or from infinity to a number.
    high = _bits(param)
    magnitude = high & 0x7FFF
    residual = jnp.where((magnitude > 0) & (magnitude < 0x7F80), _bits(master), 0)
    return lax.bitcast_convert_type((high << 16) + residual, jnp.float32)


def _store(weight: Array, old: Leaf, moves: Array) -> tuple[Array, Array | None]:
    """The parameter and master that hold `weight`, or the old ones, bit for bit, unless it `moves`."""
    if old.master is None:
        return jnp.where(moves, weight, old.param), None
    if old.param.dtype == jnp.float16:
        param, master = _bits(weight.astype(jnp.float16)), jnp.where(moves, weight, old.master)
    else:
        # Ties go away from zero, which is what lets a signed low half restore every master.
        bits = jnp.where(jnp.isnan(weight), 0x7FC00000, _bits(weight))
        param, master = (bits + 0x8000) >> 16, jnp.where(moves, bits, _bits(old.master)).astype(jnp.int16)
    param = jnp.where(moves, param, _bits(old.param)).astype(jnp.int16)
    return lax.bitcast_convert_type(param, old.param.dtype), master
