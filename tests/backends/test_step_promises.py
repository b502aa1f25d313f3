"""Norms, skips and extreme values: cases in which other optimizers have failed their users."""

import math

import numpy as np
import pytest

import fusestep as fs
from fusestep.testing import Bounded, assert_same_bits, assert_within
from fusestep.testing._bounds import gamma
from fusestep.testing._floats import BF16, F16, F32, F64, FLOATS, wide
from support import backends
from support.problems import Problem, assert_same_problem, make_row, run_function
from support.snapshots import snapshot

INF, NAN = math.inf, math.nan


def assert_near(actual, value, roundings):
    """Within a number of float32 roundings."""
    value = np.broadcast_to(wide(value), np.shape(actual))
    assert_within(actual, Bounded(value, abs(value) * gamma(roundings, F32)))


def gradient_seen(grad, backend, *, dtype=F32, grad_multiplier=1.0, known_norm=None, **options):
    """The gradient that reaches the moments, which with beta1 = 0 is `m`, and the step's result."""
    opt = fs.AdamW(np.ones(grad.shape, dtype), betas=(0, 0.999), backend=backend, **options)
    result = opt.step(grad, grad_multiplier=grad_multiplier, known_norm=known_norm)
    return opt.moments()[0], result


@pytest.mark.parametrize("clip", ["clip_global_norm", "clip_tensor_norm"])
@pytest.mark.parametrize(
    ("grad", "multiplier", "limit"),
    [
        (np.array([60000, 60000], F16), 1, 1),
        (np.array([3e19, 4e19], F32), 1, 1),
        (np.array([3e38, -3e38], BF16), 1, 1e-6),
        (np.array([3e38, 2e38], F32), 1024, 1),
        (np.array([3e-30, 4e-30], F32), 1, 1e-31),
    ],
    ids=["float16", "squares overflow", "factor underflows", "product overflows", "squares underflow"],
)
def test_finite_gradients_of_any_size_are_clipped_to_the_limit(backend, clip, grad, multiplier, limit):
    seen, result = gradient_seen(grad, backend, grad_multiplier=multiplier, **{clip: limit})
    norm = math.hypot(*wide(grad))
    assert not result.skipped
    assert_within(result.grad_norm, Bounded(multiplier * norm, multiplier * norm * gamma(5)))
    assert_near(seen, wide(grad) / norm * limit, 2)


def test_a_loss_scale_is_removed_once_and_before_clipping(backend):
    grad = np.array([3, 4], F32) * 1024
    seen, result = gradient_seen(grad, backend, grad_multiplier=1 / 1024, clip_global_norm=2.5)
    assert (seen.tolist(), result.grad_norm, grad.tolist()) == ([1.5, 2], 5, [3072, 4096])


def test_the_norm_is_taken_after_the_clip_by_value(backend):
    seen, result = gradient_seen(np.array([3, -INF], F32), backend, clip_value=4, clip_global_norm=2.5)
    assert (seen.tolist(), result.grad_norm, result.skipped) == ([1.5, -2], 5, False)


def test_a_norm_at_the_limit_or_an_infinite_limit_changes_no_bit(backend):
    for limit in (5, INF):
        seen, result = gradient_seen(np.array([3, 4], F32), backend, clip_global_norm=limit)
        assert (seen.tolist(), result.grad_norm) == ([3, 4], 5)


def test_a_known_norm_is_trusted_and_scaled_by_the_multiplier(backend):
    grad = np.array([3, 4], F32)
    seen, result = gradient_seen(grad, backend, grad_multiplier=-0.5, known_norm=16, clip_global_norm=2)
    assert (seen.tolist(), result.grad_norm) == ([-0.375, -0.5], 8)


@pytest.mark.parametrize("options", [{"clip_global_norm": 1}, {"skip_nonfinite": True}, {}], ids=str)
@pytest.mark.parametrize("norm", [INF, NAN])
def test_a_known_norm_decides_the_skip_for_finite_gradients(backend, options, norm):
    seen, result = gradient_seen(np.ones(2, F32), backend, known_norm=norm, **options)
    assert result.skipped and not seen.any()


@pytest.mark.parametrize("bad", [INF, -INF, NAN])
@pytest.mark.parametrize(
    "options",
    [
        {"skip_nonfinite": True},
        {"skip_nonfinite": True, "clip_value": 1},
        {"clip_global_norm": INF},
        {"clip_tensor_norm": 100},
    ],
    ids=str,
)
def test_a_skipped_step_changes_nothing_and_is_not_counted(backend, bad, options):
    params = [np.ones(5, F32), np.ones(67, BF16)]
    opt = fs.AdamW(params, weight_decay=0, backend=backend, **options)
    good, spoilt = ([np.ones_like(p) for p in params] for _ in range(2))
    spoilt[-1][-1] = bad
    first = opt.step(good)
    before = snapshot([opt.master_weights(), opt.moments()])
    second = opt.step(spoilt)
    assert snapshot([opt.master_weights(), opt.moments()]) == before
    third = opt.step(good)
    assert [result.skipped for result in (first, second, third)] == [False, True, False]
    assert (opt.steps, opt.skipped_steps) == (2, 1)
    # One rounding of the weight a step, and less than another in both updates together.
    assert_near(np.concatenate(opt.master_weights()), 0.998, 3)


