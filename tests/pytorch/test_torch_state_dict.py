"""Checkpoints, to and from PyTorch's AdamW, and copies of the optimizer."""

import copy
import pickle

import numpy as np
import pytest
import torch

from fusestep.torch import AdamW
from pytorch.oracle import (
    assert_refused,
    checked_step,
    contents,
    each_dtype,
    ones,
    parameters,
    params_of,
    through_a_file,
    train,
    trained,
)

each_implementation = pytest.mark.parametrize(
    "flags", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=["for-loop", "foreach", "fused"]
)
SETTINGS = {"lr": 0.02, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.2, "amsgrad": True}


def successor(opt, cls=AdamW, **options):
    """A new optimizer, on copies of the parameters, that has loaded a checkpoint of `opt`."""
    new = cls([torch.nn.Parameter(param.detach().clone()) for param in params_of(opt)], **options)
    new.load_state_dict(through_a_file(opt.state_dict()))
    return new


def entries(opt, dtype=None):
    """With the moments in `dtype`, and only PyTorch's keys."""
    return [
        contents(
            {
                k: x if k == "step" else x.to(dtype)
                for k, x in opt.state[p].items()
                if "exp_" in k or k == "step"
            }
        )
        for p in params_of(opt)
    ]


@each_dtype
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(dtype):
    opt, _ = trained(dtype, clip_global_norm=np.float32(1), seed=np.int64(3), **SETTINGS)
    resumed = successor(opt)
    assert contents(resumed) == contents(opt)
    assert contents(train(resumed, range(2, 5))) == contents(train(opt, range(2, 5)))


@each_dtype
def test_the_weights_may_be_loaded_after_the_optimizer(dtype):
    opt, params = trained(dtype)
    resumed = AdamW([torch.nn.Parameter(torch.zeros(param.shape)) for param in params])
    resumed.load_state_dict(through_a_file(opt.state_dict()))
    for new, old in zip(params_of(resumed), params, strict=True):
        new.data = old.detach().clone()
    assert contents(train(resumed, [2])) == contents(train(opt, [2]))


@each_dtype
@each_implementation
def test_pytorchs_checkpoint_is_continued_and_our_keywords_stay(dtype, flags):
    peer, _ = trained(dtype, torch.optim.AdamW, **SETTINGS, **flags)
    opt = successor(peer, clip_global_norm=0.5, skip_nonfinite=True)
    assert entries(opt) == entries(peer, torch.promote_types(dtype, torch.float32))
    expected = SETTINGS | {"clip_global_norm": 0.5, "skip_nonfinite": True}
    assert {key: opt.param_groups[0][key] for key in expected} == expected
    train(opt, range(2, 4), checked_step)


@each_dtype
@each_implementation
def test_pytorch_continues_our_checkpoint_as_if_it_were_its_own(dtype, flags):
    opt, params = trained(dtype, **SETTINGS, **flags)
    peer = successor(opt, torch.optim.AdamW)
    native, twins = trained(dtype, torch.optim.AdamW, **SETTINGS, **flags)
    for param, twin in zip(params, twins, strict=True):
        twin.data.copy_(param)
        for key, tensor in native.state[twin].items():
            tensor.copy_(opt.state[param][key])
    train(peer, [2]), train(native, [2])
    assert (contents(params_of(peer)), entries(peer)) == (contents(twins), entries(native))


def test_a_checkpoint_of_adam_goes_on_with_decoupled_decay_as_in_pytorchs_adamw():
    adam, _ = trained(cls=torch.optim.Adam, **SETTINGS)
    opt, peer = successor(adam), successor(adam, torch.optim.AdamW)
    assert [each.param_groups[0]["decoupled_weight_decay"] for each in (adam, opt, peer)] == [
        False,
        True,
        True,
    ]
    train(opt, [2], checked_step)


def test_a_residual_that_pytorch_has_cast_is_not_taken_back():
    peer = train(successor(trained(torch.bfloat16)[0], torch.optim.AdamW), [2])
    opt = successor(peer)
    assert not any(entry.get("residual", torch.zeros(1)).any() for entry in opt.state.values())
    train(opt, [3], checked_step)


