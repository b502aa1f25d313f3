"""Private: the step's per-element formula in jnp, as csrc/math has it in C.

This is also the body of the Pallas kernel, so it keeps to what Mosaic compiles for every TPU: element-wise
operations, with integers and selections in 32 bits.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...tracing.graph import array_operations
from ...tracing.program import Program
from ..protocol import XlaLeaf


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
    # 1 - decay, without the rounding of a number near one. Only `change` needs it.
    shrink: Array | None = None


class TracedCoefficients(NamedTuple):
    program: Program
    values: tuple[Array, ...]
    # These are equal, since a rule may move a weight at a rate of zero.
    moves_moments: Array
    moves_weights: Array


def clipped(grad: Array, scaling: Scaling) -> Array:
    """NaN fails both of the clamp's comparisons, and so passes through."""
    multiplier, limit, factor = scaling
    g = grad.astype(multiplier.dtype) * multiplier
    if limit is not None:
        g = jnp.where(g < -limit, -limit, g)
        g = jnp.where(g > limit, limit, g)
    return g if factor is None else g * factor


def _advanced(old: XlaLeaf, g: Array, c: Coefficients) -> tuple[XlaLeaf, Array]:
    """The leaf with its new moments, and how far its weights are to descend.

    A skip selects the old values, which are being read anyway, so it costs no traffic.

    Each result is computed from the one before it, after its selection. Given independent results, the TPU
    compiler makes several passes and copies; the TPU checks count its bytes.
    """
    (m, v, *maxima), moves = old.slots, c.moves_moments != 0
    m = jnp.where(moves, _flush(c.beta1 * m + c.gain1 * g), m)
    v = jnp.where(moves, _flush(c.beta2 * v + (c.gain2 * g) * g), v)
    maxima = [jnp.where(moves, _flush(jnp.where((x < v) | jnp.isnan(v), v, x)), x) for x in maxima]
    root = jnp.sqrt(maxima[0] if maxima else v)
    return old._replace(slots=(m, v, *maxima)), c.step_size * m / (root + c.eps)


def _traced(old: XlaLeaf, g: Array, c: TracedCoefficients) -> tuple[XlaLeaf, Array]:
    """The leaf with its new state, and its new weight."""
    kept = dict(zip(c.program.kept_slots, old.slots, strict=True))
    operations, state = array_operations(jnp, g.dtype), list(map(kept.get, c.program.slots))
    results = c.program.elements(operations, c.values, join(old.param, old.master), g, state)
    weight, *updated = (jnp.broadcast_to(x, g.shape) for x in results if x is not None)
    slots = tuple(
        jnp.where(c.moves_moments != 0, new if slot.kind == "exact" else _flush(new), before)
        for (slot, before), new in zip(kept.items(), updated, strict=True)
    )
    return old._replace(slots=slots), weight


def update(old: XlaLeaf, grad: Array, scaling: Scaling, c: Coefficients | TracedCoefficients) -> XlaLeaf:
    g = clipped(grad, scaling)
    if isinstance(c, TracedCoefficients):
        new, weight = _traced(old, g, c)
    else:
        new, descent = _advanced(old, g, c)
        weight = join(old.param, old.master) * c.decay - descent
    if old.master is None:
        return new._replace(param=_if_it_moves(weight, old.param, c.moves_weights, c.moves_moments))
    param, master = _store(weight, old, c.moves_weights != 0)
    return new._replace(param=param, master=master)


def change(old: XlaLeaf, grad: Array, scaling: Scaling, c: Coefficients) -> XlaLeaf:
    """One step of a leaf that has no master, with what to add to the parameter in the parameter's place."""
    assert c.shrink is not None
    new, descent = _advanced(old, clipped(grad, scaling), c)
    # An infinite weight stays infinite, where its own decay would make it NaN.
    moved = -(jnp.where(jnp.isinf(old.param), 0, old.param) * c.shrink + descent)
    return new._replace(param=_if_it_moves(moved, jnp.zeros_like(moved), c.moves_weights, c.moves_moments))


@jax.custom_jvp
def _if_it_moves(new: Array, old: Array, moves_weights: Array, moves_moments: Array) -> Array:
    return jnp.where(moves_weights != 0, new, old)


@_if_it_moves.defjvp
def _tangent_unless_skipped(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Any, Array]:
    """A rate of zero keeps the old weight's bits, but the weight still depends on the rate."""
    *_, moves_moments = primals
    return _if_it_moves(*primals), jnp.where(moves_moments != 0, tangents[0], tangents[1])


def _flush(moment: Array) -> Array:
    return jnp.where(jnp.abs(moment) < jnp.finfo(moment.dtype).smallest_normal, 0, moment)


def _bits(x: Array) -> Array:
    """Sign-extended to 32. Unlike a float's conversion, this keeps subnormals and is never optimised away."""
    return lax.bitcast_convert_type(x, jnp.int16 if x.dtype.itemsize == 2 else jnp.int32).astype(jnp.int32)


def bits_with_one_nan(x: Array) -> Array:
    """Rounding could carry a NaN's payload into infinity or zero."""
    return jnp.where(jnp.isnan(x), 0x7FC00000, _bits(x))


def bfloat16_if(moves: Array, bits: Array, old: Array) -> Array:
    return lax.bitcast_convert_type(jnp.where(moves, bits, _bits(old)).astype(jnp.int16), jnp.bfloat16)


def join(param: Array, master: Array | None) -> Array:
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


def _store(weight: Array, old: XlaLeaf, moves: Array) -> tuple[Array, Array]:
    """The 16-bit parameter and the master that hold `weight` if it `moves`, and else the old ones' bits."""
    assert old.master is not None
    if old.param.dtype == jnp.float16:
        master = jnp.where(moves, weight, old.master)
        return jnp.where(moves, master, old.param.astype(jnp.float32)).astype(jnp.float16), master
    # Taking away the signed low half leaves the nearest bfloat16, with ties away from zero.
    bits = bits_with_one_nan(weight)
    residual = jnp.where(moves, bits, _bits(old.master)).astype(jnp.int16)
    return bfloat16_if(moves, (bits - residual.astype(jnp.int32)) >> 16, old.param), residual
