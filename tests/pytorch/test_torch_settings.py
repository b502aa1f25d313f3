"""Settings and loads mean what the user meant, or are refused by name."""

import collections
import decimal
import fractions

import numpy as np
import pytest
import torch
from torch.distributed.checkpoint import state_dict as dcp_state

from fusestep.torch import Adam, AdamW
from pytorch.oracle import (
    assert_refused,
    checked_step,
    contents,
    each_dtype,
    ones,
    parameters,
    through_a_file,
    train,
    trained,
)

PLAIN = {
    "lr": 0.25,
    "betas": (0.0, 0.5),
    "eps": 0.125,
    "weight_decay": 1.0,
    "maximize": True,
    "clip_global_norm": 2.0,
    "moment_bits": 16,
    "seed": 3,
}
SPELLINGS = {
    "whole numbers": {
        "betas": [0, 0.5],
        "weight_decay": 1,
        "maximize": 1,
        "clip_global_norm": 2,
        "seed": 3.0,
    },
    "NumPy scalars": {
        "lr": np.float32(0.25),
        "betas": [np.int64(0), np.float64(0.5)],
        "eps": np.longdouble(0.125),
        "maximize": np.True_,
        "moment_bits": np.int32(16),
        "seed": np.uint8(3),
    },
    "arrays": {"lr": np.array([0.25]), "betas": np.array([0, 0.5]), "weight_decay": np.array(1)},
    "tensors": {"betas": (0, torch.tensor(0.5)), "maximize": torch.tensor(True), "seed": torch.tensor(3)},
    "exact numbers": {"lr": fractions.Fraction(1, 4), "eps": decimal.Decimal("0.125")},
    "a config's list": {"betas": collections.UserList([0, 0.5])},
}


