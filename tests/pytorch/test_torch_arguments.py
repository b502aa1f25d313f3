"""Arguments, parameter groups, schedulers, closures and hooks."""

import inspect

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import fusestep as fs
from fusestep.testing import assert_same_bits
from fusestep.torch import AdamW
from pytorch.oracle import (
    FLOATS,
    array,
    checked_step,
    contents,
    full_weight,
    give_gradients,
    ones,
    parameters,
    train,
    trained,
)

CLIPS = [
    {},
    {"clip_value": 0.5},
    {"clip_tensor_norm": 2},
    {"clip_global_norm": 1},
    {"clip_global_norm": float("inf")},
    {"clip_value": 0.5, "clip_global_norm": 1, "skip_nonfinite": True},
]


def test_pytorchs_arguments_have_the_same_places_and_defaults():
    def arguments(cls):
        return [(p.name, p.kind, p.default) for p in inspect.signature(cls).parameters.values()]

    theirs = arguments(torch.optim.AdamW)
    assert arguments(AdamW)[: len(theirs)] == theirs
    assert issubclass(AdamW, torch.optim.Optimizer)


@pytest.mark.parametrize("clips", CLIPS, ids=str)
def test_groups_keep_their_own_settings_and_share_one_norm(clips):
    groups = [
        {"params": parameters(), "lr": 0.1, "betas": (0.5, 0.9)},
        {"params": []},
        {"params": parameters(torch.bfloat16), "amsgrad": True, "eps": 0.1},
        {"params": parameters(torch.float16), "maximize": True, "weight_decay": 0},
        {"params": parameters(torch.float64), "amsgrad": True, "maximize": True, "weight_decay": 0.5},
    ]
    train(AdamW(groups, **clips), range(3), checked_step)


