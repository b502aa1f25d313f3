"""The ways in which low-precision state goes wrong, and that ours does not."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fusestep as fs
from fusestep.testing import assert_same_bits
from fusestep.testing._floats import BF16, F16, F32, F64, bits, every_pattern, values, wide
from support.compact import FORMATS, contents, keywords
from support.snapshots import refused

MANY = 2**20
# The largest relative distance between two neighbouring values.
SPACING = {8: 2**-3, 16: 2**-7, 24: 2**-15}


def assert_mean(samples, expected):
    """Within five standard errors, which needs the samples to differ: nearest rounding fails."""
    assert abs(np.mean(wide(samples)) - expected) <= 5 * np.std(wide(samples)) / np.sqrt(np.size(samples))


def rounds_up(master_bits, *, tensors=1, seed=0, steps=1):
    """Whether each weight went up, from a quarter of the way between two neighbouring values."""
    params = [np.empty(MANY, BF16) for _ in range(tensors)]
    quarter = SPACING[master_bits] / 4
    opt = fs.AdamW(params, 1.0, weight_decay=(1 - quarter) / 2, master_bits=master_bits, seed=seed)
    for _ in range(steps):
        opt.set_master_weights([np.full(MANY, 2, F32)] * tensors)
        opt.step([np.zeros(MANY, BF16)] * tensors)
    masters = np.array(opt.master_weights())
    assert set(np.unique(masters)) == {1, 1 + SPACING[master_bits]}
    return masters > 1


@pytest.mark.parametrize("master_bits", [24, 16])
def test_weights_round_without_bias_and_share_no_noise(master_bits):
    first, other_tensor = rounds_up(master_bits, tensors=2)
    assert abs(first.mean() - 0.25) < 0.002
    others = [rounds_up(master_bits, **change)[0] for change in ({"steps": 2}, {"seed": 1}, {"seed": 2**32})]
    for other in (other_tensor, *others, *(np.roll(first, lag) for lag in (1, 2, 3, 32, 768, 4096))):
        assert_mean(first & other, 0.25**2)


@pytest.mark.parametrize("moment_bits", [16, 8])
@settings(max_examples=15)
@given(mantissa=st.integers(2**11, 2**12 - 1), exponent=st.integers(-60, 40), sign=st.sampled_from([1, -1]))
def test_moments_round_without_bias(moment_bits, mantissa, exponent, sign):
    g = sign * mantissa * 2.0**exponent  # its square is exact in float32
    opt = fs.AdamW(np.zeros(2**16, F32), betas=(0, 0), moment_bits=moment_bits)
    opt.step(np.full(2**16, g, F32))
    for moment, exact in zip(opt.moments(), (g, g * g), strict=True):
        assert np.all(abs(wide(moment) - exact) < SPACING[moment_bits] * abs(exact))
        # A choice between two values has a deviation of at most half their distance.
        assert abs(wide(moment).mean() - exact) <= 5 * SPACING[moment_bits] * abs(exact) / 2 / 2**8


@pytest.mark.parametrize("moment_bits", [16, 8])
def test_one_element_rounds_without_bias_from_step_to_step(moment_bits):
    g, seen = 1 + SPACING[moment_bits] / 4, []
    opt = fs.AdamW(np.zeros(1, F32), betas=(0, 0), moment_bits=moment_bits)
    for _ in range(1000):
        opt.step(np.full(1, g, F32))
        seen.append(opt.moments()[0])
    assert_mean(seen, g)


@pytest.mark.parametrize("master_bits", [24, 16])
@pytest.mark.parametrize(("g", "lr", "decay"), [(1, 1e-4, 0), (0, 1e-3, 0.1), (0, 1e-5, 0.1)])
def test_updates_far_below_the_spacing_add_up(master_bits, g, lr, decay):
    results = []
    for its_bits in (master_bits, None):
        opt = fs.AdamW(np.ones(4096, BF16), lr, weight_decay=decay, master_bits=its_bits)
        for _ in range(500):
            opt.step(np.full(4096, g, BF16))
        results.append(opt.master_weights())
    # The full-precision run rounds to nearest, by up to 2^-25 twice a step.
    error = 5 * results[0].std() / 64 + 500 * 2**-24
    assert abs(wide(results[0]).mean() - results[1][0]) <= error < (1 - results[1][0]) / 3


@pytest.mark.parametrize("moment_bits", [16, 8])
def test_an_idle_v_decays(moment_bits):
    param = np.zeros(2**14, F32)
    opt = fs.AdamW(param, moment_bits=moment_bits)
    opt.step(np.full_like(param, 1000**0.5))
    for _ in range(1000):
        opt.step(np.zeros_like(param))
    assert_mean(opt.moments()[1], 0.999**1000)


@pytest.mark.parametrize("moment_bits", [16, 8])
def test_idle_moments_end_as_zero_bytes_and_are_never_subnormal(compiled_backend, moment_bits):
    param = np.zeros(64, F32)
    opt = fs.AdamW(param, betas=(0.9, 0.9), moment_bits=moment_bits, backend=compiled_backend)
    fresh = opt.state_dict()
    opt.step(np.linspace(-1e-17, 1e-17, 64, dtype=F32))
    for _ in range(600):
        opt.step(np.zeros_like(param))
        moments = abs(np.array(opt.moments()))
        assert np.all((moments == 0) | (moments >= np.finfo(F32).smallest_normal))
    for key, array in opt.state_dict().items():
        assert key[0] not in "mv" or array.tobytes() == fresh[key].tobytes(), key


@pytest.mark.parametrize(("dtype", "master_bits", "moment_bits"), FORMATS, ids=str)
def test_zero_stays_zero_beside_busy_neighbours(backend, dtype, master_bits, moment_bits):
    rng = np.random.default_rng(0)
    param, idle = values(rng, 200, dtype), rng.random(200) < 0.5
    param[::3] = 0
    start = param.copy()
    opt = fs.AdamW(param, weight_decay=0, amsgrad=True, **keywords(master_bits, moment_bits), backend=backend)
    for _ in range(5):
        opt.step(np.where(idle, 0, 1e6 * values(rng, 200, F32)))
    assert_same_bits(opt.master_weights()[idle], start[idle].astype(F32))
    assert not np.any(np.array(opt.moments())[:, idle])


@settings(max_examples=30)
@given(
    outlier=st.integers(1, 60),
    size=st.integers(-20, 0),
    seed=st.integers(0, 2**64 - 1),
    amsgrad=st.booleans(),
)
def test_an_outlier_cannot_make_its_neighbours_steps_explode(outlier, size, seed, amsgrad):
    """The neighbours then go idle, so that nothing but the stored `v` holds their `m` back."""
    grad = values(np.random.default_rng(seed), 64, F32) * F32.type(2.0**size)
    grad[::32] = 2.0**outlier
    moves = []
    for moment_bits in (8, None):
        param = np.zeros(64, F32)
        opt = fs.AdamW(param, eps=1e-15, weight_decay=0, amsgrad=amsgrad, moment_bits=moment_bits, seed=seed)
        opt.step(grad)
        param[...] = 0
        opt.step(np.zeros_like(grad))
        moves.append(abs(param))
    # One rounding of m up, and one of v down.
    assert np.all(moves[0] <= moves[1] * (1 + SPACING[8]) / (1 - SPACING[8]) ** 0.5)


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("when", [0, 10])
def test_one_huge_gradient_does_not_stop_its_block(backend, when, amsgrad):
    """Each block gets another size of outlier. From 6e20 on, its `v` overflows."""
    outliers = [1e8, 1e12, -1e16, 1e20, 1e21, -1e30, 3e38]
    param, grad = np.ones((len(outliers), 32), F32), np.ones((len(outliers), 32), F32)
    opt = fs.AdamW(param, 0.01, weight_decay=0, amsgrad=amsgrad, moment_bits=8, backend=backend)
    for step in range(50):
        grad[:, 5] = outliers if step == when else 1
        assert not opt.step(grad).skipped
    # Adam moves a weight by the rate at each step of a steady gradient. docs/compact.md gives the rounding
    # of `v` a tenth of a step's length, and the outlier itself loses its momentum, which is worth ten steps.
    np.testing.assert_allclose(1 - np.delete(param, 5, axis=1).mean(axis=1), 0.5, rtol=0.1)
    np.testing.assert_allclose(1 - param[:, 5], 0.5, atol=0.1 + 0.5 * 0.3)


def test_a_block_that_overflows_as_a_whole_trains_on(backend):
    param = np.zeros(40, F32)
    opt = fs.AdamW(param, weight_decay=0, moment_bits=8, backend=backend)
    opt.step(np.full(40, 1e25, F32))
    assert not np.any(opt.moments())
    param[...] = 0
    opt.step(np.ones(40, F32))
    assert np.all(param < 0)


def test_a_block_keeps_full_resolution_over_its_range():
    grad = np.exp2(np.linspace(0, -14.8, 32)).astype(F32)
    opt = fs.AdamW(np.zeros(32, F32), betas=(0, 0), moment_bits=8)
    opt.step(grad)
    np.testing.assert_allclose(opt.moments(), [grad, grad * grad], rtol=SPACING[8], atol=0)


@pytest.mark.parametrize("moment_bits", [16, 8])
@settings(max_examples=20)
@given(exponent=st.integers(-45, 55))
def test_tiny_or_huge_gradients_lose_nothing_to_the_scale(moment_bits, exponent):
    """Adam does not see a power of two in both the gradients and eps, so neither may the format."""
    weights = []
    for scale in (1, 2.0**exponent):
        rng, param = np.random.default_rng(0), np.zeros(100, F32)
        opt = fs.AdamW(param, eps=scale / 16, moment_bits=moment_bits)
        for _ in range(4):
            opt.step((rng.uniform(0.1, 1, 100) * rng.choice([-scale, scale], 100)).astype(F32))
        weights.append(param)
    assert_same_bits(*weights)


@pytest.mark.parametrize("moment_bits", [16, 8])
def test_the_running_maximum_never_falls(compiled_backend, moment_bits):
    rng, param = np.random.default_rng(0), np.zeros(500, F32)
    opt = fs.AdamW(param, betas=(0.9, 0.5), amsgrad=True, moment_bits=moment_bits, backend=compiled_backend)
    reader, highest = fs.AdamW(param, amsgrad=True), 0
    for _ in range(20):
        opt.step(values(rng, 500, F32) * np.exp2(rng.integers(-20, 20, 500)).astype(F32))
        reader.load_state_dict(opt.state_dict())
        state = reader.state_dict()
        assert np.all(state["v_max/0"] >= np.maximum(highest, state["v/0"]))
        highest = state["v_max/0"]


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("format_bits", [(24, 8), (16, 16)], ids=str)
def test_a_non_finite_gradient_is_skipped_or_else_shows_in_its_own_weight(backend, format_bits, bad):
    grad = np.ones(40, F32)
    grad[3] = bad
    params = [np.ones(40, BF16)]
    opt = fs.AdamW(params, **keywords(*format_bits), skip_nonfinite=True, backend=backend)
    opt.step([np.ones(40, F32)])
    before = contents(opt, params)
    assert opt.step([grad]).skipped
    assert {key for key, x in contents(opt, params).items() if x != before[key]} == {
        "skipped_steps",
        "skips_in_a_row",
    }

    opt = fs.AdamW(params, **keywords(*format_bits), backend=backend)
    for each in (grad, np.ones(40, F32)):
        opt.step([each])
        for x in (params[0], opt.moments()[0][0], opt.moments()[1][0]):
            assert np.flatnonzero(~np.isfinite(wide(x))).tolist() == [3]


@pytest.mark.parametrize("master_bits", [24, 16])
def test_a_zero_rate_changes_no_weight(backend, master_bits):
    param = values(np.random.default_rng(0), 100, BF16)
    opt = fs.AdamW(param, master_bits=master_bits, moment_bits=8, backend=backend)
    opt.step(np.ones(100, F32))
    before, opt.lr = opt.master_weights(), 0
    opt.step(np.full(100, np.nan, F32))
    assert_same_bits(opt.master_weights(), before)


@pytest.mark.parametrize("residual", [-128, -1, 127])
def test_an_edited_weight_wins_over_any_residual(backend, residual):
    param = every_pattern(BF16).copy()
    opt = fs.AdamW(param, weight_decay=0, master_bits=24, backend=backend)
    opt.load_state_dict(opt.state_dict() | {"residual/0": np.full(2**16, residual, np.int8)})
    masters, edited = opt.master_weights(), wide(every_pattern(BF16))
    ignores = ~np.isfinite(edited) | (edited == 0)
    assert_same_bits(masters[ignores], every_pattern(BF16)[ignores].astype(F32))
    assert np.all(bits(masters)[~ignores] == (np.arange(2**16)[~ignores] << 16) + 256 * residual)
    opt.step(np.zeros(2**16, F32))
    assert_same_bits(param, every_pattern(BF16))


@pytest.mark.parametrize("master_bits", [24, 16])
def test_set_masters_are_rounded_to_nearest(backend, master_bits):
    wanted = values(np.random.default_rng(0), (30, 7), F64)
    opt = fs.AdamW(np.zeros((7, 30), BF16).T, master_bits=master_bits, backend=backend)
    opt.set_master_weights(wanted)
    # Half a spacing, and half of float32's on the way.
    np.testing.assert_allclose(opt.master_weights(), wanted, rtol=SPACING[master_bits] / 2 + 2**-24, atol=0)


@pytest.mark.parametrize(
    ("format_bits", "size"), [((24, 8), 3.0625), ((16, 8), 2.0625), ((24, 16), 5), ((16, 16), 4)], ids=str
)
def test_the_bytes_of_state(format_bits, size):
    assert fs.AdamW(np.zeros(3200, BF16), **keywords(*format_bits)).state_nbytes == 3200 * size


@pytest.mark.parametrize(
    ("dtype", "name", "value"),
    [
        (F16, "master_bits", 24),
        (F16, "master_bits", 16),
        (F64, "master_bits", 24),
        (F64, "moment_bits", 8),
        (BF16, "master_bits", 8),
        (BF16, "moment_bits", 24),
        (BF16, "moment_bits", "8"),
    ],
)
def test_what_is_not_supported_is_refused(dtype, name, value):
    with refused(ValueError, name):
        fs.AdamW([np.ones(3, BF16), np.ones(3, dtype)], **{name: value})


def test_the_function_takes_no_compact_state():
    param, narrow, full = np.ones(3, BF16), np.zeros((2, 3), BF16), np.zeros((2, 3), F32)
    with refused(TypeError, "m has dtype bfloat16", unchanged=[param]):
        fs.adamw_update(param, param.copy(), *narrow, step=1, residual=np.zeros(3, np.int16))
    with refused(TypeError, "int16", unchanged=[param]):
        fs.adamw_update(param, param.copy(), *full, step=1, residual=np.zeros(3, np.int8))
    with refused(TypeError, "int8"):
        fs.cast(np.zeros(3, np.int8), F32)
