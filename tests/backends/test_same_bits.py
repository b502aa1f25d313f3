"""A result does not depend on the instruction set, the threads, the layout or the kind of array."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fusestep as fs
from fusestep import testing
from fusestep.testing import Layout, assert_same_bits, assert_within_ulps, place
from fusestep.testing._floats import BF16, F16, F32, F64, FLOATS, values
from fusestep.testing._layouts import NAMED
from support import backends, strategies
from support.problems import Problem, assert_same_problem, make_row, run_function, run_optimizer
from support.producers import PRODUCERS


def stepped(problem, layouts=(NAMED["dense"],), run=run_function, backend=None):
    copy = problem.placed(layouts)
    return copy, run(copy, backend)


def assert_same_outcome(actual, expected):
    assert_same_problem(actual[0], expected[0])
    assert repr(actual[1]) == repr(expected[1])


@pytest.mark.parametrize("run", [run_function, run_optimizer])
@given(layouts=strategies.layout_lists, data=st.data())
def test_every_instruction_set_and_numba_step_to_the_same_bits(run, layouts, data):
    problem = data.draw(strategies.problems(for_optimizer=run is run_optimizer))
    expected = stepped(problem, layouts, run)
    for target in backends.COMPILED:
        with target.selected() as backend:
            assert_same_outcome(stepped(problem, layouts, run, backend), expected)


def other_functions(tensors, layout=NAMED["dense"], convert=lambda x: x, backend=None):
    """Every output of the functions besides the step."""
    outputs = [fs.global_norm([convert(place(x, layout)) for x in tensors], backend=backend)]
    for dtype in (F32, F64):
        sums = [place(np.ones(x.shape, dtype), layout) for x in tensors]
        terms = [convert(place(x, layout)) for x in tensors]
        outputs += [fs.accumulate([*map(convert, sums)], terms, scale=0.3, backend=backend), *sums]
    for clip in (fs.clip_by_value_, fs.clip_by_norm_, fs.clip_by_global_norm_):
        clipped = [place(x, layout) for x in tensors]
        clip([*map(convert, clipped)], 0.7, backend=backend)
        outputs += clipped
    return outputs


def assert_all_same(actual, expected):
    for index, (x, y) in enumerate(zip(actual, expected, strict=True)):
        assert_same_bits(x, y, f"output {index}")


@given(tensors=strategies.tensor_lists(), layout=testing.layouts())
def test_every_instruction_set_and_numba_measure_accumulate_and_clip_to_the_same_bits(tensors, layout):
    expected = other_functions(tensors, layout)
    for target in backends.COMPILED:
        with target.selected() as backend:
            assert_all_same(other_functions(tensors, layout, backend=backend), expected)


@pytest.mark.parametrize("layout", ["dense", "padded rows"])
def test_any_thread_count_gives_the_same_bits(compiled_backend, layout):
    rng, layout = np.random.default_rng(0), NAMED[layout]
    shapes = {F32: (401, 1021), BF16: (2**17 + 3,), F64: (70_001,)}
    rows = [make_row(rng, shape, dtype) for dtype, shape in shapes.items()]
    problem = Problem(rows + [make_row(rng, (n,)) for n in range(40)], clip_global_norm=1.0)
    with backends.threads(1):
        expected = stepped(problem, [layout]), other_functions(problem.column("grad"), layout)
    for count in (2, 3, 16):
        with backends.threads(count):
            assert_same_outcome(stepped(problem, [layout], backend=compiled_backend), expected[0])
            outputs = other_functions(problem.column("grad"), layout, backend=compiled_backend)
            assert_all_same(outputs, expected[1])


@given(problem=strategies.problems(), layouts=strategies.layout_lists)
def test_for_one_clip_factor_any_strides_give_the_same_bits(compiled_backend, problem, layouts):
    if problem.known_norm is None:
        problem.clip_global_norm = problem.clip_tensor_norm = None
    assert_same_outcome(stepped(problem, layouts, backend=compiled_backend), stepped(problem))


@given(problem=strategies.problems(), offsets=st.lists(st.integers(0, 63), min_size=1, max_size=7))
def test_any_alignment_gives_the_same_bits_norms_included(compiled_backend, problem, offsets):
    layouts = [Layout(misalignment=offset) for offset in offsets]
    assert_same_outcome(stepped(problem, layouts, backend=compiled_backend), stepped(problem))


@given(tensors=strategies.tensor_lists(finite=True), layout=testing.layouts())
@np.errstate(all="ignore")
def test_norms_agree_within_a_float32_ulp_across_strides_orders_and_back_ends(backend, tensors, layout):
    other = fs.global_norm([place(x, layout) for x in reversed(tensors)], backend=backend)
    assert_within_ulps(np.float32(other), np.float32(fs.global_norm(tensors)), 1)


@pytest.mark.parametrize("producer", PRODUCERS)
@given(problem=strategies.problems(), rotation=st.integers(0, 1), step=st.integers(1, 2))
def test_any_kind_of_array_gives_the_same_bits(producer, problem, rotation, step):
    layout, convert = Layout(rotation, (step,)), PRODUCERS[producer]
    shared = problem.placed([layout])
    assert_same_outcome((shared, run_function(shared.map(convert))), stepped(problem, [layout]))
    weights = problem.column("param")
    assert_all_same(other_functions(weights, layout, convert), other_functions(weights, layout))


@given(problem=strategies.problems(for_optimizer=True))
def test_the_optimizer_and_the_function_give_the_same_bits(problem):
    problem.rows = [row for row in problem.rows if row.param.dtype != F16] or [
        make_row(np.random.default_rng(0), (5,))
    ]
    assert_same_outcome(stepped(problem, run=run_optimizer), stepped(problem))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_rate_and_multiplier_are_rounded_to_float32_except_for_float64(backend, dtype):
    problem = Problem([make_row(np.random.default_rng(0), (999,), dtype, lr=0.7)], grad_multiplier=1 / 3)
    rounded = dataclasses.replace(problem.placed(), grad_multiplier=float(np.float32(1 / 3)))
    rounded.rows[0].lr = float(np.float32(0.7))
    first, second = (stepped(p, run=run_optimizer, backend=backend)[0] for p in (problem, rounded))
    same = [np.array_equal(x, second.labelled_arrays()[key]) for key, x in first.labelled_arrays().items()]
    assert all(same) == (dtype != F64)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_a_kernel_is_the_formula_in_ieee_arithmetic_with_no_fused_multiply_add(compiled_backend, dtype):
    row, real = make_row(np.random.default_rng(0), (999,), dtype, step=2, lr=0.25), dtype.type
    actual = stepped(Problem([row]), backend=compiled_backend)[0].rows[0]
    m = real(0.9) * row.m + real(1 - 0.9) * row.grad
    v = real(0.999) * row.v + (real(1 - 0.999) * row.grad) * row.grad
    root = math.sqrt(1 - 0.999 * 0.999)
    update = real(0.25 * root / (1 - 0.9 * 0.9)) * m / (np.sqrt(v) + real(1e-8 * root))
    assert_all_same([actual.m, actual.v, actual.param], [m, v, row.param * real(1 - 0.25 * 0.01) - update])


def test_a_caller_that_flushes_subnormals_gets_the_same_bits_and_keeps_its_mode(compiled_backend):
    subnormal = np.full(1, 1e-40, F32)
    x = values(np.random.default_rng(0), 2**18, F32) * subnormal
    expected = other_functions([x])
    with backends.threads(2):
        assert torch.set_flush_denormal(True)
        try:
            actual, product = other_functions([x], backend=compiled_backend), subnormal * np.float32(0.5)
        finally:
            torch.set_flush_denormal(False)
    assert product[0] == 0
    assert_all_same(actual, expected)
