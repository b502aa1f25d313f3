"""The PyTorch class keeps compact state as `fs.AdamW` does, through loads and conversions."""

import copy
import io
import itertools

import pytest
import torch

import fusestep as fs
from fusestep.torch import AdamW
from pytorch.oracle import assert_refused, contents, give_gradients, ones, parameters, train, trained
from support.compact import keywords

BITS = [(32, 32), (24, 16), (24, 8), (16, 8)]
OPTIONS = {"amsgrad": True, "clip_global_norm": 1.0, "seed": 5}
SMALLEST = keywords(24, 8)


def plain_twin(params, bits):
    copies = [param.detach().clone() for param in params]
    return fs.AdamW(copies, **keywords(*bits), **OPTIONS), copies


def step_both(opt, params, twin, copies, steps):
    """The weights then agree only if all of the state did."""
    for step in steps:
        train(opt, [step])
        twin.step([param.grad for param in params])
    assert contents(params) == contents(copies)
    held = [x for entry in opt.state.values() for key, x in entry.items() if key != "step"]
    assert sum(x.nbytes for x in held) == twin.state_nbytes


def formats_in(opt):
    return {(key, x.dtype) for entry in opt.state.values() for key, x in entry.items()}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("bits", BITS[1:], ids=str)
def test_it_has_the_bits_of_the_plain_optimizer(bits, dtype):
    params = parameters(dtype, [(4, 3, 5, 5), (37,), ()])
    params[0].data = params[0].data.to(memory_format=torch.channels_last)
    step_both(AdamW(params, **keywords(*bits), **OPTIONS), params, *plain_twin(params, bits), range(20))


@pytest.mark.parametrize("route", ["load", "edit"])
@pytest.mark.parametrize(("first", "then"), list(itertools.product(BITS, BITS)), ids=str)
def test_a_change_of_precision_converts_as_the_plain_optimizer_does(first, then, route):
    params = parameters(torch.bfloat16, [(9, 40), (37,)])
    opt, (twin, copies) = AdamW(params, **keywords(*first), **OPTIONS), plain_twin(params, first)
    step_both(opt, params, twin, copies, range(3))
    converted, copies = plain_twin(params, then)
    converted.load_state_dict(twin.state_dict())
    if route == "edit":
        opt.param_groups[0].update(keywords(*then))
    else:
        torch.save(opt.state_dict(), file := io.BytesIO())
        opt = AdamW(params, **keywords(*then))
        opt.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        loaded = formats_in(opt)
    step_both(opt, params, converted, copies, range(3, 10))
    # A residual that was not saved is made by the step.
    assert route == "edit" or loaded == formats_in(opt) or (first[0] == 16 and loaded < formats_in(opt))


def test_a_parameter_keeps_its_noise_whichever_others_have_gradients():
    weights = []
    for idle in (True, False):
        params = [ones((500,), torch.bfloat16) for _ in range(2)]
        params[0].grad = None if idle else params[0].grad
        AdamW(params, master_bits=16).step()
        weights.append(contents(params[1]))
    assert weights[0] == weights[1] != contents(params[0])


def test_groups_have_their_own_bits():
    small, full = ones(dtype=torch.bfloat16), ones(dtype=torch.bfloat16)
    opt = AdamW([{"params": [small]}, {"params": [full], **keywords(None, None)}], **SMALLEST)
    opt.step()
    assert set(opt.state[full]) == {"step", "exp_avg", "exp_avg_sq", "residual"}
    assert {key: x.dtype for key, x in opt.state[small].items()} == {
        "step": torch.float32,
        "exp_avg_codes": torch.int8,
        "exp_avg_scales": torch.uint8,
        "exp_avg_sq_codes": torch.uint8,
        "exp_avg_sq_scales": torch.uint8,
        "residual_byte": torch.int8,
    }
    alone = ones(dtype=torch.bfloat16)
    (plain := AdamW([alone])).step()
    assert contents(opt.state[full]) == contents(plain.state[alone])


