"""Norms, accumulation and the stand-alone clips against the specification."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fusestep as fs
from fusestep import testing
from fusestep.kernels import reference
from fusestep.kernels.reference import arithmetic_dtype
from fusestep.testing import (
    Arithmetic,
    Bounded,
    assert_guards_intact,
    assert_same_bits,
    assert_within,
    exact,
    place,
)
from fusestep.testing._floats import F32, F64, FLOATS, WIDE, wide
from support import strategies
from support.specification import bounded_factor, bounded_norm, scaled

INF, NAN = math.inf, math.nan


def placed(tensors, layouts):
    return [place(x, layouts[i % len(layouts)]) for i, x in enumerate(tensors)]


def norm_of(tensors):
    return bounded_norm([exact(x) for x in tensors])


@given(tensors=strategies.tensor_lists(), layouts=strategies.layout_lists, data=st.data())
def test_global_norm_meets_the_specification(backend, tensors, layouts, data):
    views = [data.draw(st.just(x) | strategies.broadcast(x)) for x in placed(tensors, layouts)]
    norm = fs.global_norm([None, *views], backend=backend)
    assert type(norm) is float
    assert_within(norm, norm_of(views))


@st.composite
def sums_and_terms(draw):
    total = draw(testing.tensors(st.sampled_from(WIDE)))
    term = testing.tensors(shape=total.shape, within=total.dtype)
    return total, draw(st.one_of(term, term.flatmap(strategies.broadcast), st.none()))


@given(
    pairs=st.lists(sums_and_terms(), max_size=4),
    layouts=strategies.layout_lists,
    scale=strategies.multipliers,
    overwrite=st.booleans(),
)
@np.errstate(all="ignore")
def test_accumulate_meets_the_specification(backend, pairs, layouts, scale, overwrite):
    sums = placed([total for total, _ in pairs], layouts)
    terms = [x if x is None or not x.flags.writeable else place(x, layouts[-1]) for _, x in pairs]
    norm = fs.accumulate(sums, terms, scale=scale, overwrite=overwrite, backend=backend)

    assert_within(norm, norm_of(sums), "norm")
    for actual, used, (total, term) in zip(sums, terms, pairs, strict=True):
        start, ops = np.zeros_like(total) if overwrite else total, Arithmetic(total.dtype)
        assert_guards_intact(actual)
        if term is None:
            assert_same_bits(actual, start)
            continue
        product = ops.multiply(ops.convert(exact(term)), exact(reference.round_scalar(scale, total.dtype)))
        assert_within(actual, ops.add(exact(start), product), "sum")
        assert_same_bits(used, term)


@given(tensors=strategies.tensor_lists(), layouts=strategies.layout_lists, c=strategies.norm_thresholds)
@np.errstate(all="ignore")
def test_clip_by_value_gives_the_rounded_specification(backend, tensors, layouts, c):
    clipped = placed(tensors, layouts)
    assert fs.clip_by_value_([*clipped, None], c, backend=backend) is None
    for actual, x in zip(clipped, tensors, strict=True):
        assert_same_bits(actual, reference.round_to(reference.clip_by_value(wide(x), c), x.dtype))
        assert_guards_intact(actual)


@np.errstate(all="ignore")
def assert_scaled(actual, x, norm, c):
    assert_guards_intact(actual)
    if norm.value + norm.error <= c:
        assert_same_bits(actual, x)
    elif math.isfinite(norm.value):
        clipped = scaled(Arithmetic(arithmetic_dtype(x.dtype)), exact(x), bounded_factor(norm, c))
        assert_within(actual, Arithmetic(x.dtype).convert(clipped))
    elif x.size and c != INF:
        assert np.isnan(wide(actual)).any()


@given(tensors=strategies.tensor_lists(), layouts=strategies.layout_lists, c=strategies.norm_thresholds)
def test_clip_by_norm_meets_the_specification(backend, tensors, layouts, c):
    clipped = placed(tensors, layouts)
    fs.clip_by_norm_([None, *clipped], c, backend=backend)
    for actual, x in zip(clipped, tensors, strict=True):
        assert_scaled(actual, x, norm_of([x]), c)


@given(tensors=strategies.tensor_lists(), layouts=strategies.layout_lists, c=strategies.norm_thresholds)
def test_clip_by_global_norm_meets_the_specification(backend, tensors, layouts, c):
    clipped, norm = placed(tensors, layouts), norm_of(tensors)
    assert_within(fs.clip_by_global_norm_([None, *clipped], c, backend=backend), norm)
    for actual, x in zip(clipped, tensors, strict=True):
        assert_scaled(actual, x, norm, c)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("clip", "first", "expected"),
    [
        (fs.clip_by_value_, [INF, -INF, 1], [[2.5, -2.5, 1], [2.5, 2.5]]),
        (fs.clip_by_value_, [NAN, -3, 1], [[NAN, -2.5, 1], [2.5, 2.5]]),
        (fs.clip_by_norm_, [0, 0, 0], [[0, 0, 0], [1.5, 2]]),
        (fs.clip_by_norm_, [INF, 3, 1], [[NAN, 0, 0], [1.5, 2]]),
        (fs.clip_by_norm_, [NAN, 3, 1], [[NAN] * 3, [1.5, 2]]),
        (fs.clip_by_global_norm_, [0, 0, 0], [[0, 0, 0], [1.5, 2]]),
        (fs.clip_by_global_norm_, [INF, 3, 1], [[NAN] * 3, [NAN] * 2]),
        (fs.clip_by_global_norm_, [NAN, 3, 1], [[NAN] * 3, [NAN] * 2]),
    ],
)
def test_clips_propagate_zeros_infinities_and_nan(backend, dtype, clip, first, expected):
    grads = [np.array(first, dtype), np.array([3, 4], dtype)]
    clip(grads, 2.5, backend=backend)
    for actual, wanted in zip(grads, expected, strict=True):
        assert_same_bits(actual, np.array(wanted, dtype))


@pytest.mark.parametrize("clip", [fs.clip_by_value_, fs.clip_by_norm_, fs.clip_by_global_norm_])
def test_a_threshold_of_none_clips_nothing(backend, clip):
    grad = np.array([3e30, -4, INF], F32)
    clip(grad, None, backend=backend)
    assert_same_bits(grad, np.array([3e30, -4, INF], F32))


@pytest.mark.parametrize("nothing", [[], {}, (), [None], [np.empty((0, 3), F32)]], ids=repr)
def test_no_elements_have_the_norm_zero(backend, nothing):
    assert fs.global_norm(nothing, backend=backend) == 0.0
    assert fs.clip_by_global_norm_(nothing, 1.0, backend=backend) == 0.0


def test_a_norm_keeps_absorbing_small_terms_over_a_hundred_million_elements():
    element, count = np.float32(1e-3), 10**8
    norm = fs.global_norm(np.broadcast_to(np.full(10**4, element), (10**4, 10**4)))
    expected = float(element) * math.sqrt(count)
    assert_within(norm, Bounded(expected, expected * count * np.finfo(F64).eps))
