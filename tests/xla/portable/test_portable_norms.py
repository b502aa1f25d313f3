"""Norms, clips and bias corrections where float32 alone would fail, and the sums of micro-batches."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from portable_steps import ON_TPU, PATHS, call, run

from fusestep.kernels import reference
from fusestep.kernels.xla.portable import scalars, squares
from fusestep.kernels.xla.protocol import NONFINITE, Measuring, XlaAccumulation
from fusestep.testing import assert_within, exact
from fusestep.testing._bounds import gamma
from fusestep.testing._floats import BF16, F16, F32, values, wide
from support.portable_bounds import QUOTIENT_ROUNDINGS, Flushing, correction_roundings, norm_roundings
from support.problems import Problem, Row


@pytest.fixture(params=PATHS)
def path(request):
    return PATHS[request.param]


def norms(measures):
    fraction, exponent = jax.jit(squares.norm)(measures)
    return np.ldexp(wide(fraction), np.asarray(exponent))


def assert_norm(actual, expected, additions):
    assert actual == pytest.approx(expected, rel=gamma(norm_roundings(additions), F32), abs=0)


def test_norms_neither_overflow_nor_underflow(path):
    pairs = [[3e19, 4e19], [3e38, 3e38], [3e-30, 4e-30], [1e38, 1e-37], [0, 0]]
    pairs += [[math.ldexp(1, exponent), math.ldexp(1.3, exponent - 3)] for exponent in range(-123, 128)]
    pairs = np.array(pairs, F32)
    measures = np.concatenate([call(path.norm, Measuring((pair,))) for pair in pairs])
    assert not measures[:, NONFINITE].any()
    for norm, pair in zip(norms(measures), pairs, strict=True):
        assert_norm(norm, reference.global_norm([pair]), 1)
    # Neighbours in different bins add up, as shards do.
    for norm, *both in zip(norms(measures[1:] + measures[:-1]), pairs[1:], pairs[:-1], strict=True):
        assert_norm(norm, reference.global_norm(both), 2)


def test_float16_gradients_are_squared_in_float32(path):
    (norm,) = norms(call(path.norm, Measuring((np.array([60000, 60000], F16),))))
    assert_norm(norm, 60000 * math.sqrt(2), 1)


@pytest.mark.parametrize("name", PATHS)
def test_a_long_sum_keeps_its_small_terms(name):
    # The interpreter's time is quadratic in the number of blocks.
    tensor = np.full((2049, 1024) if name == "pallas" and not ON_TPU else 2**25 + 5, 1e-3, F32)
    (norm,) = norms(call(PATHS[name].norm, Measuring((tensor,))))
    # The order is the compiler's, and docs/tpu.md counts on no chain of additions longer than this.
    assert_norm(norm, float(tensor.flat[0]) * math.sqrt(tensor.size), 1024)


@pytest.mark.parametrize("clips", [{}, {"clip_value": 1e38}], ids=["norm", "value and norm"])
def test_a_clip_brings_back_gradients_beyond_float32(clips):
    path = PATHS["jnp"]
    for size, multiplier in [(1e19, 1), (8e37, 1), (8e37, 2.0**20), (1e30, 1e30), (1e-30, 1e30)]:
        grad = np.array([3, -4], F32) * F32.type(size)
        row = Row(np.ones(2, F32), grad, *np.zeros((2, 2), F32))
        problem = Problem([row], clip_global_norm=2.0**-20, grad_multiplier=multiplier, **clips)
        after, outcome = run(path, problem)
        g = reference.clip_by_value(wide(grad) * float(F32.type(multiplier)), problem.clip_value)
        norm = reference.global_norm([g])
        relative = gamma(norm_roundings(1) + QUOTIENT_ROUNDINGS + 7, F32)
        assert not outcome.skipped
        assert outcome.grad_norm == pytest.approx(norm if norm < 2**128 else np.inf, rel=relative)
        assert after.rows[0].m == pytest.approx(0.1 * 2**-20 * g / norm, rel=relative, abs=0)


@pytest.mark.parametrize("traced", [False, True], ids=["static", "traced"])
def test_bias_corrections_do_not_cancel(traced):
    steps = np.array([*range(1, 130), 1023, 4095, 10**5, 2**24 - 1, 2**31 - 1], np.int32)
    betas = [0.0, 0.9, 0.999, 1 - 2**-24] + ([] if traced else [1 - 1e-12])
    betas = [float(F32.type(beta)) for beta in betas] if traced else betas

    def corrections(operands, t):
        return jnp.stack([scalars.bias_correction(beta, t, F32) for beta in (operands if traced else betas)])

    actual = wide(jax.jit(jax.vmap(corrections, (None, 0)))(np.array(betas, F32), steps))
    for t, row in zip(map(int, steps), actual, strict=True):
        expected = [-math.expm1(t * math.log(beta)) if beta else 1 for beta in betas]
        assert row == pytest.approx(expected, rel=gamma(correction_roundings(t, traced=traced), F32), abs=0)


@pytest.mark.parametrize("overwrite", [np.False_, np.True_])
def test_accumulation_adds_in_float32_and_measures_the_sums(overwrite):
    path = PATHS["jnp"]
    rng, ops = np.random.default_rng(0), Flushing(F32)
    grads = tuple(values(rng, (3, 50), dtype) for dtype in (BF16, F16, F32))
    sums = tuple(values(rng, (3, 50), F32, "non-finite" if overwrite else "ordinary") for _ in grads)
    new, measures = call(path.accumulate, XlaAccumulation(sums, grads, F32.type(0.3), overwrite))
    for total, old, grad, norm in zip(new, sums, grads, norms(measures), strict=True):
        term = ops.multiply(exact(grad), exact(F32.type(0.3)))
        assert_within(total, term if overwrite else ops.add(exact(old), term))
        assert_norm(norm, reference.global_norm([total]), total.size)
