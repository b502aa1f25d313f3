"""What is not supported gets a clear error, and leaves no trace."""

import pytest
import torch

from fusestep.torch import AdamW
from pytorch.oracle import assert_refused, checked_step, ones, trained


def with_sparse_elements():
    tensor = torch.ones(2, 3)
    tensor.grad = torch.ones(2, 3).to_sparse()
    return tensor


def with_gradient(tensor):
    tensor.grad = torch.ones(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor


UNSUPPORTED = {
    "sparse elements": (ValueError, "only its rows may be sparse", with_sparse_elements),
    "integer": (TypeError, "int16", lambda: with_gradient(torch.ones(2, dtype=torch.int16))),
    "meta": (ValueError, "meta", lambda: with_gradient(torch.ones(2, device="meta"))),
    "broadcast": (ValueError, "overlaps itself", lambda: with_gradient(torch.ones(1).expand(3))),
}


@pytest.mark.parametrize("first", [True, False], ids=["first step", "later step"])
@pytest.mark.parametrize("name", UNSUPPORTED)
def test_an_unsupported_parameter_is_named_and_nothing_changes(name, first):
    error, cause, make = UNSUPPORTED[name]
    opt = AdamW([("good", ones())])
    if not first:
        opt.step()
    opt.add_param_group({"params": [("new", ones()), ("culprit", make())]})
    assert_refused(opt, opt.step, error, cause, "culprit")
    opt.param_groups.pop()
    checked_step(opt)


def test_overlapping_views_are_refused():
    buffer = torch.ones(6)
    opt = AdamW([with_gradient(buffer[:4]), with_gradient(buffer[3:])])
    assert_refused(opt, opt.step, ValueError, "overlaps", "parameter 0", "parameter 1")


def test_a_resized_parameter_is_refused_until_its_state_is_dropped():
    opt, params = trained()
    params[1].data, params[1].grad = torch.ones(50), torch.ones(50)
    assert_refused(opt, opt.step, ValueError, "shape", "parameter 1")
    del opt.state[params[1]]
    checked_step(opt)


def test_a_freed_moment_is_not_written():
    opt, params = trained()
    opt.state[params[1]]["exp_avg"].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"exp_avg.*freed"):
        opt.step()
    assert opt.state[params[0]]["step"] == 2


@pytest.mark.parametrize("count", [-1, 0.5, torch.nan])
def test_a_count_that_was_edited_to_nonsense_is_refused(count):
    opt, params = trained()
    opt.state[params[1]]["step"].fill_(count)
    assert_refused(opt, opt.step, ValueError, "step")


BAD_SETTINGS = [
    {"differentiable": True},
    {"clip_value": 0},
    {"clip_global_norm": -1},
    {"clip_tensor_norm": float("nan")},
    {"clip_tensor_norm": 1, "clip_global_norm": 1},
    {"skip_nonfinite": "yes"},
    {"master_bits": 7},
    {"moment_bits": 7},
    {"seed": -1},
    {"weight_decay": float("inf")},
    {"eps": float("inf")},
    {"lr": float("inf")},
]


@pytest.mark.parametrize("bad", BAD_SETTINGS, ids=str)
def test_a_bad_setting_is_refused_at_construction(bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        AdamW([ones()], **bad)


@pytest.mark.parametrize("bad", [*BAD_SETTINGS, {"lr": -1.0}, {"betas": (0.9, 1.0)}], ids=str)
def test_a_bad_setting_put_in_later_is_refused_by_every_step(bad):
    opt, _ = trained()
    opt.param_groups[0].update(bad)
    for _ in range(2):
        assert_refused(opt, opt.step, (TypeError, ValueError), next(iter(bad)))


def test_a_group_that_asks_for_coupled_decay_is_refused_unless_it_has_none():
    with pytest.raises(ValueError, match="decoupled_weight_decay"):
        AdamW([{"params": [ones()], "decoupled_weight_decay": False}])
    opt, _ = trained(weight_decay=0)
    opt.param_groups[0]["decoupled_weight_decay"] = False
    checked_step(opt)
    opt.param_groups[0]["weight_decay"] = 0.1
    assert_refused(opt, opt.step, ValueError, "decoupled_weight_decay")


@pytest.mark.parametrize("key", ["clip_value", "clip_tensor_norm", "clip_global_norm", "skip_nonfinite"])
def test_groups_must_agree_on_the_clips_and_the_skip(key):
    opt = AdamW([{"params": [ones()]}, {"params": [ones()]}])
    opt.param_groups[1][key] = 1
    assert_refused(opt, opt.step, ValueError, key, "agree")
    with pytest.raises(ValueError, match=key):
        AdamW(opt.param_groups)


def test_an_error_in_the_closure_changes_nothing():
    opt = AdamW([ones()])
    assert_refused(opt, lambda: opt.step(lambda: 1 / 0), ZeroDivisionError)
