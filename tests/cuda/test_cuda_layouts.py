"""Generated steps, in any dtype and layout."""

import pytest
from hypothesis import given, settings

from support import gpus, mirrored_cuda, strategies
from support.problems import assert_same_problem, run_optimizer


@settings(max_examples=40)
@given(problem=strategies.problems(for_optimizer=True), layouts=strategies.layout_lists)
@pytest.mark.parametrize("name", ["emulated-cupy", pytest.param("gpu-cupy", marks=gpus.needs_gpu)])
def test_for_one_clip_factor_any_step_has_the_cpu_s_bits(name, problem, layouts):
    if problem.known_norm is None:
        problem.clip_global_norm = problem.clip_tensor_norm = None
    actual, expected = problem.placed(layouts), problem.placed(layouts)
    with gpus.opened(name), mirrored_cuda.in_place_of_c():
        result = run_optimizer(actual, None)
    assert repr(result) == repr(run_optimizer(expected, None))
    assert_same_problem(actual, expected)
