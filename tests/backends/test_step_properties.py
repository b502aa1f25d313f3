"""Every output of a step against the specification, over dtypes, options, layouts and awkward values."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fusestep.testing._floats import BF16, F16, F32, F64, FLOATS
from fusestep.testing._layouts import NAMED
from support import strategies
from support.problems import Problem, assert_all_guards_intact, make_row, run_function, run_optimizer
from support.specification import check_step

twice_the_examples = settings(max_examples=2 * settings().max_examples)


@twice_the_examples
@given(problem=strategies.problems(), layouts=strategies.layout_lists)
def test_adamw_update_meets_the_specification(backend, problem, layouts):
    stepped = problem.placed(layouts)
    check_step(problem, stepped, run_function(stepped, backend))
    assert_all_guards_intact(stepped)


@twice_the_examples
@given(problem=strategies.problems(for_optimizer=True), layouts=strategies.layout_lists)
def test_the_optimizer_meets_the_specification(backend, problem, layouts):
    stepped = problem.placed(layouts)
    result = run_optimizer(stepped, backend)
    check_step(problem, stepped, result)
    assert_all_guards_intact(stepped)
    taken = [row.grad is not None and not result.skipped for row in problem.rows]
    assert np.subtract(stepped.column("step"), problem.column("step")).tolist() == taken


@given(problem=strategies.problems(), layouts=strategies.layout_lists, data=st.data())
def test_broadcast_gradients_meet_the_specification(backend, problem, layouts, data):
    problem.zero_grads = False
    stepped = problem.placed(layouts)
    for before, after in zip(problem.rows, stepped.rows, strict=True):
        if after.grad is not None:
            after.grad = data.draw(strategies.broadcast(after.grad))
            before.grad = after.grad.copy()
    check_step(problem, stepped, run_function(stepped, backend))


@pytest.mark.parametrize("clip", ["clip_value", "clip_tensor_norm", "clip_global_norm"])
def test_any_parameter_dtype_takes_any_gradient_dtype_with_scaling_and_clipping(backend, clip):
    rng = np.random.default_rng(0)
    rows = [make_row(rng, (7, 19), dtype, grad_dtype) for dtype in FLOATS for grad_dtype in FLOATS]
    problem = Problem(rows, grad_multiplier=1 / 3, **{clip: 0.25})
    stepped = problem.placed()
    check_step(problem, stepped, run_optimizer(stepped, backend))


@pytest.mark.parametrize("layouts", [["dense"], ["padded rows"], ["transposed", "reversed", "misaligned"]])
def test_tensors_of_several_chunks_meet_the_specification(compiled_backend, layouts):
    rng = np.random.default_rng(1)
    rows = [
        make_row(rng, (131, 1031), F32, cast_to=F16),
        make_row(rng, (2**16 + 1,), BF16),
        make_row(rng, (3, 151, 149), F64),
    ]
    problem = Problem(rows, clip_global_norm=1.0, zero_grads=True)
    stepped = problem.placed([NAMED[name] for name in layouts])
    check_step(problem, stepped, run_function(stepped, compiled_backend))
    assert_all_guards_intact(stepped)
