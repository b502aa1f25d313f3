"""What was trained into the masters of 16-bit weights can be exported, restored and widened."""

import copy

import pytest
import torch
from torch import nn

from fusestep.torch import AdamW
from pytorch.oracle import (
    assert_refused,
    checked_step,
    contents,
    each_dtype,
    full_weight,
    through_a_file,
    train,
)

each_narrow_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def network(dtype, seed=0):
    """With tied weights, buffers, and a frozen bias that no optimizer is given."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)).to(dtype)
    model[2].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    return model


def fresh(dtype, seed=0, **options):
    model = network(dtype, seed)
    return model, AdamW([param for param in model.parameters() if param.requires_grad], **options)


def trained_network(dtype, **options):
    model, opt = fresh(dtype, **options)
    return model, train(opt, range(3))


@each_dtype
def test_the_export_is_the_state_dict_with_copies_of_the_masters(dtype):
    model, opt = trained_network(dtype)
    exported, plain = opt.master_weights(model), model.state_dict()
    assert list(exported) == list(plain) and exported._metadata == plain._metadata
    for name, param in model.named_parameters():
        if param.requires_grad:
            assert exported[name].dtype == torch.promote_types(dtype, torch.float32)
            assert exported[name].tolist() == full_weight(opt, param).tolist()
            assert exported[name].data_ptr() != param.data_ptr()
    assert exported["2.weight"] is exported["0.weight"]
    assert not any(tensor.requires_grad for tensor in exported.values())
    assert contents([exported["2.bias"], exported["1.running_var"]]) == contents(
        [plain["2.bias"], plain["1.running_var"]]
    )


@each_dtype
@pytest.mark.parametrize("steps", [0, 2])
def test_masters_that_are_set_come_back_exactly_and_train_on(dtype, steps):
    source = network(torch.float32, seed=1)
    source[1].running_mean += 2
    model, opt = fresh(dtype)
    train(opt, range(steps)).zero_grad()
    version = model[0].weight._version
    opt.set_master_weights(model, source.state_dict())
    # Hosts save and load an optimizer before its first step.
    opt.load_state_dict(through_a_file(opt.state_dict()))
    assert opt.master_weights(model)["0.weight"].tolist() == source[0].weight.tolist()
    assert torch.equal(model[0].weight, source[0].weight.to(dtype)) and model[0].weight._version > version
    assert (model[1].running_mean == 2).all() and torch.equal(model[2].bias, source[2].bias.to(dtype))
    train(opt, [5], checked_step)


@pytest.mark.parametrize(("bits", "error"), [(24, 2**-16), (16, 2**-8)])
def test_compact_masters_keep_the_bits_that_they_have(bits, error):
    source, (model, opt) = network(torch.float32, seed=1), fresh(torch.bfloat16, master_bits=bits)
    opt.set_master_weights(model, source.state_dict())
    torch.testing.assert_close(opt.master_weights(model)["0.weight"], source[0].weight, rtol=error, atol=0)


def test_one_name_of_a_tied_weight_is_enough():
    source, (model, opt) = network(torch.float32, seed=1), fresh(torch.bfloat16)
    opt.set_master_weights(model, {name: x for name, x in source.state_dict().items() if name != "0.weight"})
    assert torch.equal(opt.master_weights(model)["0.weight"], source[0].weight)


@pytest.mark.parametrize(
    ("error", "word", "damage"),
    [
        (ValueError, "lacks '1.bias'", lambda state: state.pop("1.bias")),
        (ValueError, "no 'extra'", lambda state: state.update(extra=torch.ones(1))),
        (ValueError, "shape", lambda state: state.update({"2.bias": torch.ones(1)})),
        (TypeError, "must be a tensor", lambda state: state.update({"1.bias": [1.0] * 4})),
        (ValueError, "meta", lambda state: state.update({"1.bias": torch.ones(4, device="meta")})),
    ],
    ids=["missing", "unknown", "shape", "list", "meta"],
)
def test_a_dict_that_does_not_fit_changes_nothing(error, word, damage):
    state, (model, opt) = network(torch.float32, seed=1).state_dict(), fresh(torch.bfloat16)
    damage(state)
    before = contents(model.state_dict())
    assert_refused(opt, lambda: opt.set_master_weights(model, state), error, word)
    assert contents(model.state_dict()) == before


def test_another_model_is_refused():
    model, opt = trained_network(torch.bfloat16)
    with pytest.raises(ValueError, match="none of this optimizer's"):
        opt.master_weights(copy.deepcopy(model))


@each_narrow_dtype
@pytest.mark.parametrize("wide", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("reloaded", [False, True], ids=["as widened", "with the export loaded"])
def test_widening_the_model_keeps_the_masters_and_adds_them_once(dtype, wide, reloaded):
    model, opt = trained_network(dtype)
    masters = opt.master_weights(model)
    assert not torch.equal(masters["0.weight"], model[0].weight.float())
    model.to(wide)
    if reloaded:
        model.load_state_dict(masters)
    assert opt.master_weights(model)["0.weight"].tolist() == masters["0.weight"].tolist()
    opt.param_groups[0]["lr"] = 0
    train(opt, range(2))
    assert model[0].weight.tolist() == masters["0.weight"].tolist()


@each_narrow_dtype
@pytest.mark.parametrize("route", ["step", "load"])
def test_a_host_that_prunes_pytorchs_keys_drops_the_stale_master(dtype, route):
    opt = train(AdamW([old := nn.Parameter(torch.ones(6, 3, dtype=dtype))]), range(2))
    entry = opt.state.pop(old)
    entry.update({key: entry[key][::2] for key in ("exp_avg", "exp_avg_sq")})
    new = opt.param_groups[0]["params"][0] = nn.Parameter(old.detach()[::2].clone())
    opt.state[new] = entry
    if route == "load":
        opt.load_state_dict(through_a_file(opt.state_dict()))
    before, opt.param_groups[0]["lr"] = new.tolist(), 0
    train(opt, [2])
    assert full_weight(opt, new).tolist() == before and opt.state[new]["step"] == 3
