"""The checks can fail: planted faults are caught, and the bounds are a few roundings wide."""

from types import SimpleNamespace

import numpy as np
import pytest

from fusestep.testing import (
    exact,
)
from fusestep.testing._bounds import roundoff
from fusestep.testing._floats import F32, F64, WIDE
from support.problems import Problem, make_row
from support.snapshots import refused
from support.specification import check_step, expected_row

FAULTS = [
    "eps inside the root",
    "eps before the bias correction",
    "step off by one",
    "coupled decay",
    "decay after the update",
    "beta1 rounded to float16",
    "beta2 rounded to float32",
    "epsilon in the clip",
    "last element left out",
    "gradient overwritten",
]


def plain_step(problem, fault):
    """The step in NumPy, in the parameter's own precision."""
    (row,), (beta1, beta2), eps = problem.rows, problem.betas, problem.eps
    beta1 = float(np.float16(beta1)) if fault == "beta1 rounded to float16" else beta1
    beta2 = float(np.float32(beta2)) if fault == "beta2 rounded to float32" else beta2
    step, decay = row.step + (fault == "step off by one"), 1 - row.lr * row.weight_decay
    norm = float(np.linalg.norm(row.grad.astype(F64)))
    g = row.grad * min(1, problem.clip_global_norm / (norm + 1e-6 * (fault == "epsilon in the clip")))
    if fault == "coupled decay":
        g, decay = g + row.weight_decay * row.param, 1
    row.m[...] = beta1 * row.m + (1 - beta1) * g
    row.v[...] = beta2 * row.v + (1 - beta2) * g * g
    root = (1 - beta2**step) ** 0.5
    divisor = np.sqrt(row.v) + eps * (1 if fault == "eps before the bias correction" else root)
    if fault == "eps inside the root":
        divisor = np.sqrt(row.v + eps * root**2)
    update = row.lr * root / (1 - beta1**step) * row.m / divisor
    new = (row.param - update) * decay if fault == "decay after the update" else row.param * decay - update
    written = slice(-1 if fault == "last element left out" else None)
    row.param[written] = new[written]
    if fault == "gradient overwritten":
        row.grad[...] = g
    return SimpleNamespace(grad_norm=norm, skipped=False)


def typical_problem(dtype):
    """Early in training, with the default options, and weights and gradients of the usual sizes."""
    row = make_row(np.random.default_rng(0), (1000,), dtype, step=3, lr=float(np.float32(1e-3)))
    row.param *= 0.02
    row.grad *= 1e-3
    row.m *= 1e-4
    row.v *= 1e-9
    return Problem([row], clip_global_norm=0.02)


@pytest.mark.parametrize("dtype", WIDE, ids=str)
def test_an_independent_correct_step_passes(dtype):
    problem = typical_problem(dtype)
    after = problem.placed()
    check_step(problem, after, plain_step(after, None))


@pytest.mark.parametrize("dtype", WIDE, ids=str)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(dtype, fault):
    problem = typical_problem(dtype)
    after = problem.placed()
    result = plain_step(after, fault)
    with pytest.raises(AssertionError, match="elements are wrong"):
        check_step(problem, after, result)


@np.errstate(all="ignore")
def test_the_bounds_are_a_few_roundings_wide():
    problem = typical_problem(F32)
    (row,), u = problem.rows, roundoff(F32)
    expected = expected_row(problem, row, exact(1))
    terms = 0.9 * abs(row.m) + 0.1 * abs(row.grad)
    update = row.lr * (1 - 0.999**3) ** 0.5 / (1 - 0.9**3) * terms / np.sqrt(expected["v"].value)
    # The sums of the specification's docstring, with g's 4u put in, and one more for second-order terms.
    assert (expected["m"].error < 8 * u * terms).all()
    assert (expected["v"].error < 13 * u * expected["v"].value).all()
    assert (expected["weight"].error < u * (4 * abs(row.param) + 20 * update)).all()


def test_a_refusal_that_wrote_something_is_caught():
    x = np.zeros(2)
    with pytest.raises(AssertionError, match="written"), refused(ValueError, "late", unchanged=[x]):
        x[1] = 1
        raise ValueError("late")