def test_copies_and_loaded_states_share_no_memory():
    opt, params = trained(torch.bfloat16, **SMALLEST)
    duplicate, loaded = copy.deepcopy(opt), AdamW(copy.deepcopy(params), **SMALLEST)
    loaded.load_state_dict(opt.state_dict())
    results = [contents(train(each, range(2, 5))) for each in (opt, duplicate, loaded)]
    assert results[0] == results[1] == results[2]


def test_the_state_follows_a_parameter_that_changes_dtype():
    opt, params = trained(torch.bfloat16, **SMALLEST)
    codes = opt.state[params[0]]["exp_avg_codes"]
    for param in params:
        param.grad, param.data = None, param.data.float()
    train(opt, [2])
    assert opt.state[params[0]]["exp_avg_codes"] is codes and "residual_byte" not in opt.state[params[0]]


@pytest.mark.parametrize("key", ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"])
def test_a_host_may_set_a_moment_by_its_usual_key(key):
    opt, params = trained(amsgrad=True, **SMALLEST)
    for param in params:
        opt.state[param][key] = torch.full_like(param, 2.0**20)
    opt.step()
    (full := AdamW(params)).load_state_dict(opt.state_dict())
    assert not any(key in entry for entry in opt.state.values())
    assert all((entry[key] > 2**19).all() for entry in full.state.values())


def test_codes_that_were_dropped_are_not_taken_for_zeros():
    opt, params = trained(**SMALLEST)
    opt.state[params[1]]["exp_avg_codes"] = None
    assert_refused(opt, opt.step, ValueError, "lacks exp_avg")


def test_codes_reach_pytorchs_class_through_a_load_at_full_precision():
    opt, params = trained(**SMALLEST)
    full, stock = AdamW(params), torch.optim.AdamW(copy.deepcopy(params))
    full.load_state_dict(opt.state_dict())
    stock.load_state_dict(copy.deepcopy(full.state_dict()))
    train(full, [2]), train(stock, [2])
    torch.testing.assert_close(stock.param_groups[0]["params"], params)


@pytest.mark.parametrize("count", [2**24, 2**25 - 20])
def test_rounding_stays_fair_where_a_float32_count_would_stop(count):
    param = ones((2000,), torch.bfloat16)
    (opt := AdamW([param], 2**-11, betas=(0.0, 0.0), weight_decay=0, master_bits=16)).step()
    opt.state[param]["step"].fill_(count)
    param.data.fill_(1)
    for _ in range(64):
        opt.step()
    # A step is an eighth of the spacing below 1, so a weight stays through all with a chance of 2e-4.
    assert (param == 1).sum() <= 5 and 2**24 <= opt.state[param]["step"] < 2**25


def test_pytorchs_class_cannot_take_codes_for_moments():
    opt, params = trained(**SMALLEST)
    stock = torch.optim.AdamW(params)
    stock.load_state_dict(opt.state_dict())
    with pytest.raises(KeyError, match="exp_avg"):
        stock.step()
    assert_refused(opt, lambda: opt.load_state_dict(stock.state_dict()), ValueError, "exp_avg_codes")


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_a_dtype_without_compact_formats_is_refused(dtype):
    opt = AdamW([ones(), ones(dtype=dtype)], **SMALLEST)
    assert_refused(opt, opt.step, ValueError, "master_bits=24", "parameter 1")


def test_scales_of_another_length_are_refused():
    opt, params = trained(**SMALLEST)
    opt.state[params[1]]["exp_avg_sq_scales"] = torch.zeros(1, dtype=torch.uint8)
    give_gradients(params)
    assert_refused(opt, opt.step, ValueError, "exp_avg_sq_scales")


@pytest.mark.parametrize(("key", "value"), [("exp_avg_codes", -128), ("exp_avg_sq_scales", 255)])
def test_saved_codes_that_no_step_can_write_are_refused(key, value):
    opt, _ = trained(**SMALLEST)
    saved = copy.deepcopy(opt.state_dict())
    saved["state"][1][key][-1] = value
    assert_refused(opt, lambda: opt.load_state_dict(saved), ValueError, "parameter 1", str(value))
