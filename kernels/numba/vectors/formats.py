"""Private: the 16-bit formats and their masters, as in csrc/math/formats.h. Their vectors are integers."""

from .llvm import F16, F32, I16, I32, processor
from .vector import Vector

_HALF_REBIAS = 112 << 23  # the two exponent biases differ by 112


def _converts_halves() -> bool:
    """Without the instructions, LLVM would call functions that Numba does not link."""
    triple, _, features = processor()
    return not triple.startswith("x86") or {"+f16c", "+avx"} <= set(features.split(","))


def from_float16(x: Vector) -> Vector:
    if _converts_halves():
        return x.as_float().to(F32)
    sign, magnitude = (x.to(I32) & 0x8000) << 16, x.to(I32) & 0x7FFF
    subnormal = (magnitude.convert("sitofp", F32) * 2.0**-24).bits
    bits = ((magnitude << 13) + _HALF_REBIAS).unless(magnitude < 0x0400, subnormal)
    return (sign | bits.unless(magnitude > 0x7BFF, (magnitude << 13) | 0x7F800000)).as_float()


def to_float16(x: Vector) -> Vector:
    if _converts_halves():
        return x.to(F16).bits
    magnitude = abs(x)
    normal = (magnitude.bits - _HALF_REBIAS + 0xFFF + ((magnitude.bits >> 13) & 1)) >> 13
    # Floats from 1/2 up are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
    subnormal = (magnitude + 0.5).bits - 0x3F000000
    finite = normal.unless(magnitude < 2.0**-14, subnormal)
    bits = finite.unless(finite > 0x7C00, 0x7C00).unless(x.is_nan(), 0x7E00)
    return (bits | ((x.bits >> 16) & 0x8000)).to(I16)


def from_bfloat16(x: Vector) -> Vector:
    return (x.to(I32) << 16).as_float()


def bits_with_one_nan(x: Vector) -> Vector:
    """Rounding could carry a NaN's payload into infinity or zero."""
    return x.bits.unless(x.is_nan(), 0x7FC00000)


def to_bfloat16(x: Vector) -> Vector:
    bits = bits_with_one_nan(x)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(I16)


def split_master(bits: Vector) -> tuple[Vector, Vector]:
    """The bfloat16 weight, with ties away from zero, and the residual, which is the master's low half."""
    low, high = bits.to(I16), (bits >> 16).to(I16)
    return high + (low >> 15), low


def join_split(weight: Vector, residual: Vector) -> Vector:
    """The float32 master. The work is on 16-bit lanes, of which an instruction takes twice as many."""
    # This ranks the finite, non-zero magnitudes first: only they take their residual.
    low = residual.like(0).unless(weight + weight + 0x7FFF < 0x7EFF, residual)
    # A negative low half borrows from the high one.
    return (weight - (low >> 15)).above(low).as_float()


def join_float16(weight: Vector, master: Vector) -> Vector:
    """A weight that is no longer its master's cast was edited, and replaces the master."""
    return weight.unless(from_float16(to_float16(master)).bits.equals(weight.bits), master)


def round_to_odd(x: Vector) -> Vector:
    """Lets a float64 go through float32 to 16 bits and still round only once."""
    dropped = (1 << 39) - 1
    return ((x.bits | ((x.bits & dropped) + dropped)) & ~dropped).as_float()
