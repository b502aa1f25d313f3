"""Each step follows `param_groups` and `state` as they are then, whatever a host did to them."""

import collections
import copy

import pytest
import torch
from torch import nn

from fusestep.torch import AdamW
from pytorch.oracle import (
    FLOATS,
    MASTERS,
    checked_step,
    contents,
    each_dtype,
    give_gradients,
    ones,
    parameters,
    params_of,
    train,
    trained,
)


def test_nothing_is_bound_or_allocated_before_the_first_step():
    # No machine could hold state for this one.
    placeholder = nn.Parameter(torch.empty(2**50, device="meta"))
    opt = AdamW([placeholder], clip_global_norm=1)
    opt.load_state_dict(opt.state_dict())
    assert opt.state_dict()["state"] == opt.state == {}
    opt.param_groups[0]["params"] = [ones()]
    checked_step(opt)


@each_dtype
@pytest.mark.parametrize("amsgrad", [False, True])
def test_the_state_holds_the_live_tensors_under_pytorchs_keys(dtype, amsgrad):
    opt, (param, *_) = trained(dtype, amsgrad=amsgrad)
    peer, (twin, *_) = trained(cls=torch.optim.AdamW, amsgrad=amsgrad)
    entry = opt.state[param]
    assert entry.keys() == peer.state[twin].keys() | ({MASTERS[dtype]} if dtype in MASTERS else set())
    assert contents(entry["step"]) == contents(peer.state[twin]["step"])
    held = dict(entry)
    opt.add_param_group({"params": [ones()]})
    checked_step(opt)
    assert opt.state[param] is entry
    assert all(entry[key] is tensor for key, tensor in held.items())


def test_bfloat16_holds_ten_bytes_of_state_a_parameter():
    opt = AdamW([param := ones((1000,), torch.bfloat16)], clip_global_norm=1)
    opt.step()
    sizes = {key: tensor.untyped_storage().nbytes() for key, tensor in opt.state[param].items()}
    assert sizes == {"step": 4, "exp_avg": 4000, "exp_avg_sq": 4000, "residual": 2000}


@each_dtype
@pytest.mark.parametrize("moved", [False, True], ids=["state left", "state moved"])
def test_a_swapped_in_parameter_has_state_only_if_the_host_moves_it(dtype, moved):
    opt, (old, other, _) = trained(dtype)
    new = opt.param_groups[0]["params"][0] = ones(old.shape, dtype)
    if moved:
        opt.state[new] = opt.state.pop(old)
    before = contents(old)
    checked_step(opt)
    assert [opt.state[param]["step"] for param in (new, other)] == [3 if moved else 1, 3]
    assert contents(old) == before


@each_dtype
@pytest.mark.parametrize(
    "replace",
    [
        lambda p: setattr(p, "data", p.data * 2),
        lambda p: setattr(p, "data", p.data.t().contiguous().t()),
        lambda p: setattr(p, "data", p.new_ones(3, 8)[:, ::2]),
        lambda p: p.detach().share_memory_(),
        lambda p: p.data.zero_(),
    ],
    ids=["new", "transposed", "strided", "shared", "pruned"],
)
def test_new_data_is_updated_with_the_old_state(dtype, replace):
    opt, (param, *_) = trained(dtype)
    former = param.data
    replace(param)
    before = contents(former)
    checked_step(opt)
    assert opt.state[param]["step"] == 3
    assert former.data_ptr() == param.data_ptr() or contents(former) == before


@pytest.mark.parametrize("target", FLOATS, ids=str)
@each_dtype
def test_converting_the_model_keeps_the_moments(dtype, target):
    model = nn.Linear(4, 3, dtype=dtype)
    opt = train(AdamW(model.parameters(), amsgrad=True), range(2))
    model.to(target)
    # This step takes in the former master, which test_torch_masters.py checks.
    train(opt, [2])
    train(opt, range(3, 5), checked_step)
    assert opt.state[model.weight]["step"] == 5
    entry = opt.state[model.weight]
    assert entry["exp_avg"].dtype == torch.promote_types(target, torch.float32)
    assert [key for key in MASTERS.values() if key in entry] == [MASTERS[t] for t in MASTERS if t == target]


