"""Casts round once, to nearest even, and keep subnormals, infinities and NaN."""

import numpy as np
import pytest
import torch
from hypothesis import given

import fusestep as fs
from fusestep import testing
from fusestep.kernels import reference
from fusestep.testing import assert_guards_intact, assert_same_bits, place
from fusestep.testing._floats import (
    BF16,
    F16,
    F32,
    F64,
    FLOATS,
    NARROW,
    WIDE,
    bits,
    every_pattern,
    values,
    wide,
)
from support import strategies
from support.producers import as_torch


@np.errstate(all="ignore")
def rounded(x, dtype):
    return reference.round_to(wide(x), dtype)


@given(x=testing.tensors(), dtype=strategies.dtypes, source=testing.layouts(), target=testing.layouts())
def test_cast_gives_the_specification_in_any_layout(backend, x, dtype, source, target):
    out = place(np.ones(x.shape, dtype), target)
    assert fs.cast(place(x, source), dtype, out=out, backend=backend) is out
    assert_same_bits(out, rounded(x, dtype))
    assert_guards_intact(out)
    assert_same_bits(fs.cast(place(x, source), dtype, backend=backend), out)


@pytest.mark.parametrize("target", FLOATS, ids=str)
@pytest.mark.parametrize("source", NARROW, ids=str)
@np.errstate(all="ignore")
def test_every_16_bit_pattern_is_cast_as_numpy_casts_it(backend, source, target):
    x = every_pattern(source)
    # Widening to float32 is exact, so this rounds once.
    assert_same_bits(fs.cast(x, target, backend=backend), x.astype(F32).astype(target))


@pytest.mark.parametrize("target", NARROW, ids=str)
@pytest.mark.parametrize("source", WIDE, ids=str)
@pytest.mark.parametrize("sign", [1, -1])
def test_every_midpoint_ties_to_even_and_its_neighbours_do_not(backend, source, target, sign):
    patterns = every_pattern(target)[: int(bits(np.array(np.inf, target))) + 1]
    below, above, ladder = patterns[:-1], patterns[1:], wide(patterns)
    # Infinity stands where the next finite value would.
    ladder[-1] = 2 * ladder[-2] - ladder[-3]
    midpoints = ((ladder[:-1] + ladder[1:]) / 2).astype(source)
    cases = [
        (wide(below).astype(source), below),
        (np.nextafter(midpoints, source.type(0)), below),
        (midpoints, np.where(bits(below) % 2, above, below)),
        (np.nextafter(midpoints, source.type(np.inf)), above),
    ]
    for x, expected in cases:
        assert_same_bits(fs.cast(sign * x, target, backend=backend), expected if sign > 0 else -expected)


@pytest.mark.parametrize("target", FLOATS, ids=str)
def test_a_nan_with_only_low_payload_bits_stays_nan(backend, target):
    singles = np.array([0x7F800001, 0xFF800001, 0x7FFFFFFF, 0xFFFFFFFF], np.uint32).view(F32)
    doubles = np.array([0x7FF0000000000001, 2**64 - 1], np.uint64).view(F64)
    for x in (singles, doubles):
        assert np.isnan(wide(fs.cast(x, target, backend=backend))).all()


@pytest.mark.parametrize(("source", "target"), [(F32, BF16), (F16, F32)], ids=str)
@pytest.mark.parametrize("offset", [0, 1])
def test_outputs_larger_than_the_caches_are_cast_whole(compiled_backend, source, target, offset):
    block, rows = values(np.random.default_rng(0), 4099, source), 4099
    out = np.zeros(rows * block.size + 2, target)
    body = out[offset : offset - 2].reshape(rows, -1)
    fs.cast(np.tile(block, (rows, 1)), target, out=body, backend=compiled_backend)
    assert (bits(body) == bits(rounded(block, target))).all()
    assert not bits(out[:offset]).any() and not bits(out[offset - 2 :]).any()


@pytest.mark.parametrize("dtype", [BF16, BF16.type, "bfloat16", torch.bfloat16], ids=repr)
def test_a_dtype_may_be_spelt_in_any_usual_way(dtype):
    assert_same_bits(fs.cast(np.array([1.5], F32), dtype), np.array([1.5], BF16))


def test_a_cast_to_the_same_dtype_is_a_writable_copy():
    x = np.broadcast_to(np.float32(2), (3, 4))
    copy = fs.cast(x, F32)
    copy[0, 0] = 5
    assert copy.sum() == 27 and x.sum() == 24


def test_tensors_are_cast_as_pytorch_casts_them():
    x, out = as_torch(values(np.random.default_rng(0), 999, F32, "any exponent")), torch.empty(999).bfloat16()
    assert fs.cast(x, torch.bfloat16, out=out) is out
    assert torch.equal(out, x.bfloat16())
