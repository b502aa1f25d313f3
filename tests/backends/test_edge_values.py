"""Hyper-parameters at the edge of their range give the right step or a refusal, on every back end alike."""

import numpy as np
import pytest

import fusestep as fs
from fusestep._engine import options
from fusestep.testing import assert_same_bits
from fusestep.testing._floats import BF16, F32, F64
from support.snapshots import refused, snapshot

# Where optax.linear_schedule(1e-3, 0, 1000) ends under jit, the largest rounding error, and a decay's.
JUST_BELOW_ZERO = [-4.7e-11, -(2.0**-22), np.float32(-5e-9)]


def update(dtype, backend, **keywords):
    arrays = [np.full(3, value, dtype) for value in (0, 1, 0, 0)]
    fs.adamw_update(*arrays, step=1, backend=backend, **keywords)
    return arrays


@pytest.mark.parametrize(("dtype", "eps"), [(F32, 1e-15), (F64, 1e-150)], ids=str)
def test_the_least_eps_hides_a_second_moment_that_underflows(backend, dtype, eps):
    grad = (eps * np.logspace(-10, 4, 141)).astype(dtype)
    param = np.zeros_like(grad)
    opt = fs.AdamW(param, 1.0, eps=eps, backend=backend)
    opt.step(grad)
    # The largest gradient whose `v` is flushed, which is then missing from the divisor.
    lost = (float(np.finfo(dtype).smallest_normal) / (1 - 0.999)) ** 0.5
    assert lost / eps < 0.005
    np.testing.assert_allclose(-param, grad / (grad + eps), rtol=lost / eps)


@pytest.mark.parametrize(
    ("dtype", "keywords", "cause"),
    [
        (F32, {"eps": 1e-20}, "1e-15"),
        (BF16, {"eps": 9e-16}, "1e-15"),
        (F32, {"eps": 1e-60}, "1e-15"),
        (F32, {"eps": 0, "moment_bits": 8}, "8-bit"),
        (F64, {"eps": 1e-200}, "1e-150"),
        (F32, {"eps": 1e39}, "eps"),
        (F32, {"weight_decay": 1e39}, "weight_decay"),
    ],
)
def test_what_the_precision_cannot_bear_is_refused_with_and_without_c(backend, dtype, keywords, cause):
    with refused(ValueError, cause):
        fs.AdamW([np.ones(3, F64 if dtype == F64 else F32), np.ones(3, dtype)], **keywords, backend=backend)
    with refused(ValueError, cause):
        options.check_precision(
            keywords.get("eps", 1e-8),
            keywords.get("weight_decay", 0),
            float64=dtype == F64,
            eight_bit="moment_bits" in keywords,
        )


@pytest.mark.parametrize(
    ("dtype", "eps"), [(F32, 0), (F32, 1e-15), (F32, float(np.float32(1e-15))), (F64, 1e-20), (F64, 1e39)]
)
def test_what_the_precision_can_bear_is_taken_with_and_without_c(backend, dtype, eps):
    options.check_precision(eps, 0, float64=dtype == F64, eight_bit=False)
    # The first step is lr / (1 + eps), after no more than the ten roundings of docs/numerics.md.
    expected = -1e-3 / (1 + eps)
    np.testing.assert_allclose(update(dtype, backend, eps=eps)[0], expected, rtol=10 * np.finfo(dtype).eps)


def test_without_eps_an_underflow_shows_in_the_weight(compiled_backend):
    param = np.zeros(2, F32)
    fs.AdamW(param, eps=0, backend=compiled_backend).step(np.array([0, 3e-18], F32))
    assert not np.isfinite(param).any()


@pytest.mark.parametrize("value", JUST_BELOW_ZERO)
@pytest.mark.parametrize("name", ["lr", "weight_decay"])
def test_the_function_takes_a_rounding_error_below_zero_as_zero(backend, name, value):
    assert snapshot(update(F64, backend, **{name: value})) == snapshot(update(F64, backend, **{name: 0}))


@pytest.mark.parametrize("value", [-1e-7, -1e-9, -(2.0**-21)])
@pytest.mark.parametrize("name", ["lr", "weight_decay"])
def test_a_small_number_with_the_wrong_sign_is_no_rounding_error(name, value):
    with refused(ValueError, name, "negative"):
        update(F64, "c", **{name: value})


@pytest.mark.parametrize("value", JUST_BELOW_ZERO)
def test_a_schedule_that_dips_below_zero_trains_on(backend, value):
    params = np.ones((2, 3))
    scheduled = fs.AdamW(params[0], lambda steps: [0.1, value, 0.1][steps], backend=backend)
    by_hand = fs.AdamW(params[1], backend=backend)
    for lr in (0.1, value, 0.1):
        by_hand.lr = lr
        assert not scheduled.step(np.ones(3)).skipped and not by_hand.step(np.ones(3)).skipped
    assert scheduled.steps == 3 and params[0, 0] < 0.81
    assert_same_bits(*params)


def test_a_constant_rate_below_zero_is_a_mistake_however_small():
    with refused(ValueError, "lr", "negative"):
        fs.AdamW(np.ones(3), -1e-12)