def test_without_a_skip_a_nan_spoils_only_its_own_weight(backend):
    p = np.ones(3, F32)
    result = fs.AdamW(p, clip_value=1, backend=backend).step(np.array([1, NAN, INF], F32))
    assert (result.skipped, result.grad_norm) == (False, None)
    assert np.isnan(p).tolist() == [False, True, False]


@pytest.mark.parametrize(("dtype", "skips"), [(F32, True), (BF16, True), (F64, False)], ids=str)
def test_a_gradient_that_overflows_the_arithmetic_counts_as_infinite(backend, dtype, skips):
    for grad, multiplier, options in [
        (np.array([3e38], F32), 2, {"skip_nonfinite": True}),
        (np.array([1e39], F64), 1e-9, {"skip_nonfinite": True}),
        (np.array([1e39], F64), 1, {"clip_global_norm": 1}),
        (np.array([1e39], F64), 1, {"clip_tensor_norm": 1}),
    ]:
        _, result = gradient_seen(grad, backend, dtype=dtype, grad_multiplier=multiplier, **options)
        assert result.skipped == skips


def test_scaling_before_squaring_keeps_v_finite_for_large_gradients(backend):
    opt = fs.AdamW(p := np.ones(1, F32), weight_decay=0, backend=backend)
    opt.step(grad := np.array([4e20], F32))
    assert_near(opt.moments()[1], 1e-3 * wide(grad) ** 2, 3)
    assert_near(p, 0.999, 2)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("beta2", [0.999, 0.9999])
def test_beta2_is_not_rounded_whatever_the_dtype(backend, dtype, beta2):
    opt = fs.AdamW(np.ones(3, dtype), betas=(0.9, beta2), backend=backend)
    opt.step(np.ones(3, dtype))
    assert_near(opt.moments()[1], 1 - beta2, 1)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("eps", [1e-8, 1e-15])
def test_a_zero_gradient_moves_nothing_however_small_eps_is(backend, dtype, eps):
    p = np.array([1, -0.3, 0], dtype)
    opt = fs.AdamW(p, eps=eps, weight_decay=0, clip_global_norm=1, backend=backend)
    for _ in range(3):
        assert opt.step(np.zeros(3, dtype)).grad_norm == 0
    assert_same_bits(p, np.array([1, -0.3, 0], dtype))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_zero_rate_moves_the_moments_but_no_weight(backend, dtype):
    p = np.array([1, -0.0, 2, 3], dtype)
    opt = fs.AdamW(p, lr=0, eps=0, backend=backend)
    opt.step(np.array([1, -1, 0, INF], dtype))
    assert_same_bits(p, np.array([1, -0.0, 2, 3], dtype))
    assert_near(opt.moments()[0][:3], [0.1, -0.1, 0], 1)


@pytest.mark.parametrize("lr", [1e-20, 1e-40, 1e-60])
def test_a_tiny_rate_gives_no_nan(backend, lr):
    p = np.ones(2, F32)
    fs.AdamW(p, lr=lr, backend=backend).step(np.array([0, 1], F32))
    assert p.tolist() == [1, 1]


def test_idle_moments_reach_zero_without_ever_being_subnormal(compiled_backend):
    p, g, m, v = (np.full(19, x, F32) for x in (1, 0, 1e-3, 1e-3))
    for step in range(1, 800):
        fs.adamw_update(p, g, m, v, step=step, betas=(0.9, 0.8), backend=compiled_backend)
        assert all(x[0] == 0 or x[0] >= np.finfo(F32).smallest_normal for x in (m, v))
    assert not m.any() and not v.any()


def test_every_thread_flushes_idle_moments(compiled_backend):
    p, g, m, v, v_max = (np.full(2**20, x, F32) for x in (1, 0, -1.2e-38, 1e-40, 1e-40))
    with backends.threads(4):
        fs.adamw_update(p, g, m, v, v_max=v_max, step=1, backend=compiled_backend)
    assert not m.any() and not v.any() and not v_max.any()


def test_empty_tensors_at_any_position_disturb_no_other(backend):
    rng = np.random.default_rng(0)
    problem = Problem([make_row(rng, (n % 5 + 1,)) for n in range(130)], clip_tensor_norm=1.0)
    alone, among_empty = problem.placed(), problem.placed()
    run_function(alone, backend)
    rows = [row for full in among_empty.rows for row in (make_row(rng, (0, 3)), full)]
    run_function(Problem([*rows, make_row(rng, (0,))], clip_tensor_norm=1.0), backend)
    assert_same_problem(among_empty, alone)


@pytest.mark.parametrize("nothing", [[], {}], ids=repr)
def test_a_step_of_no_tensors_has_the_norm_zero(backend, nothing):
    result = fs.adamw_update(*[nothing] * 4, step=1, clip_global_norm=1, backend=backend)
    assert (result.grad_norm, result.skipped) == (0.0, False)
