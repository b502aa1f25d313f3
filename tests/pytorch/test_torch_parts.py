"""The stepper's tables: a first gradient sets up one row, and some parameters can be stepped alone."""

import copy
from unittest import mock

import pytest
import torch

from fusestep._engine.arguments import RowSum
from fusestep._engine.engine import Engine
from fusestep.kernels.tables import Tally
from fusestep.torch import AdamW, _state
from pytorch.oracle import contents, give_gradients, params_of


def optimizer(**options):
    generator = torch.Generator().manual_seed(0)
    params = [torch.nn.Parameter(torch.randn(40, generator=generator).bfloat16()) for _ in range(8)]
    return AdamW([{"params": params[:5]}, {"params": params[5:], "lr": 0.1, "amsgrad": True}], **options)


def test_a_first_gradient_sets_up_that_parameter_alone():
    opt = optimizer(clip_global_norm=1)
    params = params_of(opt)
    params[0].grad = torch.ones_like(params[0])
    opt.step()
    for count, param in enumerate(params[1:], 2):
        param.grad = torch.ones_like(param)
        twin = copy.deepcopy(opt)
        for ours, theirs in zip(params, params_of(twin), strict=True):
            theirs.grad = ours.grad
        with mock.patch.object(_state, "fitted", wraps=_state.fitted) as fitted:
            opt.step()
        twin.step()
        assert [call.args[0] is param for call in fitted.call_args_list] == [True]
        assert len(opt.state) == count and contents(opt) == contents(twin)


@pytest.mark.parametrize(
    "options", [{}, {"clip_tensor_norm": 1, "master_bits": 24, "moment_bits": 8}], ids=str
)
def test_steps_of_parts_have_the_bits_of_the_whole_step(options):
    whole, parted = optimizer(**options), optimizer(**options)
    for lr in (0.1, 0.2, 0.3):
        for opt in (whole, parted):
            give_gradients(params_of(opt))
            opt.param_groups[0].update(lr=lr, betas=(lr, 0.9))
        whole.step()
        parted._stepper.prepare(parted.param_groups, parted.defaults)
        for rows in ([7], [0, 6], [1], [2, 3, 4, 5]):
            part = [params_of(parted)[row] for row in rows]
            parted._stepper.step_part(part, tuple(param.grad for param in part), parted.state)
        assert [contents([p, parted.state[p]]) for p in params_of(parted)] == [
            contents([p, whole.state[p]]) for p in params_of(whole)
        ]


def test_sums_that_are_added_one_at_a_time_step_like_gradients():
    plain, summed = optimizer(clip_global_norm=1), optimizer(clip_global_norm=1)
    tally, engine = Tally(9), Engine(None)
    sums = [torch.empty(40) for _ in range(8)]
    adders = [RowSum(engine, "sum", total, tally.part(row)) for row, total in enumerate(sums)]
    for rows in (range(8), [1, 6]):
        plain.zero_grad()
        for row in rows:
            grad = params_of(plain)[row].grad = torch.full((40,), 2.0 * row, dtype=torch.bfloat16)
            adders[row].add(grad / 2), adders[row].add(grad / 2)
        plain.step()
        result = summed._stepper.step(
            summed.param_groups, summed.defaults, summed.state, 1.0, None, ([*sums, None], tally)
        )
        assert contents(summed) == contents(plain)
        assert [result.tensor_norms[p] for p in params_of(summed)] == [
            plain.last_step.tensor_norms[p] for p in params_of(plain)
        ]


def test_idle_rows_do_not_hold_float64_parameters_to_float32s_limits():
    used, idle = (torch.nn.Parameter(torch.ones(2, dtype=torch.float64)) for _ in range(2))
    used.grad = torch.ones_like(used)
    AdamW([used, idle], lr=0.5, eps=1e-30, weight_decay=0).step()
    assert (used.tolist(), idle.tolist()) == (pytest.approx([0.5, 0.5]), [1, 1])
