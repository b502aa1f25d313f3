"""Checkpoints keep the compact form, and load at any precision."""

import itertools
import tracemalloc

import numpy as np
import pytest

import fusestep as fs
from fusestep.testing import assert_same_bits
from fusestep.testing._floats import BF16, F32, F64, values, wide
from support.compact import contents, keywords
from support.snapshots import refused

BITS = [(32, 32), (24, 16), (24, 8), (16, 8)]


def new_params():
    rng = np.random.default_rng(0)
    return [values(rng, (50, 7), BF16).T, values(rng, 33, F32), values(rng, (), BF16), values(rng, 0, BF16)]


def train(opt, params, steps):
    for step in steps:
        rng = np.random.default_rng(step)
        opt.step([np.array(rng.uniform(0.1, 1, p.shape) * rng.choice([-1, 1], p.shape), F32) for p in params])
    return opt


def trained(bits, steps=2, **options):
    params = new_params()
    return train(
        fs.AdamW(params, amsgrad=True, seed=7, **keywords(*bits), **options), params, range(steps)
    ), params


@pytest.mark.parametrize("bits", BITS[1:], ids=str)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(bits, tmp_path):
    opt, params = trained(bits)
    opt.save(tmp_path / "state")
    copies = [param.copy() for param in params]
    resumed = fs.AdamW(copies, amsgrad=True, **keywords(*bits))  # the seed comes from the file
    resumed.load(tmp_path / "state")
    assert contents(train(resumed, copies, range(2, 4)), copies) == contents(*trained(bits, 4))


@pytest.mark.parametrize(("saved_bits", "bits"), list(itertools.permutations(BITS, 2)), ids=str)
def test_a_state_loads_at_another_precision(backend, saved_bits, bits, tmp_path):
    source, params = trained(saved_bits)
    source.save(tmp_path / "state")
    blank = [np.zeros_like(param) for param in params]
    opt = fs.AdamW(blank, amsgrad=True, **keywords(*bits), backend=backend)
    size = opt.state_nbytes
    opt.load(tmp_path / "state")
    assert (opt.state_nbytes, opt.steps) == (size, 2)
    for param, saved in zip(blank, params, strict=True):
        param[...] = saved  # after the state, which therefore cannot have used them

    # A residual's low byte is cut off. All else is rounded to nearest.
    master_error = {24: 2**-15, 16: 2**-8}[bits[0]] if bits[0] < saved_bits[0] else 0
    moment_error = {16: 2**-8, 8: 2**-4}[bits[1]] if bits[1] < saved_bits[1] else 0
    for ours, theirs in zip(opt.master_weights(), source.master_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=master_error, atol=0)
    for ours, theirs in zip(*(itertools.chain(*each.moments()) for each in (opt, source)), strict=True):
        lost = (bits[1] == 8) * 2**-14 * np.max(abs(theirs), initial=0)  # an m that is tiny for its block
        assert np.all(abs(wide(ours) - theirs) <= np.maximum(moment_error * abs(theirs), lost))
    train(opt, blank, [2])


def test_widening_and_narrowing_again_changes_nothing(backend):
    opt, params = trained((24, 8))
    before, full = contents(opt, params), fs.AdamW(params, amsgrad=True, backend=backend)
    full.load_state_dict(opt.state_dict())
    narrow = fs.AdamW(params, amsgrad=True, **keywords(24, 8), backend=backend)
    narrow.load_state_dict(full.state_dict())
    assert contents(narrow, params) == before


def test_a_pending_sum_survives_a_change_of_precision():
    opt, params = trained((24, 8))
    opt.accumulate([np.ones(param.shape, F32) for param in params])
    other = fs.AdamW(params, amsgrad=True, moment_bits=16)
    other.load_state_dict(opt.state_dict())
    assert other.accumulated == 1
    assert_same_bits(other.state_dict()["sum/0"], np.ones(params[0].shape, F32))


@pytest.mark.parametrize("saved_bits", [(24, 8), (32, 32)], ids=str)
def test_saving_and_loading_make_no_float32_copy(saved_bits, tmp_path):
    params, elements = [np.ones(2**17, BF16) for _ in range(16)], 2**21
    source, opt = (fs.AdamW(params, **keywords(*bits)) for bits in (saved_bits, (24, 8)))
    source.save(tmp_path / "state")
    opt.load(tmp_path / "state")
    peaks = []
    for work in (opt.load, opt.save):
        tracemalloc.start()
        work(tmp_path / "state")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # Loading makes a new state. Any one part of that, as float32, would be 4 bytes an element more.
    assert peaks[0] - opt.state_nbytes < elements and peaks[1] < 4 * elements
    assert (tmp_path / "state").stat().st_size < 3.2 * elements


@pytest.mark.parametrize(
    ("change", "fragment"),
    [
        ({"m_scales/0": None}, "m_scales/0"),
        ({"v_scales/0": np.zeros(3, np.uint8)}, "v_scales/0"),
        ({"m/0": np.zeros((7, 50), np.uint8)}, "m/0"),
        ({"moment_bits": None}, "unknown"),
        ({"moment_bits": np.array(4)}, "moment_bits"),
        ({"master_bits": None}, "residual/0"),
    ],
)
def test_an_inconsistent_state_is_refused(change, fragment):
    opt, _ = trained((24, 8))
    state = {key: value for key, value in (opt.state_dict() | change).items() if value is not None}
    with refused(ValueError, fragment, unchanged=opt):
        opt.load_state_dict(state)


def test_float64_parameters_refuse_a_compact_state():
    opt = fs.AdamW(np.ones(3, F64))
    with refused(ValueError, "float64", unchanged=opt):
        opt.load_state_dict(fs.AdamW(np.ones(3, F32), moment_bits=8).state_dict())
