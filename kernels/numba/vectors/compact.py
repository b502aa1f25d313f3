"""Private: the compact formats and their random bits, as in csrc/math/compact.h and noise.h.

A vector here is one whole block. The 8-bit codes are worked out on the high halves of float32 values.
"""

import math
from collections.abc import Sequence

from ... import outliers
from .formats import bits_with_one_nan, split_master
from .llvm import I8, I16, I32, call_named
from .vector import Vector

NO_NOISE = 0x80000000  # in place of a random word, this rounds to nearest
_INFINITY_BITS = 0x7F800000
_SIGNED_REACH, _UNSIGNED_REACH = 16, 32  # the exponents that a block of codes reaches
_BELOW_ANY_CODE = 0x008F
_SMALLEST_NORMAL, _HUGE = 2.0**-126, 2.0**32


def noise(counter: Vector) -> Vector:
    return counter * (counter * 0x9E3779BA + 1)


def to_random_bfloat16(x: Vector, noise: Vector) -> Vector:
    return ((bits_with_one_nan(x) + (noise >> 16)) >> 16).to(I16)


def split_short_master(master: Vector, noise: Vector) -> tuple[Vector, Vector]:
    weight, residual = split_master(bits_with_one_nan(master) + (noise >> 24))
    return weight, (residual >> 8).to(I8)


def widen_residual(residual: Vector) -> Vector:
    return residual.to(I16) << 8


def _base(scale: Vector) -> Vector:
    """The high half that codes count up from."""
    return (scale + 1) << 7


def _outliers(v: Vector) -> tuple[Vector, Vector]:
    """Which of a block's positive values are far above the rest, and the largest of the rest."""
    ordinary, one = v < _HUGE, v.bits.like(1)
    largest = v.like(0.0).unless(ordinary, v).bits.largest().as_float()
    votes = one.like(-1).unless(ordinary, one.unless(v < _SMALLEST_NORMAL, 0))
    majority = call_named(v.builder, f"llvm.vector.reduce.add.v{v.lanes}i32", I32, votes.value)
    are_few = Vector.splat(v.builder, majority, v.lanes) > 0
    least = v.like(math.inf).unless(are_few, largest.unless(largest < 1.0, 1.0) * _HUGE)
    return (v > least) | v.equals(least), largest


def without_outliers(kinds: Sequence[str], state: Sequence[Vector]) -> list[Vector]:
    return outliers.without_outliers(kinds, state, _outliers, lambda mask, a, b: b.unless(mask, a))


def encode(x: Vector, noise: Vector, *, signed: bool) -> tuple[Vector, Vector]:
    """The codes, and the block's scale in every lane. NaN becomes +infinity."""
    if signed:
        bits = x.like(math.inf).unless(x < math.inf, x).bits
    else:
        bits = x.bits.apply("umin", x.bits.like(_INFINITY_BITS))
    high = ((bits + (noise >> 12)) >> 16).to(I16)
    magnitude = high & 0x7FFF if signed else high
    scale = (magnitude.largest() >> 7).apply(
        "usub.sat", high.like(_SIGNED_REACH if signed else _UNSIGNED_REACH)
    )
    code = magnitude.apply("usub.sat", _base(scale)) >> 4
    if signed:
        code = code.unless(high < 0, code.like(0) - code)
    else:
        code = code.apply("smax", code.like(1)).unless(high < _BELOW_ANY_CODE + 1, 0)
    return code.to(I8), scale.to(I8)


def decode(codes: Vector, scale: Vector, *, signed: bool) -> Vector:
    code = codes.convert("sext" if signed else "zext", I16)
    magnitude = code.apply("smax", code.like(0) - code) if signed else code
    high = ((magnitude << 4) + _base(scale.to(I16))).unless(code.equals(0), 0)
    return ((high | (code & 0x8000)).to(I32) << 16).as_float()