def test_a_checkpoint_from_an_old_pytorch_loads():
    saved = through_a_file(trained(cls=torch.optim.AdamW)[0].state_dict())
    old_keys = ("params", "lr", "betas", "eps", "weight_decay", "amsgrad")
    saved["param_groups"] = [{key: saved["param_groups"][0][key] for key in old_keys}]
    for entry in saved["state"].values():
        entry["step"] = 2
    opt = AdamW(params := parameters(), maximize=True)
    opt.load_state_dict(saved)
    train(opt, [2], checked_step)
    assert (opt.state[params[0]]["step"], opt.param_groups[0]["maximize"]) == (3, True)


def test_a_scheduler_and_names_survive_a_checkpoint():
    def make():
        opt = AdamW(zip("abc", parameters(), strict=True))
        return opt, torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=9)

    runs = [make(), make()]
    train(runs[0][0], [0]), runs[0][1].step()
    for source, target in zip(*runs, strict=True):
        target.load_state_dict(through_a_file(source.state_dict()))
    for source, target in zip(*(params_of(opt) for opt, _ in runs), strict=True):
        target.data.copy_(source)
    for opt, scheduler in runs * 2:
        train(opt, [1]), scheduler.step()
    assert contents(runs[0][0]) == contents(runs[1][0])
    assert runs[1][0].param_groups[0]["param_names"] == ["a", "b", "c"]


def test_loading_neither_changes_nor_shares_its_source():
    source, _ = trained(torch.bfloat16, lr=torch.tensor(0.1))
    saved = source.state_dict()
    before = contents(saved)
    opt, _ = trained(torch.bfloat16)
    opt.load_state_dict(saved)
    opt.param_groups[0]["lr"].mul_(2)
    checked_step(opt)
    assert contents(saved) == before


DAMAGE = {
    "fewer parameters": (ValueError, "size", lambda d: d["param_groups"][0]["params"].pop()),
    "more groups": (ValueError, "number of", lambda d: d["param_groups"].append({"params": []})),
    "shape": (ValueError, "exp_avg_sq", lambda d: d["state"][2].update(exp_avg_sq=torch.ones(9))),
    "no tensor": (TypeError, "exp_avg", lambda d: d["state"][2].update(exp_avg=[1.0])),
    "no moment": (ValueError, "exp_avg", lambda d: d["state"][2].pop("exp_avg")),
    "moment None": ((TypeError, ValueError), "exp_avg", lambda d: d["state"][2].update(exp_avg=None)),
    "another optimizer's": (ValueError, "step", lambda d: d["state"].update({2: {"momentum_buffer": None}})),
    "negative count": (ValueError, "step", lambda d: d["state"][2].update(step=torch.tensor(-1.0))),
    "beta": (ValueError, "betas", lambda d: d["param_groups"][0].update(betas=(1.0, 0.5))),
    "rate": (ValueError, "lr", lambda d: d["param_groups"][0].update(lr=float("nan"))),
    "differentiable": (
        ValueError,
        "differentiable",
        lambda d: d["param_groups"][0].update(differentiable=True),
    ),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_failed_load_changes_nothing(name):
    error, word, damage = DAMAGE[name]
    saved = through_a_file(trained(**SETTINGS)[0].state_dict())
    damage(saved)
    opt, _ = trained()
    assert_refused(opt, lambda: opt.load_state_dict(saved), error, word)
    checked_step(opt)


@each_dtype
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda x: through_a_file(x, weights_only=False)],
    ids=["deepcopy", "pickle", "torch.save"],
)
def test_a_copy_goes_its_own_way_with_the_same_bits(duplicate, steps, dtype):
    opt = train(AdamW(parameters(dtype), clip_global_norm=1), range(steps))
    before, twin = contents(opt), duplicate(opt)
    train(twin, [7, 8])
    assert contents(opt) == before
    assert contents(train(opt, [7, 8])) == contents(twin)
    twin.add_param_group({"params": [ones()]})
    checked_step(twin)
