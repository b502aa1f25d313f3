"""Private: the scalar side of a step in jnp: the norm, the skip, clip factors and coefficients.

C prepares these in float64, which a TPU lacks. Here they are in the arithmetic's own dtype, arranged so that
nothing cancels, overflows or underflows on the way.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ..protocol import NONFINITE, Scalar, XlaGroup, XlaStep, widest
from . import squares
from .formula import Coefficients, Scaling
from .scaled import Scaled

# A clip factor below two to this power is applied in two parts.
_TINY_FACTOR = -32


class Verdict(NamedTuple):
    grad_norm: Array
    skips: Array
    # None without a clip by norm; one for all leaves under the global clip, else a vector.
    factors: Scaled | None


def decide(step: XlaStep, measures: Array | None) -> Verdict:
    """`measures` are there if `step.needs_measures`."""
    dtype = widest(tuple(leaf.param for leaf in step.leaves))
    multiplier = Scaled.of(jnp.asarray(step.grad_multiplier, dtype), dtype)

    def norm_of(rows: Array) -> Scaled:
        if step.clipping.value is not None:
            return squares.norm(rows)  # measured with the multiplier already in
        return squares.norm(rows).times(multiplier._replace(fraction=jnp.abs(multiplier.fraction)))

    skips, no_norm = jnp.asarray(step.skip), jnp.zeros((), dtype)
    if measures is None:
        return Verdict(no_norm, skips, None)
    measures = measures.astype(dtype)
    norm = norm_of(_sum_rows(measures))
    if step.skip_nonfinite:
        skips |= jnp.any(measures[:, NONFINITE] != 0)
    if (max_norm := step.clipping.max_norm) is None:
        return Verdict(no_norm, skips, None)
    skips |= ~jnp.isfinite(norm.fraction)
    clipped_norm = norm if step.clipping.tensor_norm is None else norm_of(measures)
    return Verdict(norm.value(), skips, _clip_factor(clipped_norm, Scaled.of(max_norm, dtype)))


def _sum_rows(rows: Array) -> Array:
    """Pairwise, so that the error grows with the logarithm of their number, whatever order XLA prefers."""
    while len(rows) > 1:
        rows = jnp.pad(rows, ((0, len(rows) % 2), (0, 0)))
        rows = rows[: len(rows) // 2] + rows[len(rows) // 2 :]
    return rows[0]


def _clip_factor(norm: Scaled, max_norm: Scaled) -> Scaled:
    ratio, one = max_norm.over(norm), Scaled.of(1.0, norm.fraction.dtype)
    clips = ratio.value() < 1
    return Scaled(*(jnp.where(clips, *choices) for choices in zip(ratio, one, strict=True)))


def scaling(multiplier: Scalar, limit: Scalar | None, factor: Scaled | None, dtype: Any) -> Scaling:
    """Its fields have the shape of `factor`."""
    rounded = jnp.asarray(multiplier, dtype), None if limit is None else jnp.asarray(limit, dtype)
    if factor is None:
        return Scaling(*rounded)
    # A huge gradient can overflow before its clip, or need a factor that underflows. Applying part of the
    # factor early avoids both, and a power of two changes no rounding.
    early = jnp.where(factor.exponent < _TINY_FACTOR, factor.exponent >> 1, 0)
    return Scaling(
        Scaled.of(rounded[0], dtype).shifted(early).value(),
        None if rounded[1] is None else Scaled.of(rounded[1], dtype).shifted(early).value(),
        factor.shifted(-early).value().astype(dtype),
    )


def bias_correction(beta: Scalar, t: Array, dtype: Any) -> Array:
    """1 - beta^t, to a few roundings for any beta and t.

    Subtracting a float32 power from one would keep four digits at beta = 0.999, and a TPU's expm1 is no
    better. So this is square-and-multiply on the complements: (1-a)(1-b) = 1 - (a + b(1-a)), which adds only
    positive terms. A static beta's squares are taken in Python's float64.
    """
    bits = jnp.iinfo(t.dtype).bits
    complements = [1 - beta]
    while len(complements) < bits:
        complements.append(complements[-1] * (2 - complements[-1]))
    is_set = (t >> jnp.arange(bits, dtype=t.dtype)) & 1 == 1
    parts = jnp.where(is_set, jnp.asarray(complements, dtype), 0)
    while len(parts) > 1:
        a, b = jnp.split(parts, 2)
        parts = a + b * (1 - a)
    return parts[0]


def coefficients(group: XlaGroup, t: Array, skips: Array, dtype: Any, gives_changes: bool) -> Coefficients:
    """`t` counts from 1. The magnitudes that are taken let a traced beta2 above 1 act as it does in optax."""

    def rounded(x: Scalar) -> Array:
        return jnp.asarray(x, dtype)

    def widened(x: Scalar) -> Scalar:
        return x.astype(jnp.promote_types(x.dtype, dtype)) if isinstance(x, Array) else x

    lr, beta1, beta2 = rounded(group.lr), widened(group.beta1), widened(group.beta2)
    root_correction = jnp.sqrt(jnp.abs(bias_correction(beta2, t, dtype)))
    eps = rounded(group.eps) if group.keras_eps else rounded(group.eps) * root_correction
    shrink = lr * rounded(group.weight_decay)
    return Coefficients(
        decay=1 - shrink,
        beta1=rounded(beta1),
        gain1=rounded(1 - beta1),
        beta2=rounded(beta2),
        gain2=jnp.abs(rounded(1 - beta2)),
        step_size=lr * root_correction / bias_correction(beta1, t, dtype),
        eps=eps,
        moves_moments=(~skips).astype(dtype),
        moves_weights=(~skips & (lr != 0)).astype(dtype),
        shrink=shrink if gives_changes else None,
    )
