"""accumulate_in_backward, in one process."""

import copy
import itertools
import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import fusestep as fs
from fusestep.torch import AdamW
from pytorch.backward.networks import Network, backward, in_mode, optimizer_for, outcome, train
from pytorch.oracle import assert_refused, contents, params_of, through_a_file
from support.interrupts import interrupt_at

MODE = "accumulate_in_backward"


def after(seeds, dtype=torch.bfloat16, **options):
    """The network and its optimizer, with these micro-batches pending."""
    model, optimizer, _ = in_mode(MODE, dtype, **options)
    for seed in seeds:
        backward(model, seed)
    return model, optimizer


def stepped(optimizer):
    optimizer.step()
    return contents(optimizer), outcome(optimizer)


@pytest.mark.parametrize(
    "dtype, options, arguments",
    [
        (torch.bfloat16, {"clip_global_norm": 1.0}, {"grad_multiplier": 1 / 3}),
        (torch.bfloat16, {"clip_global_norm": 1.0, "master_bits": 24, "moment_bits": 8}, {"known_norm": 7.0}),
        (torch.float16, {"clip_tensor_norm": 1.0}, {"grad_multiplier": 0.25}),
        (torch.float32, {"clip_value": 0.1, "clip_global_norm": 1.0}, {"grad_multiplier": 0.3}),
        (torch.float64, {"clip_value": 0.1}, {}),
    ],
)
def test_it_has_the_bits_of_the_array_optimizer_s_accumulate(dtype, options, arguments):
    model, twin = Network(dtype), Network(dtype)
    optimizer, expected = AdamW(model.parameters(), **options), fs.AdamW(list(twin.parameters()), **options)
    optimizer.accumulate_in_backward(model)
    for seeds in ([0, 1, 2], [3, 5], [4]):
        for seed in seeds:
            backward(model, seed)
            backward(twin, seed)
            expected.accumulate([param.grad for param in twin.parameters()])
            twin.zero_grad()
        optimizer.step(**arguments)
        result = expected.step(**arguments)
        assert outcome(optimizer) == (result.skipped, result.grad_norm, result.tensor_norms)
        masters = optimizer.master_weights(model).values()
        assert contents(list(masters)) == contents(list(map(torch.from_numpy, expected.master_weights())))


def test_a_tensor_of_many_chunks_is_measured_as_in_the_whole_table():
    model = torch.nn.ParameterList([torch.zeros(700_001), torch.zeros(90_000)])
    grads = [torch.randn_like(param) for param in model]
    optimizer = AdamW(model, clip_global_norm=1.0)
    optimizer.accumulate_in_backward(model)
    torch.autograd.backward(list(model), grads)
    optimizer.step()
    (expected := fs.AdamW(list(map(torch.zeros_like, grads)), clip_global_norm=1.0)).accumulate(grads)
    assert optimizer.last_step.grad_norm == expected.step().grad_norm


def test_many_micro_batches_lose_nothing_to_bfloat16():
    model = torch.nn.ParameterList([torch.ones(1, dtype=torch.bfloat16)])
    optimizer = AdamW(model, clip_global_norm=math.inf)
    optimizer.accumulate_in_backward(model)
    for _ in range(300):
        model[0].sum().backward()
    model[0].grad = torch.ones_like(model[0])
    optimizer.step()
    assert optimizer.last_step.grad_norm == 301 and model[0].grad is None
    before = contents(optimizer)
    assert stepped(optimizer) == (before, (False, 0.0, [0.0]))


def test_reentrant_checkpointing_adds_up_both_parts_of_a_shared_gradient():
    model = Network(reentrant=True)
    (optimizer := optimizer_for(model)).accumulate_in_backward(model)
    assert contents(train(model, optimizer, range(3))) == contents(train(*in_mode(None)[:2], range(3)))


