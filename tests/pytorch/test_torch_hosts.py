"""What schedulers, subclasses and other code around the optimizer rely on."""

import pickle
import weakref
from unittest import mock

import pytest
import torch

from fusestep.torch import AdamW, _stepper
from pytorch.oracle import assert_refused, checked_step, contents, give_gradients, ones, trained


def test_a_schedule_that_ends_a_rounding_error_below_zero_moves_nothing():
    opt = AdamW([param := ones()])
    schedule = torch.optim.lr_scheduler.LinearLR(opt, 0.3, 0.0, 3)
    for _ in range(3):
        opt.step()
        schedule.step()
    assert opt.param_groups[0]["lr"] < 0
    before = contents(param.detach())
    opt.load_state_dict(opt.state_dict())
    opt.step()
    assert contents(param.detach()) == before
    opt.param_groups[0]["lr"] = -1e-5
    assert_refused(opt, opt.step, ValueError, "lr")


@pytest.mark.parametrize(
    "drop", [lambda opt, p: opt.state.clear(), lambda opt, p: opt.state[p].pop("exp_avg")]
)
def test_state_that_is_dropped_is_freed_before_the_next_step(drop):
    opt, (param, *_) = trained()
    moment = weakref.ref(opt.state[param]["exp_avg"])
    drop(opt, param)
    assert moment() is None


def test_moving_or_freezing_parameters_needs_no_new_table():
    opt, params = trained()
    with mock.patch.object(_stepper, "ParameterTable", wraps=_stepper.ParameterTable) as table:
        for frozen in params:
            give_gradients(params)
            frozen.requires_grad_(False).grad = None
            params[0].data = params[0].data.clamp(-0.5, 0.5)
            checked_step(opt)
            frozen.requires_grad_()
    assert table.call_count == 0


def test_a_pickle_names_no_private_module():
    opt, _ = trained()
    assert b"fusestep.torch._" not in pickle.dumps(opt)


def test_state_loaded_in_inference_mode_is_ordinary():
    (opt, (param, *_)), (source, _) = trained(), trained()
    with torch.inference_mode():
        opt.load_state_dict(source.state_dict())
    assert not any(tensor.is_inference() for tensor in opt.state[param].values())


def test_a_group_with_another_clip_is_not_added():
    opt, _ = trained(clip_global_norm=1)
    assert_refused(
        opt, lambda: opt.add_param_group({"params": [ones()], "clip_global_norm": 2}), ValueError, "agree"
    )


def test_an_optimizer_whose_groups_were_all_taken_away_does_nothing():
    opt = AdamW([ones()])
    opt.param_groups.clear()
    assert opt.step(lambda: 5) == 5 and not opt.state


def test_a_master_that_was_unflattened_from_nothing_is_refused():
    opt, _ = trained(torch.bfloat16)
    saved = opt.state_dict()
    saved["state"][0] = saved["state"][0] | {"residual": {}}
    assert_refused(opt, lambda: opt.load_state_dict(saved), ValueError, "residual", "master_bits")