@pytest.mark.parametrize("swap", [False, True], ids=["by .data", "by swap_tensors"])
def test_changing_the_memory_format_keeps_the_state(swap):
    model = nn.Conv2d(3, 4, 2, dtype=torch.bfloat16)
    opt = train(AdamW(model.parameters()), range(2))
    twin = copy.deepcopy(opt)
    torch.__future__.set_swap_module_params_on_conversion(swap)
    try:
        model.to(memory_format=torch.channels_last)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert contents(train(opt, [2])) == contents(train(twin, [2]))


STATE_EDITS = {
    "moment zeroed": lambda opt, p: opt.state[p]["exp_avg"].zero_(),
    "moment replaced": lambda opt, p: opt.state[p].update(exp_avg=torch.ones(p.shape)),
    "moment's data replaced": lambda opt, p: setattr(opt.state[p]["exp_avg_sq"], "data", torch.ones(p.shape)),
    "moment narrowed": lambda opt, p: opt.state[p].update(exp_avg=opt.state[p]["exp_avg"].bfloat16()),
    "moment transposed": lambda opt, p: opt.state[p].update(exp_avg=torch.arange(12.0).view(4, 3).t()),
    "count edited": lambda opt, p: opt.state[p]["step"].fill_(100),
    "count an int": lambda opt, p: opt.state[p].update(step=100),
    "count an int64 tensor": lambda opt, p: opt.state[p].update(step=torch.tensor([100])),
    "master dropped": lambda opt, p: opt.state[p].pop(MASTERS.get(p.dtype), None),
    "entry copied": lambda opt, p: opt.state.update({p: copy.deepcopy(opt.state[p])}),
    "entry cleared": lambda opt, p: opt.state[p].clear(),
    "entry deleted": lambda opt, p: opt.state.pop(p),
    "state cleared": lambda opt, p: opt.state.clear(),
    "state reset": lambda opt, p: setattr(opt, "state", collections.defaultdict(dict)),
    "state a plain dict": lambda opt, p: setattr(opt, "state", {p: copy.deepcopy(opt.state[p])}),
    "state set as by a host": lambda opt, p: opt.__setstate__({"state": collections.defaultdict(dict)}),
}


@each_dtype
@pytest.mark.parametrize("edit", STATE_EDITS)
def test_the_next_step_starts_from_the_state_as_edited(dtype, edit):
    opt, params = trained(dtype)
    STATE_EDITS[edit](opt, params[0])
    train(opt, range(2, 4), checked_step)


def test_a_hosts_own_entries_survive_steps_and_loads():
    opt, params = trained()
    opt.state["epoch"], opt.state[params[0]]["note"] = 7, "mine"
    checked_step(opt)
    opt.load_state_dict(copy.deepcopy(opt.state_dict()))
    checked_step(opt)
    assert (opt.state["epoch"], opt.state[params[0]]["note"]) == (7, "mine")


REGROUPINGS = {
    "reversed": lambda group, params: [group | {"params": params[::-1]}],
    "split": lambda group, params: [
        group | {"params": params[:1], "lr": 0.1},
        group | {"params": params[1:]},
    ],
    "shortened": lambda group, params: [group | {"params": params[1:]}],
    "PyTorch's": lambda group, params: torch.optim.AdamW(params, 0.1).param_groups,
}


@pytest.mark.parametrize("name", REGROUPINGS)
def test_param_groups_may_be_reassigned_without_losing_state(name):
    opt, params = trained(clip_global_norm=1)
    opt.param_groups = REGROUPINGS[name](opt.param_groups[0], params)
    checked_step(opt)
    kept = set(params_of(opt))
    assert [opt.state[param]["step"] for param in params] == [2 + (param in kept) for param in params]


def test_a_parameter_may_move_to_the_next_group():
    a, b, c = params = parameters()
    opt = train(AdamW([{"params": [a, b]}, {"params": [c], "lr": 0.5}]), range(2))
    opt.param_groups[1]["params"].insert(0, opt.param_groups[0]["params"].pop())
    give_gradients(params)
    checked_step(opt)


def test_loading_an_empty_state_starts_over():
    opt, params = trained()
    opt.load_state_dict(AdamW(params).state_dict())
    assert not opt.state
    checked_step(opt)
