"""Faults reported against similar optimizers, with inputs whose results can be worked out on paper."""

import math

import pytest
import torch

from fusestep.testing._bounds import gamma
from fusestep.testing._floats import F32
from fusestep.torch import AdamW
from pytorch.oracle import (
    checked_step,
    contents,
    each_dtype,
    full_weight,
    give_gradients,
    ones,
    parameters,
)


def plain(params, **options):
    return AdamW(params, **{"weight_decay": 0} | options)


def near(value, steps=1):
    """For a weight of at most 1. A step rounds it three times; all else is relative to the small update."""
    return pytest.approx(value, rel=0, abs=gamma(4 * steps, F32))


@each_dtype
def test_every_element_of_every_shape_is_updated(dtype):
    params = [ones(shape, dtype) for shape in [(), (0,), (5, 7), (3, 0), (2, 3, 4)]]
    (opt := plain(params)).step()
    assert [x for param in params for x in full_weight(opt, param).flatten().tolist()] == near([0.999] * 60)


@each_dtype
def test_parameters_packed_into_one_buffer_leave_the_gaps_alone(dtype):
    buffer = torch.full((1100,), 2, dtype=dtype)
    params = [buffer[1:4], buffer[4:1029], buffer[1030:1044:2], buffer[1050:1062].view(3, 4).t()]
    twins = [param.clone(memory_format=torch.contiguous_format) for param in params]
    for each in (params, twins):
        give_gradients(each)
        plain(each, lr=0.5).step()
    assert contents(params) == contents(twins)
    assert (buffer != 2).sum() == sum(param.numel() for param in params)


@pytest.mark.parametrize(
    ("values", "dtype"), [([60000, 60000], torch.float16), ([3e19, 4e19], torch.float32)], ids=str
)
def test_gradients_whose_squares_overflow_are_clipped_and_not_skipped(values, dtype):
    opt = plain([param := ones((2,), dtype)], clip_global_norm=1)
    param.grad = torch.tensor(values, dtype=dtype)
    checked_step(opt)
    assert opt.last_step.grad_norm == pytest.approx(math.hypot(*values), rel=gamma(1, F32))


def test_the_norm_of_many_small_values_is_not_too_small():
    opt = plain([param := ones((2**22,))], clip_global_norm=1)
    param.grad.fill_(1e-3)
    opt.step()
    assert opt.last_step.grad_norm == pytest.approx(2**11 * param.grad[0].item(), rel=gamma(2**22))


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
@pytest.mark.parametrize("guard", [{"skip_nonfinite": True}, {"clip_global_norm": 9}], ids=str)
def test_one_bad_value_in_the_last_group_skips_all_and_is_not_counted(guard, bad):
    first, last = ones(), ones(dtype=torch.bfloat16)
    opt, history = plain([{"params": [first]}, {"params": [last]}], **guard), []
    for value in (1, bad, 1):
        last.grad[-1], before = value, contents(opt)
        opt.step()
        history.append((opt.last_step.skipped, contents(opt) == before))
    assert history == [(False, False), (True, True), (False, False)]
    assert (opt.state[first]["step"].item(), first[0].item()) == (2, near(0.998, 2))


@each_dtype
def test_a_rarely_used_parameter_has_its_own_count(dtype):
    opt = plain([busy := ones(), rare := ones(dtype=dtype)])
    grad, rare.grad = rare.grad, None
    for _ in range(99):
        opt.step()
    rare.grad = grad
    opt.step()
    assert [opt.state[param]["step"] for param in (busy, rare)] == [100, 1]
    assert float(full_weight(opt, rare)[0]) == near(0.999)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("grad", "options", "expected"),
    [(1, {"lr": 1e-4}, 0.9), (0, {"weight_decay": 0.1}, (1 - 1e-4) ** 1000)],
    ids=["update", "decay"],
)
def test_changes_below_the_16_bit_spacing_add_up(dtype, grad, options, expected):
    opt = plain([param := ones(dtype=dtype)], **options)
    param.grad.fill_(grad)
    for _ in range(1000):
        opt.step()
    master = float(full_weight(opt, param)[0])
    assert master == near(expected, 1000)
    assert param[0] == torch.tensor(master).to(dtype)


@each_dtype
@pytest.mark.parametrize("beta2", [0.999, 0.9999])
def test_beta2_is_not_narrowed(dtype, beta2):
    (opt := plain([param := ones(dtype=dtype)], betas=(0.9, beta2))).step()
    assert opt.state[param]["exp_avg_sq"][0].item() == pytest.approx(1 - beta2, rel=gamma(1, F32), abs=0)


@each_dtype
@pytest.mark.parametrize(("lr", "grad"), [(1e-3, 0), (0.0, 0), (0.0, 1), (torch.tensor(0.0), 1)], ids=str)
def test_a_zero_gradient_or_rate_moves_no_weight(dtype, lr, grad):
    opt = plain(params := parameters(dtype), lr=lr, capturable=True)
    for param in params:
        param.grad = torch.full_like(param, grad)
    opt.step()
    assert contents(params) == contents(parameters(dtype))
    assert opt.state[params[0]]["step"] == 1


def test_a_tensor_rate_is_read_at_every_step():
    opt = plain([param := ones()], lr=(lr := torch.tensor(1.0)), capturable=True)
    for value in (1e-3, 0, 5e-4):
        lr.fill_(value)
        opt.step()
    assert (opt.state[param]["step"].item(), param[0].item()) == (3, near(0.9985, 3))


def test_an_idle_moment_reaches_zero():
    opt = plain([param := ones()])
    opt.step()
    param.grad.zero_()
    for _ in range(900):
        opt.step()
    assert not opt.state[param]["exp_avg"].any()


def test_a_scheduler_halves_the_move_and_a_frozen_parameter_has_no_state():
    opt = plain([frozen := torch.ones(2), param := ones()])
    scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)
    for expected in (0.999, 0.9985):
        opt.step()
        scheduler.step()
        assert param[0].item() == near(expected, 2)
    assert frozen not in opt.state


def test_a_step_over_many_tensors_runs_no_pytorch_operation_for_each():
    def operations(count):
        (opt := plain([ones((64,)) for _ in range(count)], clip_global_norm=1)).step()
        with torch.autograd.profiler.profile() as profile:
            opt.step()
        return [event.name for event in profile.function_events]

    assert operations(2000) == operations(2) == ["Optimizer.step#AdamW.step"]
