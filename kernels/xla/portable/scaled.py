"""Private: scalars with an exponent of their own, for norms and clip factors beyond float32's range."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax


class Scaled(NamedTuple):
    """fraction * 2^exponent. The fraction's magnitude is in [0.5, 1), or it is zero, infinite or NaN."""

    fraction: Array
    exponent: Array

    @staticmethod
    def of(x: float | Array, dtype: Any) -> "Scaled":
        fraction, exponent = jnp.frexp(x.astype(dtype)) if isinstance(x, Array) else math.frexp(x)
        return Scaled(jnp.asarray(fraction, dtype), jnp.asarray(exponent, jnp.int32))

    def shifted(self, places: Array | int) -> "Scaled":
        return Scaled(self.fraction, self.exponent + places)

    def times(self, other: "Scaled") -> "Scaled":
        product = self.fraction * other.fraction
        return Scaled.of(product, product.dtype).shifted(self.exponent + other.exponent)

    def over(self, other: "Scaled") -> "Scaled":
        quotient = self.fraction / other.fraction
        return Scaled.of(quotient, quotient.dtype).shifted(self.exponent - other.exponent)

    def value(self) -> Array:
        """Exact within the dtype's range. jnp.ldexp takes a power, which a TPU only approximates."""
        info = jnp.finfo(self.fraction.dtype)
        exponent = jnp.clip(self.exponent, 2 * info.minexp, -2 * info.minexp)

        def power_of_two(n: Array) -> Array:
            bits = (n + (1 - info.minexp)).astype(f"int{info.bits}") << info.nmant
            return lax.bitcast_convert_type(bits, info.dtype)

        half = exponent >> 1
        return self.fraction * power_of_two(half) * power_of_two(exponent - half)
