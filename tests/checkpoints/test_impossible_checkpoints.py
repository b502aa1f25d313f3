"""Checkpoints that no optimizer wrote are refused cheaply, and the extremes that one can write load."""

import struct
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
import torch

import fusestep as fs
from fusestep.testing._floats import BF16, F32, F64
from fuzz import damage
from support.snapshots import refused, snapshot


def stepped(dtype=F32, grad=1.0, **options):
    opt = fs.AdamW(np.ones(40, dtype), amsgrad=True, **options)
    opt.step(np.full(40, grad, F32))
    return opt


def adamw(path):
    """Saves one. Returns what loads it again, and what a refusal must leave alone."""
    (opt := stepped()).save(path)
    return lambda: opt.load(path), opt


def adam_weight_decay(path):
    opt, variable = fs.AdamWeightDecay(), fs.Variable(np.ones(40, F32))
    opt.apply_gradients([(np.ones(40), variable)])
    opt.save(path, [variable])
    return lambda: opt.load(path, [variable]), [variable, opt.iterations, opt.get_slot(variable, "m")]


def assert_refused_without_allocating(load, unchanged, fragment):
    tracemalloc.start()
    try:
        with refused(ValueError, fragment, unchanged=unchanged):
            load()
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("save", "key"),
    [
        (adamw, "m/0"),
        (adamw, "format_version"),
        (adam_weight_decay, "v/0"),
        (adam_weight_decay, "iterations"),
    ],
)
@pytest.mark.parametrize("is_that_long", [False, True])
def test_an_entry_that_claims_a_huge_size_is_not_allocated(tmp_path, save, key, is_that_long):
    load, unchanged = save(path := tmp_path / "state")
    header, data = damage.split(path.read_bytes())
    growth = damage.inflate(header, key, 2**30 if is_that_long else 2**60)
    with path.open("wb") as file:  # sparse, so that it takes no space
        file.truncate(file.write(damage.join(header, data)) + growth * is_that_long)
    assert_refused_without_allocating(load, unchanged, repr(key) if is_that_long else "truncated")


@pytest.mark.parametrize("save", [adamw, adam_weight_decay])
@pytest.mark.parametrize("length", [10**8 - 1, 2**40, 2**64 - 1])
def test_a_header_that_claims_a_huge_length_is_not_allocated(tmp_path, save, length):
    load, unchanged = save(path := tmp_path / "state")
    path.write_bytes(struct.pack("<Q", length) + path.read_bytes()[8:])
    assert_refused_without_allocating(load, unchanged, "truncated")


def test_a_checkpoint_of_a_hundred_thousand_tensors_loads(tmp_path):
    grads = np.arange(100_000, dtype=F32).reshape(-1, 1)
    opt = fs.AdamW(list(params := np.zeros_like(grads)))
    opt.step(list(grads))
    opt.save(tmp_path / "state")
    first = params.copy()
    opt.step(list(-grads))
    second, params[...] = params.copy(), first
    opt.load(tmp_path / "state")
    opt.step(list(-grads))
    assert (params.tobytes(), opt.steps) == (second.tobytes(), 2)


@pytest.mark.parametrize("version", ["9" * 5000, "\N{ARABIC-INDIC DIGIT ONE}"], ids=["endless", "not ASCII"])
def test_a_version_that_is_no_number_is_foreign(tmp_path, version):
    load, opt = adamw(path := tmp_path / "state")
    header, data = damage.split(path.read_bytes())
    header["__metadata__"]["format_version"] = version
    path.write_bytes(damage.join(header, data))
    with refused(ValueError, "not the checkpoint of", unchanged=opt):
        load()


def test_a_negative_number_of_iterations_is_refused(tmp_path):
    load, unchanged = adam_weight_decay(path := tmp_path / "state")
    entries = safetensors.numpy.load_file(path) | {"iterations": np.int64(-1)}
    path.write_bytes(damage.join(*damage.lay_out(entries, "fusestep.AdamWeightDecay")))
    with refused(ValueError, "'iterations' is not a count", unchanged=unchanged):
        load()


@pytest.mark.parametrize(
    ("entry", "fragment"),
    [(np.ma.masked_all(40, F32), "masked"), (torch.ones(40, requires_grad=True), "not an array")],
)
def test_an_entry_that_is_more_than_its_values_is_refused(entry, fragment):
    opt = stepped()
    with refused(ValueError, "'m/0'", fragment, unchanged=opt):
        opt.load_state_dict(opt.state_dict() | {"m/0": entry})


def with_last_block(kind, code, scale):
    state = stepped(moment_bits=8).state_dict()
    state[f"{kind}/0"][32:], state[f"{kind}_scales/0"][1] = code, scale
    return state


@pytest.mark.parametrize("moment_bits", [8, None])
@pytest.mark.parametrize(
    ("kind", "code", "scale", "fragment"),
    [
        ("m", 1, 255, "scale 255"),
        ("m", 0, 240, "above 239"),
        ("v", 1, 224, "above 223"),
        ("v_max", 1, 224, "above 223"),
        ("m", -128, 0, "-128"),
        ("m", 121, 239, "past infinity"),
        ("m", -121, 239, "past infinity"),
        ("v", 249, 223, "past infinity"),
    ],
)
def test_codes_and_scales_that_no_step_writes_are_refused(moment_bits, kind, code, scale, fragment):
    opt = stepped(moment_bits=moment_bits)
    with refused(ValueError, f"'{kind}/0'", fragment, unchanged=opt):
        opt.load_state_dict(with_last_block(kind, code, scale))


@pytest.mark.parametrize(
    ("kind", "code", "scale", "value"),
    [
        ("m", -120, 239, -np.inf),
        ("m", 127, 238, 1.875 * 2.0**127),
        ("v", 248, 223, np.inf),
        ("v", 255, 222, 1.875 * 2.0**127),
    ],
)
def test_the_largest_codes_and_scales_load(kind, code, scale, value):
    (opt := stepped()).load_state_dict(with_last_block(kind, code, scale))
    assert opt.moments()[kind == "v"][32:].tolist() == [value] * 8


@pytest.mark.parametrize(("dtype", "moment_bits"), [(F32, None), (F64, None), (BF16, 16)])
@pytest.mark.parametrize("key", ["v/0", "v_max/0"])
@pytest.mark.parametrize("value", [-1e-30, -0.0])
def test_a_negative_second_moment_is_refused(dtype, moment_bits, key, value):
    state = (opt := stepped(dtype, moment_bits=moment_bits)).state_dict()
    moment = state[key].view(dtype)
    moment[0] = -np.nan
    opt.load_state_dict(state)
    moment[-1] = value
    with refused(ValueError, repr(key), "negative", unchanged=opt):
        opt.load_state_dict(state)


@pytest.mark.parametrize("moment_bits", [None, 16, 8])
@pytest.mark.parametrize("grad", [3e38, -np.inf, np.nan, -np.nan])
def test_what_a_ruinous_gradient_leaves_still_loads(moment_bits, grad):
    ruined, opt = stepped(grad=grad, moment_bits=moment_bits), stepped(moment_bits=moment_bits)
    opt.load_state_dict(ruined.state_dict())
    assert snapshot(opt) == snapshot(ruined)


def test_a_total_at_the_end_of_int64_stops_and_does_not_wrap():
    (opt := stepped()).load_state_dict(opt.state_dict() | {"steps": np.int64(2**63 - 2)})
    opt.step(np.ones(40))
    with refused(ValueError, "out of range", unchanged=opt):
        opt.step(np.ones(40))
