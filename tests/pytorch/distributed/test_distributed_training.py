"""Real models under DistributedDataParallel and fully_shard train as they do in one process."""

import functools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from fusestep import rules
from fusestep.torch import SGD, AdamW, Optimizer, _stepper, clip_grad_norm_
from pytorch.distributed.ranks import on_ranks
from pytorch.distributed.twins import (
    assert_same_records,
    assert_same_training,
    copy_gradients,
    everything,
    from_all_ranks,
    loss,
    mesh,
    network,
    over_dtypes,
    replicated,
    sharded,
    state_of,
    train,
    twins_of,
)
from support.snapshots import refused

OPTIONS = {
    "no clip": {},
    "global norm": {"clip_global_norm": 0.1},
    "tensor norm": {"clip_tensor_norm": 0.1, "amsgrad": True},
    "value and norm": {"clip_value": 0.05, "clip_global_norm": 0.1},
}


def average_both_batches(model, step):
    """Halving is exact and one addition has no order, so this is what two ranks' reduction gives."""
    for rank in range(2):
        loss(model, step, rank).backward()
    for param in model.parameters():
        param.grad /= 2


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@over_dtypes(torch.float32, torch.bfloat16)
@pytest.mark.parametrize("wrap", [replicated, sharded])
@on_ranks(2)
def test_two_ranks_train_as_one_process_does(wrap, dtype, options):
    model, alone = wrap(network(dtype)), network(dtype)
    optimizer, twin = AdamW(model.parameters(), **options), AdamW(alone.parameters(), **options)
    for step in range(3):
        optimizer.zero_grad()
        twin.zero_grad()
        loss(model, step, dist.get_rank()).backward()
        average_both_batches(alone, step)
        optimizer.step()
        twin.step()
        assert not options or twin.last_step.grad_norm > 0.1
    assert_same_training(optimizer, twin)


@on_ranks(2)
def test_the_network_has_an_uneven_and_an_empty_shard():
    model = sharded(network())
    assert from_all_ranks([len(model[i].weight.to_local()) for i in (0, 4)]) == [[19, 1], [18, 0]]


def follow_with_gathered_gradients(model, optimizer, options, rank):
    params = list(model.parameters())
    twins = twins_of(params)
    twin = AdamW(twins, **options, norm_group="self")
    for step in range(2):
        optimizer.zero_grad()
        loss(model, step, rank).backward()
        copy_gradients(params, twins)
        optimizer.step()
        twin.step()
    assert_same_training(optimizer, twin)