@pytest.mark.parametrize("place", ["constructor", "group", "added group", "edit"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_numbers_and_sequences_of_any_type_are_used_and_resume(spelling, place):
    given, params = PLAIN | SPELLINGS[spelling], parameters()
    opt = AdamW(
        [{"params": params} | (given if place == "group" else {})], **given if place == "constructor" else {}
    )
    if place == "added group":
        opt.param_groups.clear()
        opt.add_param_group({"params": params, **given})
    if place == "edit":
        opt.param_groups[0].update(given)
    resumed = AdamW(params, moment_bits=16)
    resumed.load_state_dict(through_a_file(train(opt, [0]).state_dict()))
    expected = train(AdamW(parameters(), **PLAIN), [0, 1])
    train(resumed, [1])
    assert contents(params) == contents(expected.param_groups[0]["params"])


def test_betas_from_an_iterator_serve_every_group():
    opt = AdamW([{"params": [ones()]}, {"params": [ones()]}], betas=map(float, ["0.5", "0.25"]))
    assert [group["betas"] for group in opt.param_groups] == [(0.5, 0.25)] * 2


@pytest.mark.parametrize("cls", [Adam, AdamW])
def test_a_list_of_betas_is_copied_as_in_pytorch(cls):
    opt = cls([ones()], betas=(betas := [0.5, 0.25]))
    betas[0] = 0.0
    assert opt.param_groups[0]["betas"] == (0.5, 0.25)


def test_what_a_scheduler_or_the_user_adds_to_a_group_is_saved_in_plain_types():
    opt = AdamW([{"params": [ones()], "name": np.str_("head"), "extra": {"scales": np.ones(2)}}])
    schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: np.float64(0.5) ** step)
    opt.step(), schedule.step()
    (group,) = through_a_file(opt.state_dict())["param_groups"]
    assert (group["lr"], group["name"], group["extra"]) == (5e-4, "head", {"scales": [1, 1]})


@pytest.mark.parametrize("key", AdamW([ones()]).defaults)
@pytest.mark.parametrize("text", ["False", "1e-3", "09"])
def test_text_is_refused_by_name_wherever_it_is_given(key, text):
    opt, _ = trained()
    builders = [
        lambda: AdamW([{"params": [ones()], key: text}]),
        lambda: opt.add_param_group({"params": [ones()], key: text}),
    ]
    if key != "decoupled_weight_decay":
        builders.append(lambda: AdamW([ones()], **{key: text}))
    for build in builders:
        assert_refused(opt, build, (TypeError, ValueError), key)


def test_a_group_has_pytorchs_keys_in_its_order_and_those_of_0_1_0():
    ours = [
        "clip_value",
        "clip_tensor_norm",
        "clip_global_norm",
        "skip_nonfinite",
        "master_bits",
        "moment_bits",
        "seed",
    ]
    stock, opt = torch.optim.AdamW([ones()]), AdamW([ones()], norm_group="self")
    assert list(opt.state_dict()["param_groups"][0]) == [*stock.defaults, *ours, "params"]


@pytest.mark.parametrize("key", ["lr", "weight_decay", "eps"])
def test_an_array_that_is_edited_in_place_is_followed(key):
    opt, _ = trained(**{key: (value := np.array(0.01))})
    value[...] = 0.5
    checked_step(opt)


def test_a_decay_that_a_schedule_leaves_a_rounding_error_below_zero_counts_as_zero():
    (opt, params), (twin, twins) = trained(), trained()
    opt.param_groups[0]["weight_decay"], twin.param_groups[0]["weight_decay"] = -1e-17, 0.0
    opt.step(), twin.step()
    assert contents(params) == contents(twins)


def test_the_multiplier_comes_before_the_clip():
    opt, _ = trained(clip_global_norm=1)
    checked_step(opt, lambda: opt.step(grad_multiplier=torch.tensor([0.25])), 0.25)


@pytest.mark.parametrize("form", [float, np.float64, torch.tensor])
def test_a_known_norm_replaces_the_measured_one(form):
    opt = AdamW([param := ones()], betas=(0, 0), clip_global_norm=1)
    opt.step(known_norm=form(8.0), grad_multiplier=2)
    assert (opt.last_step.grad_norm, opt.state[param]["exp_avg"][0]) == (16, 1 / 8)
    before = contents(opt)
    opt.step(known_norm=form(np.nan))
    assert opt.last_step.skipped and contents(opt) == before


@pytest.mark.parametrize(
    ("options", "given"),
    [
        ({}, {"grad_multiplier": np.inf}),
        ({}, {"grad_multiplier": "2"}),
        ({}, {"known_norm": -1}),
        ({"clip_value": 1}, {"known_norm": 1}),
    ],
    ids=str,
)
def test_a_bad_argument_of_step_is_refused(options, given):
    opt, _ = trained(**options)
    assert_refused(opt, lambda: opt.step(**given), (TypeError, ValueError), *given)


@pytest.mark.parametrize("saved", [{}, {"clip_global_norm": np.inf}, {"clip_tensor_norm": np.inf}], ids=str)
@pytest.mark.parametrize("key", ["clip_value", "clip_tensor_norm", "clip_global_norm", "skip_nonfinite"])
def test_a_load_switches_no_clip_and_no_skip_off(key, saved):
    opt, _ = trained(**{key: 1})
    opt.load_state_dict(trained(**saved)[0].state_dict())
    assert opt.param_groups[0][key] == 1
    checked_step(opt)


def test_a_saved_threshold_replaces_the_present_one_and_another_kind_is_refused():
    opt, _ = trained(clip_global_norm=2)
    opt.load_state_dict(trained(clip_global_norm=1)[0].state_dict())
    assert opt.param_groups[0]["clip_global_norm"] == 1
    other = trained(clip_tensor_norm=1)[0].state_dict()
    assert_refused(opt, lambda: opt.load_state_dict(other), ValueError, "set clip_tensor_norm to None")


@pytest.mark.parametrize("name", ["SGD", "RMSprop", "Adagrad", "Adamax"])
def test_the_state_of_another_optimizer_is_refused(name):
    opt, _ = trained()
    saved = trained(cls=getattr(torch.optim, name), lr=0.5)[0].state_dict()
    assert_refused(opt, lambda: opt.load_state_dict(saved), ValueError, "not AdamW's")


@each_dtype
def test_a_negative_second_moment_is_refused(dtype):
    opt, _ = trained()
    saved = trained(dtype, torch.optim.AdamW)[0].state_dict()
    saved["state"][1]["exp_avg_sq"][3] = -1
    assert_refused(opt, lambda: opt.load_state_dict(saved), ValueError, "exp_avg_sq", "negative")


def named(*groups):
    """After a step in which each parameter's gradient is the length of its name's last part."""
    opt = AdamW([{"params": [(name, ones()) for name in group.split()]} for group in groups], betas=(0, 0))
    for group in opt.param_groups:
        for name, param in zip(group["param_names"], group["params"], strict=True):
            param.grad *= len(name.rpartition(".")[2])
    opt.step()
    return opt


def moments_after_load(saved, live):
    opt = named(*live)
    opt.state.clear()
    opt.load_state_dict(through_a_file(named(*saved).state_dict()))
    assert [" ".join(group["param_names"]) for group in opt.param_groups] == live
    return [opt.state[param]["exp_avg"][0] for group in opt.param_groups for param in group["params"]]


@pytest.mark.parametrize(
    ("saved", "live", "expected"),
    [
        (["a bb", "ccc dddd"], ["bb a", "dddd ccc"], [2, 1, 4, 3]),
        (["a bb"], ["module._orig_mod.bb module._orig_mod.a"], [2, 1]),
        (["net.x.a net.y.bb"], ["y.bb x.a"], [2, 1]),
        (["a bb a bb"], ["a a bb bb"], [1, 1, 2, 2]),
        (["a bb"], ["a renamed"], [1, 2]),
        (["a bb"], ["all new"], [1, 2]),
    ],
    ids=["reordered", "wrapped", "another prefix", "repeated", "one renamed", "all renamed"],
)
def test_named_parameters_get_the_moments_saved_under_their_names(saved, live, expected):
    assert moments_after_load(saved, live) == expected


@pytest.mark.parametrize(("saved", "live"), [(["a", "bb"], ["bb", "a"]), (["a bb"], ["renamed a"])])
def test_names_that_changed_groups_or_moved_beside_renamed_ones_are_refused(saved, live):
    opt, state = named(*live), named(*saved).state_dict()
    assert_refused(opt, lambda: opt.load_state_dict(state), ValueError, "saved order", "param_names")


def test_a_state_that_distributed_checkpoints_matched_by_name_is_not_reordered_again():
    model = torch.nn.Linear(1, 1)
    source = train(AdamW(model.named_parameters()), [0])
    opt = AdamW(reversed(list(model.named_parameters())))
    dcp_state.set_optimizer_state_dict(model, opt, dcp_state.get_optimizer_state_dict(model, source))
    assert contents(opt.state[model.bias]) == contents(source.state[model.bias])


@each_dtype
def test_pytorchs_flattened_state_loads_and_keeps_our_settings(dtype):
    model, flat = (
        torch.nn.Linear(3, 2, dtype=dtype),
        dcp_state.StateDictOptions(flatten_optimizer_state_dict=True),
    )
    stock, opt = (
        train(torch.optim.AdamW(model.parameters(), 0.25, eps=0.01), range(2)),
        AdamW(model.parameters(), clip_global_norm=2),
    )
    stock.zero_grad()
    saved = dcp_state.get_optimizer_state_dict(model, stock, options=flat)
    dcp_state.set_optimizer_state_dict(model, opt, saved, options=flat)
    assert torch.equal(opt.state[model.bias]["exp_avg"].to(dtype), stock.state[model.bias]["exp_avg"])
    assert [opt.param_groups[0][key] for key in ("lr", "clip_global_norm")] == [0.25, 2]
    train(opt, [2], checked_step)


@pytest.mark.parametrize(("saved_bits", "bits"), [((24, 8), (32, 32)), ((32, 32), (24, 8))], ids=str)
def test_a_flattened_state_in_another_format_loads_as_a_nested_one_does(saved_bits, bits):
    model = torch.nn.Linear(3, 2, dtype=torch.bfloat16)
    source, nested, flattened = (
        AdamW(model.parameters(), master_bits=master, moment_bits=moment)
        for master, moment in (saved_bits, bits, bits)
    )
    train(source, range(2)).zero_grad()
    for opt in (nested, flattened):
        options = dcp_state.StateDictOptions(flatten_optimizer_state_dict=opt is flattened)
        saved = dcp_state.get_optimizer_state_dict(model, source, options=options)
        dcp_state.set_optimizer_state_dict(model, opt, saved, options=options)
    assert contents(dict(flattened.state[model.weight])) == contents(dict(nested.state[model.weight]))


def test_adding_a_group_reads_none_but_the_first():
    class Counting(dict):
        reads = 0

        def __getitem__(self, key):
            Counting.reads += key != "params"
            return super().__getitem__(key)

    opt = AdamW([{"params": [ones()]}, Counting(params=[ones()])])
    Counting.reads = 0
    opt.add_param_group({"params": [ones()]})
    assert Counting.reads == 0
