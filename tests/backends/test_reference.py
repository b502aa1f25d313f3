"""The specification itself, anchored to values worked by hand and to PyTorch in float64."""

import math

import numpy as np
import pytest
import torch

import fusestep as fs
from fusestep.kernels import reference
from fusestep.kernels.tables import Group
from fusestep.testing import Bounded, assert_same_bits, assert_within
from fusestep.testing._bounds import gamma
from fusestep.testing._floats import BF16, F16, F32, F64, bits, values
from support.problems import Problem, make_row, run_function
from support.specification import check_step


def test_each_stage_gives_the_values_worked_by_hand():
    # Chosen so that every operation is exact.
    group, one = Group(beta1=0.5, beta2=0.75, eps=1.0, weight_decay=0.5), np.ones(1)
    assert reference.global_norm([3 * one, np.array([[4.0], [12.0]])]) == 13
    assert reference.clip_by_value(np.array([-3.0, 1, 3]), 2).tolist() == [-2, 1, 2]
    assert [reference.clip_factor(norm, 2) for norm in (0, 2, 8)] == [1, 1, 0.25]
    assert reference.first_moment(2 * one, 6 * one, group) == 4
    assert reference.second_moment(4 * one, 6 * one, group) == 12
    # sqrt(1 - beta2) = 1 - beta1 = 0.5, so the step size is lr; the decay is 0.75.
    assert reference.new_weight(8 * one, 4 * one, 2.25 * one, 1, 0.5, group) == 6 - 0.5 * 4 / (1.5 + 0.5)
    keras = group._replace(keras_eps=True)
    assert reference.new_weight(8 * one, 4 * one, 9 * one, 1, 0.5, keras) == 6 - 0.5 * 4 / (3 + 1)


@pytest.mark.parametrize(
    ("master", "weight", "residual"),
    [
        (0x3F800001, 0x3F80, 1),
        (0x3F807FFF, 0x3F80, 32767),
        (0x3F808000, 0x3F81, -32768),
        (0xBF808000, 0xBF81, -32768),
        (0x3F80FFFF, 0x3F81, -1),
    ],
)
def test_a_master_splits_into_the_halves_worked_by_hand(master, weight, residual):
    value = np.array([master], np.uint32).view(F32)
    high, low = reference.split_master(value.astype(F64), BF16)
    assert (bits(high)[0], low[0]) == (weight, residual)
    assert reference.join_master(high, low) == value


@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
@np.errstate(all="ignore")
def test_rounding_is_that_of_numpy(dtype):
    x = values(np.random.default_rng(0), 10**5, F64, "any exponent", within=dtype) * 3
    assert_same_bits(reference.round_to(x, dtype), x.astype(dtype))


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("step", [1, 2, 10, 1000])
def test_a_step_is_that_of_pytorch_in_float64(amsgrad, step):
    lr, (beta1, beta2), eps = 0.1, (0.9, 0.999), 1e-3
    row = make_row(np.random.default_rng(step), (500,), F64, amsgrad=amsgrad, step=step, lr=lr)
    param = torch.tensor(row.param)
    param.grad = torch.tensor(row.grad)
    peer = torch.optim.AdamW([param], lr, (beta1, beta2), eps, row.weight_decay, amsgrad)
    names = {"m": "exp_avg", "v": "exp_avg_sq"} | ({"v_max": "max_exp_avg_sq"} if amsgrad else {})
    state = peer.state[param] = {theirs: torch.tensor(getattr(row, ours)) for ours, theirs in names.items()}
    state["step"] = torch.tensor(step - 1.0)
    peer.step()

    problem = Problem([row], eps=eps).placed()
    run_function(problem, "reference")
    ours = problem.rows[0]
    # Each side rounds a term of a moment at most 4 times, and the update at most 12 more.
    terms = beta1 * abs(row.m) + (1 - beta1) * abs(row.grad)
    assert_within(state["exp_avg"].numpy(), Bounded(ours.m, gamma(8) * terms))
    for name in names.keys() - {"m"}:
        assert_within(
            state[names[name]].numpy(), Bounded(getattr(ours, name), gamma(8) * getattr(ours, name))
        )
    largest_update = lr / (1 - beta1**step) * terms * math.sqrt(1 - beta2**step) / np.sqrt(ours.v)
    error = gamma(6) * abs(row.param) + gamma(32) * largest_update
    assert_within(param.numpy(), Bounded(ours.param, error))


@pytest.mark.parametrize("shape", [(), (5, 7), (2, 3, 4)])
@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_a_first_step_of_ones_moves_every_element_by_the_rate(backend, shape, dtype):
    p, g, m, v = (np.full(shape, x, dtype) for x in (1, 1, 0, 0))
    fs.adamw_update(p, g, m, v, step=1, weight_decay=0, backend=backend)
    for actual, value in ((p, 1 - 1e-3 / (1 + 1e-8)), (m, 1 - 0.9), (v, 1 - 0.999)):
        assert_within(actual, Bounded(np.full(shape, value), gamma(3, dtype) * value))


def test_the_defaults_are_the_documented_ones():
    problem = Problem([make_row(np.random.default_rng(0), (99,), F64, flavours={"state": "tiny"})])
    after = problem.placed()
    row = after.rows[0]
    check_step(problem, after, fs.adamw_update(row.param, row.grad, row.m, row.v, step=1))

    fresh, by_optimizer = problem.placed().rows[0], problem.rows[0].param.copy()
    fs.adamw_update(fresh.param, fresh.grad, np.zeros(99), np.zeros(99), step=1)
    fs.AdamW(by_optimizer).step(fresh.grad)
    assert_same_bits(by_optimizer, fresh.param)