@on_ranks(2)
def test_float32_shards_train_under_a_bfloat16_policy():
    model = sharded(network(), mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    options = OPTIONS["global norm"]
    follow_with_gathered_gradients(model, AdamW(model.parameters(), **options), options, dist.get_rank())


@pytest.mark.parametrize("round_trip", [False, True])
@on_ranks(2)
def test_parameters_may_be_swapped_for_dtensors_after_construction(round_trip):
    model, options = network(torch.bfloat16), OPTIONS["global norm"]
    optimizer = AdamW(model.parameters(), **options)
    if round_trip:
        optimizer.load_state_dict(optimizer.state_dict())
    optimizer.param_groups[0]["params"][:] = sharded(model).parameters()
    follow_with_gathered_gradients(model, optimizer, options, dist.get_rank())


@over_dtypes(torch.float32, torch.bfloat16)
@on_ranks(2)
def test_the_table_is_built_once_under_fully_shard(dtype):
    model = sharded(network(dtype))
    optimizer = AdamW(model.parameters(), clip_global_norm=1)
    with mock.patch.object(_stepper, "ParameterTable", wraps=_stepper.ParameterTable) as table:
        for step in range(4):
            optimizer.zero_grad()
            loss(model, step, dist.get_rank()).backward()
            optimizer.step()
    assert table.call_count == 1


@pytest.mark.parametrize(
    ("wrap", "options", "collectives"),
    [
        (sharded, {}, 0),
        (sharded, {"clip_value": 1}, 0),
        (sharded, {"skip_nonfinite": True}, 1),
        (sharded, {"clip_tensor_norm": 1}, 1),
        (sharded, {"clip_global_norm": 1, "clip_value": 1, "skip_nonfinite": True}, 1),
        (replicated, {"clip_global_norm": 1, "skip_nonfinite": True}, 0),
    ],
)
@on_ranks(2)
def test_a_step_makes_at_most_one_collective_of_any_kind(wrap, options, collectives):
    model = wrap(network(torch.bfloat16))
    optimizer = AdamW(model.parameters(), **options)
    for step in range(2):
        loss(model, step, dist.get_rank()).backward()
        with CommDebugMode() as traffic:
            optimizer.step()
        assert traffic.get_total_counts() == collectives


@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("options", [{}, OPTIONS["global norm"]], ids=["no clip", "global norm"])
@on_ranks(2)
def test_under_a_scaler_an_overflow_on_one_rank_makes_both_skip_and_back_off(options, unscale_first):
    model, alone = sharded(network()), network()
    optimizer, twin = AdamW(model.parameters(), **options), AdamW(alone.parameters(), **options)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for step in range(3):
        overflows, before = step == 1, everything(optimizer)
        optimizer.zero_grad()
        scaler.scale(loss(model, step, dist.get_rank())).backward()
        if overflows and dist.get_rank() == 1:
            model[2].bias.grad.to_local()[-1] = math.inf
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        assert optimizer.last_step.skipped == overflows
        if overflows:
            assert_same_records(everything(optimizer), before)
        else:
            twin.zero_grad()
            average_both_batches(alone, step)
            twin.step()
    assert scaler.get_scale() == 512
    assert_same_training(optimizer, twin)


def flattened(use_orig_params):
    model = FullyShardedDataParallel(
        network(), device_id=torch.device("cpu"), use_orig_params=use_orig_params
    )
    loss(model, 0, dist.get_rank()).backward()
    return list(model.parameters())


@pytest.mark.parametrize("use_orig_params", [False, True])
@on_ranks(2)
def test_flat_parameters_are_refused_whatever_needs_all_ranks(use_orig_params):
    params = flattened(use_orig_params)
    for options in ({"clip_global_norm": 1}, {"clip_tensor_norm": 1}, {"skip_nonfinite": True}):
        optimizer = AdamW(params, **options)
        with refused(ValueError, "FullyShardedDataParallel", "fully_shard", unchanged=params):
            optimizer.step()
        assert not optimizer.state
    grads = [param.grad for param in params]
    with refused(ValueError, "FullyShardedDataParallel", unchanged=grads):
        clip_grad_norm_(params, 1e-3)


@pytest.mark.parametrize("use_orig_params", [False, True])
@on_ranks(2)
def test_flat_parameters_train_without_a_norm(use_orig_params):
    params = flattened(use_orig_params)
    optimizer, twin = AdamW(params), AdamW(twins_of(params))
    optimizer.step()
    twin.step()
    assert_same_training(optimizer, twin)


def tensor_parallel(model, over):
    """The first layer is left whole, and the last one's bias is replicated."""
    return parallelize_module(model, over, {"2": ColwiseParallel(), "4": RowwiseParallel()})


LAYOUTS = {
    "hybrid sharding": lambda model: sharded(model, mesh(2, 2)),
    "tensor parallel": lambda model: tensor_parallel(model, mesh(2, 2)["tensor"]),
    "both": lambda model: sharded(tensor_parallel(model, mesh(2, 2)["tensor"]), mesh(2, 2)["data"]),
}


@pytest.mark.parametrize("clip", ["global norm", "tensor norm"])
@pytest.mark.parametrize("layout", LAYOUTS)
@on_ranks(4)
def test_a_two_dimensional_mesh_trains_as_one_process_does(layout, clip):
    model = LAYOUTS[layout](network(torch.bfloat16))
    # Without a reduction over the data axis, each pair of ranks trains a model of its own.
    norm_group = "self" if layout == "tensor parallel" else None
    optimizer = AdamW(model.parameters(), norm_group=norm_group, **OPTIONS[clip])
    follow_with_gathered_gradients(model, optimizer, OPTIONS[clip], mesh(2, 2).get_local_rank("data"))


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
        functools.partial(Optimizer, rule=rules.lion),
    ],
    ids=["SGD", "lion"],
)
@on_ranks(2)
def test_another_rule_trains_shards_and_resumes_as_one_process_does(make):
    model, alone = sharded(network(torch.bfloat16)), network(torch.bfloat16)
    optimizer, twin = (make(each.parameters(), clip_global_norm=0.1) for each in (model, alone))
    saved = state_of(model, train(optimizer, range(2)), full_state_dict=True)
    model = sharded(network(torch.bfloat16, seed=1))
    optimizer = make(model.parameters(), clip_global_norm=0.1)
    set_state_dict(model, optimizer, **saved, options=StateDictOptions(full_state_dict=True))
    assert_same_training(train(optimizer, [2]), train(twin, range(3)))