@pytest.mark.parametrize("clips", CLIPS, ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_bits_are_those_of_the_numpy_optimizer(dtype, clips):
    params = parameters(dtype, [(300, 701), (37,), ()])
    arrays = list(map(array, params))
    options = {"lr": 3e-3, "betas": (0.8, 0.95), "weight_decay": 0.1, "amsgrad": True, **clips}
    opt, twin = AdamW(params, **options), fs.AdamW(arrays, **options)
    for seed in range(3):
        train(opt, [seed])
        assert twin.step([array(param.grad) for param in params]).grad_norm == opt.last_step.grad_norm
    for param, weight, master, m, v in zip(
        params, arrays, twin.master_weights(), *twin.moments(), strict=True
    ):
        assert_same_bits(array(param), weight)
        assert np.array_equal(full_weight(opt, param), master)
        assert_same_bits(array(opt.state[param]["exp_avg"]), m)
        assert_same_bits(array(opt.state[param]["exp_avg_sq"]), v)


@pytest.mark.parametrize(
    "change",
    [
        {"lr": 0.5},
        {"lr": 1},
        {"lr": np.float32(0.25)},
        {"betas": [0.5, 0.6]},
        {"eps": 0.1},
        {"weight_decay": torch.tensor(0.5)},
        {"amsgrad": True},
        {"maximize": True},
        *CLIPS[1:],
    ],
    ids=str,
)
def test_a_setting_may_be_changed_and_changed_back_between_steps(change):
    opt, _ = trained()
    original = dict(opt.param_groups[0])
    for settings in (change, original, change):
        opt.param_groups[0].update(settings)
        checked_step(opt)


def test_tensor_settings_changed_in_place_are_followed():
    lr, betas = torch.tensor([1e-3]), (torch.tensor(0.9), torch.tensor(0.99))
    opt, _ = trained(lr=lr, betas=betas)
    for tensor in (lr, *betas):
        tensor.mul_(0.5)
        checked_step(opt)
    assert opt.param_groups[0]["lr"] is lr


def test_a_group_added_later_starts_afresh_and_joins_the_norm():
    opt, params = trained(clip_global_norm=1)
    opt.add_param_group({"params": (late := ones()), "lr": 0.1})
    checked_step(opt)
    assert [opt.state[param]["step"] for param in (params[0], late)] == [3, 1]


@pytest.mark.parametrize("way", ["set in the group", "loaded", "edited"])
def test_an_added_group_takes_the_clip_that_is_in_force(way):
    opt = AdamW([{"params": parameters()} | ({"clip_global_norm": 2} if way == "set in the group" else {})])
    if way == "loaded":
        opt.load_state_dict(trained(clip_global_norm=2)[0].state_dict())
    if way == "edited":
        opt.param_groups[0]["clip_global_norm"] = 2
    opt.add_param_group({"params": [ones()]})
    train(opt, [0], checked_step)
    assert opt.param_groups[1]["clip_global_norm"] == 2


SCHEDULERS = {
    "one cycle": lambda opt: lr_scheduler.OneCycleLR(opt, 0.1, total_steps=8),
    "cyclic": lambda opt: lr_scheduler.CyclicLR(opt, 1e-3, 0.1, step_size_up=2),
    "cosine": lambda opt: lr_scheduler.CosineAnnealingLR(opt, 5),
    "warm-up from zero": lambda opt: lr_scheduler.LambdaLR(opt, lambda step: step / 4),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make_lr", [float, torch.tensor])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers_set_what_they_would_in_pytorch(name, make_lr):
    opt, peer = (cls(parameters(), make_lr(0.01)) for cls in (AdamW, torch.optim.AdamW))
    schedulers = [SCHEDULERS[name](each) for each in (opt, peer)]
    for seed in range(6):
        train(opt, [seed], checked_step), train(peer, [seed])
        for scheduler in schedulers:
            scheduler.step()
        for key in ("lr", "betas"):
            assert opt.param_groups[0][key] == peer.param_groups[0][key]


def test_a_closure_runs_once_with_autograd_on_and_gives_the_return_value():
    opt, twin = AdamW([param := torch.ones(4, requires_grad=True)]), AdamW([ones()])
    losses = []

    def closure():
        losses.append(param.sum())
        losses[-1].backward()
        return losses[-1]

    with torch.no_grad():
        assert opt.step(closure) is losses[0]
    assert twin.step() is None
    assert (len(losses), contents(opt)) == (1, contents(twin))


def test_step_hooks_run_once_in_order_and_their_changes_count():
    opt, params = trained()
    calls, before = [], contents(params)

    def hook(name):
        return lambda *_: calls.append((name, opt.state[params[0]]["step"].item()))

    opt.register_step_pre_hook(hook("pre"))
    opt.register_step_pre_hook(lambda *_: opt.param_groups[0].update(lr=0))
    opt.register_step_post_hook(hook("post"))
    with (
        register_optimizer_step_pre_hook(hook("global pre")),
        register_optimizer_step_post_hook(hook("global post")),
    ):
        opt.step()
    assert calls == [("global pre", 2), ("pre", 2), ("post", 3), ("global post", 3)]
    assert contents(params) == before


def test_state_dict_hooks_see_and_change_the_whole_state():
    (opt, _), (other, params) = trained(torch.bfloat16), trained(torch.bfloat16, lr=0.5)
    calls = []
    opt.register_state_dict_pre_hook(lambda _: calls.append("saving"))
    opt.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
    other.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
    other.register_load_state_dict_post_hook(
        lambda _: calls.append(contents(other.state[params[0]])), prepend=True
    )
    for _ in range(2):
        other.load_state_dict(opt.state_dict())
    assert calls == ["saving", contents(next(iter(opt.state.values())))] * 2


def test_an_optimizer_for_each_parameter_can_step_inside_backward():
    params, twins = parameters(), parameters()
    for param in params:
        param.register_post_accumulate_grad_hook(lambda _, opt=AdamW([param]): opt.step())  # noqa: B008
    for each in (params, twins):
        sum(param.square().sum() for param in each).backward()
    AdamW(twins).step()
    assert contents(params) == contents(twins) != contents(parameters())


def test_last_step_is_the_latest_result_and_stays_valid():
    opt = AdamW([param := ones()], clip_global_norm=1)
    assert opt.last_step is None
    opt.step()
    first = opt.last_step
    param.grad[0] = torch.nan
    opt.step()
    assert isinstance(first, fs.StepResult)
    assert (first.grad_norm, first.skipped, opt.last_step.skipped) == (2, False, True)


def test_a_long_run_of_skips_warns_once():
    opt, params = trained(skip_nonfinite=True)
    params[0].grad[0] = torch.inf
    with pytest.warns(RuntimeWarning, match="32 steps in a row") as caught:
        for _ in range(70):
            opt.step()
    assert len(caught) == 1
    give_gradients(params)
    checked_step(opt)