@pytest.mark.parametrize("owner", ["model", "optimizer"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_drops_the_sums(owner, set_to_none):
    model, optimizer = after([1])
    backward(model, 0, math.nan)
    {"model": model, "optimizer": optimizer}[owner].zero_grad(set_to_none)
    assert not optimizer.state_dict()["state"]
    backward(model, 2)
    assert stepped(optimizer) == stepped(after([2])[1])


def test_a_layer_s_zero_grad_drops_only_its_own_sums():
    (model, optimizer), (twin, ordinary, _) = after([1], torch.float32), in_mode(None)
    backward(twin, 1)
    for network in (model, twin):
        network.shared.zero_grad()
        network.rare.zero_grad()
        backward(network, 0)
    assert stepped(optimizer) == stepped(ordinary)


def test_a_with_block_for_each_micro_batch_keeps_the_sums():
    model, optimizer, _ = in_mode(None, torch.bfloat16)
    for seed in (5, 0, 1):
        with optimizer.accumulate_in_backward(model):
            backward(model, seed)
        if seed == 5:
            model.zero_grad()
    assert stepped(optimizer) == stepped(after([0, 1])[1])


def test_a_group_added_between_micro_batches_keeps_the_others_sums():
    def run(add):
        model, optimizer = after([0])
        if add:
            optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(1))]})
        backward(model, 1)
        optimizer.step()
        return contents(list(model.parameters())), optimizer.last_step.grad_norm

    assert run(True) == run(False)


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("load_first", [False, True])
def test_a_pending_sum_is_saved_and_resumed(steps_before, load_first):
    model, optimizer = after([], clip_global_norm=1.0)
    train(model, optimizer, range(steps_before))
    assert not any("sum" in entry for entry in optimizer.state_dict()["state"].values())
    backward(model, 1)
    saved = through_a_file(optimizer.state_dict())
    twin, resumed, _ = in_mode(None, torch.bfloat16, clip_global_norm=1.0)
    twin.load_state_dict(model.state_dict())
    if not load_first:
        resumed.accumulate_in_backward(twin)
        backward(twin, 4)  # which the load replaces
    resumed.load_state_dict(saved)
    if load_first:
        resumed.accumulate_in_backward(twin)
    backward(model, 2)
    backward(twin, 2)
    assert stepped(resumed) == stepped(optimizer)


def test_a_copy_of_the_optimizer_takes_the_pending_sums_along():
    _, optimizer = after([0, 1])
    assert stepped(copy.deepcopy(optimizer)) == stepped(optimizer)


def test_a_saved_sum_of_another_shape_is_refused():
    _, optimizer = after([0])
    saved = through_a_file(optimizer.state_dict())
    saved["state"][0]["sum"] = torch.ones(3)
    assert_refused(optimizer, lambda: optimizer.load_state_dict(saved), ValueError, "sum", "shape")
    assert stepped(optimizer) == stepped(after([0])[1])


def test_a_distributed_checkpoint_neither_uses_up_nor_loses_a_pending_sum():
    model, optimizer = after([0])
    assert_refused(
        optimizer, lambda: get_optimizer_state_dict(model, optimizer), RuntimeError, "after step()"
    )
    assert stepped(optimizer) == stepped(after([0])[1])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_of_the_optimizer_itself_refuses_a_pending_sum(tmp_path):
    _, optimizer = after([0])
    with pytest.raises(RuntimeError, match="save after step"):
        dcp.save({"optimizer": optimizer}, checkpoint_id=tmp_path)


def test_a_refused_step_keeps_the_sums():
    _, optimizer = after([0, 1])
    with pytest.raises(ValueError, match="grad_multiplier"):
        optimizer.step(grad_multiplier=math.nan)
    assert stepped(optimizer) == stepped(after([0, 1])[1])


def pair(steps):
    model = torch.nn.ParameterList([torch.ones(2), torch.ones(2)])
    optimizer = AdamW(model, clip_global_norm=math.inf)
    optimizer.accumulate_in_backward(model)
    for _ in range(steps):
        torch.autograd.backward(list(model), [torch.tensor([3.0, 4.0])] * 2)
        optimizer.step()
    return model, optimizer


@pytest.mark.parametrize("steps", [0, 1])
def test_after_an_interrupt_in_backward_each_gradient_counts_once_or_not_at_all(steps):
    for position in itertools.count():
        model, optimizer = pair(steps)
        with interrupt_at(position, "torch") as place:
            torch.autograd.backward(list(model), [torch.tensor([3.0, 4.0])] * 2)
        if not place:
            break
        torch.autograd.backward(list(model), [torch.tensor([6.0, 8.0])] * 2)
        optimizer.step()
        assert set(optimizer.last_step.tensor_norms.values()) <= {10.0, 15.0}, place
    assert position > 0


def test_after_an_interrupt_in_the_step_the_sums_are_used_exactly_once():
    expected = contents(pair(2)[1])
    for position in itertools.count():
        _, optimizer = pair(1)
        torch.autograd.backward(params_of(optimizer), [torch.tensor([3.0, 4.0])] * 2)
        with interrupt_at(position, "torch") as place:
            optimizer.step()
        if not place:
            break
        assert stepped(optimizer)[0] == expected, place
    assert position > 0
