"""The specification's error analysis, for the jnp and Pallas paths. docs/tpu.md states the result.

They evaluate the same formula as C, so the same walk bounds them, with four differences:

- XLA reads and writes subnormals as zero.
- A TPU's roots and quotients are not correctly rounded.
- Scalars are prepared in the arithmetic's own dtype.
- Squares are summed in it too.
"""

import contextlib
import math
from unittest import mock

import jax
import numpy as np

from fusestep.testing import Arithmetic, exact

from . import specification

# In units of u, which is at least half an ulp. For v4 and v5e, JAX's "Numerical accuracy" page gives 3 ulps
# for a root and 198 for a reciprocal, which a quotient then multiplies. Later TPUs are closer.
ROOT_ROUNDINGS, QUOTIENT_ROUNDINGS = (6, 397) if jax.default_backend() == "tpu" else (1, 1)


class Flushing(Arithmetic):
    def __init__(self, dtype):
        super().__init__(dtype, flush_subnormals=True)

    def divide(self, a, b):
        return self.loosen(super().divide(a, b), QUOTIENT_ROUNDINGS - 1)

    def sqrt(self, a):
        return self.loosen(super().sqrt(a), ROOT_ROUNDINGS - 1)


def correction_roundings(step, *, traced=False):
    """Of 1 - beta^t, which combines one complement for each set bit of t, in a tree of at most six levels.

    a + b(1-a) has three roundings, and no more relative error than the worse of a and b passes through it.
    Meeting a zero is exact. A static beta's complements are rounded once. A traced one's are squared on the
    device, with two roundings for each bit of t.
    """
    return 3 * min(step.bit_count() - 1, 6) + 1 + (2 * (step.bit_length() - 1) if traced else 0)


def norm_roundings(additions, tensors=1):
    """Where no square meets more than `additions` additions within its tensor.

    The root halves the square's rounding and those of the sums: within a tensor, over tensors and over bins.
    The root's own follows, and then the multiplier's product.
    """
    return (1 + additions + math.ceil(math.log2(max(tensors, 1))) + 2) / 2 + ROOT_ROUNDINGS + 1


@contextlib.contextmanager
def error_model(dtype, *, traced=False):
    """Makes `specification` use these bounds. `dtype` is the narrowest arithmetic in the step."""
    ops = Flushing(dtype)

    def correction(beta, step):
        power = specification.power(beta, step)
        in_double = specification.DOUBLE.subtract(exact(1), power)
        # Python's float64 squares a static beta, with two roundings for each bit.
        in_double = Flushing(np.float64).loosen(in_double, 2 * step.bit_length())
        return ops.loosen(in_double, correction_roundings(step, traced=traced))

    def step_scalars(group, lr, step):
        lr, eps, root = exact(lr), ops.convert(exact(group.eps)), ops.sqrt(correction(group.beta2, step))
        return (
            ops.subtract(exact(1), ops.multiply(lr, ops.convert(exact(group.weight_decay)))),
            ops.divide(ops.multiply(lr, root), correction(group.beta1, step)),
            eps if group.keras_eps else ops.multiply(eps, root),
        )

    def bounded_norm(tensors):
        in_double = exact_norm([ops._read(x) for x in tensors])
        longest = max((np.size(x.value) for x in tensors), default=0)
        return ops.loosen(in_double, norm_roundings(longest, len(tensors)))

    def bounded_factor(norm, max_norm):
        """The threshold is rounded and divided."""
        factor = exact_factor(norm, max_norm)
        return factor if max_norm is None else ops.loosen(factor, 1 + QUOTIENT_ROUNDINGS)

    exact_norm, exact_factor = specification.bounded_norm, specification.bounded_factor
    with mock.patch.multiple(
        specification,
        Arithmetic=Flushing,
        _step_scalars=step_scalars,
        bounded_norm=bounded_norm,
        bounded_factor=bounded_factor,
    ):
        yield
