"""16-bit parameters train at float32 quality, and the parameter is the truth."""

import numpy as np
import pytest

import fusestep as fs
from fusestep.testing import Bounded, assert_same_bits, assert_within
from fusestep.testing._bounds import gamma
from fusestep.testing._floats import BF16, F16, F32, NARROW, bits, every_pattern, values, wide

each_narrow_dtype = pytest.mark.parametrize("dtype", NARROW, ids=str)


def trained(dtype, backend=None, steps=3):
    rng = np.random.default_rng(0)
    opt = fs.AdamW(p := values(rng, 200, dtype), backend=backend)
    for _ in range(steps):
        opt.step(values(rng, 200, dtype))
    return opt, p


@each_narrow_dtype
def test_the_master_follows_float32_training_bit_for_bit(backend, dtype):
    rng = np.random.default_rng(0)
    narrow = values(rng, 200, dtype)
    single = narrow.astype(F32)
    optimizers = [fs.AdamW(p, clip_global_norm=1, backend=backend) for p in (narrow, single)]
    for _ in range(30):
        grad = values(rng, 200, dtype)
        for opt in optimizers:
            opt.step(grad)
    assert_same_bits(optimizers[0].master_weights(), single)


@pytest.mark.parametrize(
    ("grad", "lr", "decay", "expected", "visible"),
    [(1, 1e-4, 0, 0.9, 0.8984375), (0, 1e-3, 0.1, (1 - 1e-4) ** 1000, 0.90625)],
    ids=["updates", "decay"],
)
def test_changes_below_the_bfloat16_spacing_add_up(compiled_backend, grad, lr, decay, expected, visible):
    opt = fs.AdamW(p := np.ones(1, BF16), lr, weight_decay=decay, backend=compiled_backend)
    for _ in range(1000):
        opt.step(np.full(1, grad, BF16))
    # A step rounds the decay or the difference, and the product; the updates' own errors are far smaller.
    assert_within(opt.master_weights(), Bounded(np.array([expected]), gamma(2 * 1000, F32)))
    assert p[0] == visible


@np.errstate(all="ignore")
def test_a_bfloat16_weight_is_its_masters_nearest_with_ties_away_and_loses_nothing(backend):
    high = np.arange(2**16, dtype=np.uint32)[:, None] << 16
    master = (high | np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)).view(F32)
    opt = fs.AdamW(p := np.zeros(master.shape, BF16), backend=backend)
    opt.set_master_weights(master)

    assert (bits(p)[np.isnan(master)] == 0x7FC0).all()
    # Setting the last bit breaks a tie away from zero, and moves no other rounding.
    nudged = np.where(np.isfinite(master), (bits(master) | 1).view(F32), master)
    assert_same_bits(p, nudged.astype(BF16))
    holds_residual = np.isfinite(wide(p)) & (wide(p) != 0)
    assert_same_bits(opt.master_weights(), np.where(holds_residual, master, p.astype(F32)))


@pytest.mark.parametrize("residual", [-32768, -1, 1, 32767])
def test_any_weight_with_any_residual_decodes_to_its_own_kind(backend, residual):
    opt = fs.AdamW(p := every_pattern(BF16), backend=backend)
    opt.load_state_dict(opt.state_dict() | {"residual/0": np.full(2**16, residual, np.int16)})
    master, ordinary = opt.master_weights(), np.isfinite(wide(p)) & (wide(p) != 0)
    assert np.isfinite(master[ordinary]).all()
    assert_same_bits(master[~ordinary], p[~ordinary].astype(F32))


@each_narrow_dtype
def test_pruned_weights_are_exactly_zero(backend, dtype):
    opt, p = trained(dtype, backend)
    expected = opt.master_weights()
    p[::2] = expected[::2] = 0
    assert_same_bits(opt.master_weights(), expected)
    opt.step(np.ones(200, dtype))
    # No early step of Adam is much longer than the rate.
    assert (abs(wide(p[::2])) < 2e-3).all()


@each_narrow_dtype
def test_the_next_step_starts_from_an_edited_weight(backend, dtype):
    opt, p = trained(dtype, backend)
    p[:100] = edit = values(np.random.default_rng(1), 100, dtype) + dtype.type(8)
    start = opt.master_weights()
    # A float16 edit replaces the master; a bfloat16 one keeps the residual, at most half a spacing.
    assert_within(start[:100], Bounded(wide(edit), 0 if dtype == F16 else abs(wide(edit)) * 2**-8))

    single = fs.AdamW(start, backend=backend)
    single.load_state_dict({k: x for k, x in opt.state_dict().items() if k in single.state_dict()})
    for optimizer in (opt, single):
        optimizer.step(np.ones(200, dtype))
    assert_same_bits(opt.master_weights(), start)


@each_narrow_dtype
def test_swapping_an_average_in_and_out_loses_nothing(backend, dtype):
    (opt, p), (undisturbed, _) = trained(dtype, backend), trained(dtype, backend)
    kept = p.copy()
    p[...] = 0.5
    opt.master_weights(), opt.state_dict(), opt.step([None])
    p[...] = kept
    for optimizer in (opt, undisturbed):
        optimizer.step(np.ones(200, dtype))
    assert_same_bits(opt.master_weights(), undisturbed.master_weights())


@each_narrow_dtype
@pytest.mark.parametrize("weights_first", [True, False])
def test_weights_may_be_loaded_before_or_after_the_optimizer(tmp_path, dtype, weights_first):
    original, saved = trained(dtype)
    original.save(tmp_path / "state")
    resumed = fs.AdamW(p := np.full(200, 3, dtype))
    if weights_first:
        p[...] = saved
    resumed.load(tmp_path / "state")
    if not weights_first:
        assert (p == 3).all()
        p[...] = saved
    for opt in (original, resumed):
        opt.step(np.ones(200, dtype))
    assert_same_bits(resumed.master_weights(), original.master_weights())


@each_narrow_dtype
def test_weights_loaded_after_the_optimizer_was_made_are_its_masters(backend, dtype):
    opt = fs.AdamW(p := np.ones(200, dtype), backend=backend)
    p[...] = values(np.random.default_rng(0), 200, dtype, "any exponent")
    assert_same_bits(opt.master_weights(), p.astype(F32))


def test_a_float16_master_keeps_what_its_weight_cannot_show(backend):
    master = np.array([1 + 2**-20, 1e-9, -1e-9, 7e4], F32)
    opt = fs.AdamW(p := np.zeros(4, F16), backend=backend)
    opt.set_master_weights(master)
    assert_same_bits(p, np.array([1, 0, -0.0, np.inf], F16))
    assert_same_bits(opt.master_weights(), master)
