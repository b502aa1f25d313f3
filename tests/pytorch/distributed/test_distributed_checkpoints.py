"""torch.distributed.checkpoint saves the state, and reshards it without changing a bit."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)

from fusestep.torch import AdamW
from pytorch.distributed.ranks import on_ranks, run_on_ranks
from pytorch.distributed.twins import (
    assert_same_records,
    assert_same_training,
    everything,
    load,
    mesh,
    network,
    over_dtypes,
    replicated,
    sharded,
    state_of,
    train,
    whole,
)

OPTIONS = {"lr": 1e-2, "amsgrad": True, "clip_global_norm": 0.5}


def hybrid(model):
    return sharded(model, mesh(2, 2))


def uninterrupted(dtype, steps):
    return train(AdamW(network(dtype).parameters(), **OPTIONS), range(steps))


def assert_resumes(optimizer, dtype):
    expected = everything(uninterrupted(dtype, 2))
    assert dtype != torch.bfloat16 or expected["residual[0]"].any()
    assert_same_records(everything(optimizer), expected)
    assert_same_training(train(optimizer, range(2, 4)), uninterrupted(dtype, 4))


def save_halfway(wrap, dtype, folder, **options):
    model = wrap(network(dtype))
    optimizer = train(AdamW(model.parameters(), **OPTIONS), range(2))
    dcp.save(state_of(model, optimizer, **options), checkpoint_id=folder)
    assert_resumes(optimizer, dtype)


def resume(wrap, dtype, folder, **options):
    # The rate and the clip must come from the checkpoint, like the weights.
    model = wrap(network(dtype, seed=1))
    optimizer = AdamW(model.parameters(), amsgrad=True)
    load(model, optimizer, folder, **options)
    assert_resumes(optimizer, dtype)


@over_dtypes(torch.float32, torch.bfloat16, torch.float16)
@pytest.mark.parametrize(
    ("saving_size", "saving_wrap", "size", "wrap"),
    [(2, sharded, 4, sharded), (4, hybrid, 2, sharded), (2, sharded, 1, replicated)],
)
def test_training_resumes_bit_for_bit_at_another_world_size(
    saving_size, saving_wrap, size, wrap, dtype, tmp_path
):
    run_on_ranks(saving_size, save_halfway, wrap=saving_wrap, dtype=dtype, folder=tmp_path)
    run_on_ranks(size, resume, wrap=wrap, dtype=dtype, folder=tmp_path)


@on_ranks(2)
def test_a_flattened_state_dict_resumes(tmp_path):
    save_halfway(sharded, torch.bfloat16, tmp_path, flatten_optimizer_state_dict=True)
    resume(sharded, torch.bfloat16, tmp_path, flatten_optimizer_state_dict=True)


@on_ranks(2)
def test_a_running_optimizer_rolls_back_to_a_checkpoint(tmp_path):
    save_halfway(sharded, torch.bfloat16, tmp_path)
    model = sharded(network(torch.bfloat16, seed=1))
    optimizer = train(AdamW(model.parameters(), **OPTIONS), range(5, 8))
    load(model, optimizer, tmp_path)
    assert_resumes(optimizer, torch.bfloat16)


@over_dtypes(torch.float32, torch.bfloat16, torch.float16)
@on_ranks(2)
def test_a_full_state_dict_resumes_in_one_process(dtype):
    model, alone = sharded(network(dtype)), network(dtype, seed=1)
    state = state_of(model, train(AdamW(model.parameters(), **OPTIONS), range(2)), full_state_dict=True)
    optimizer = AdamW(alone.parameters())
    set_state_dict(alone, optimizer, **state)
    assert_resumes(optimizer, dtype)


def state_without_ranks(dtype):
    assert not dist.is_initialized()
    alone = network(dtype)
    return state_of(alone, train(AdamW(alone.parameters(), **OPTIONS), range(2)))


def resume_from_full_state(dtype, path, broadcast):
    model, state = sharded(network(dtype, seed=1)), torch.load(path, weights_only=True)
    if broadcast and dist.get_rank() != 0:
        state = {key: {} for key in state}
    optimizer = AdamW(model.parameters(), amsgrad=True)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
    # set_state_dict would leave out the model on a rank that passes no weights, and the broadcast would hang.
    set_optimizer_state_dict(model, optimizer, state["optim_state_dict"], options=options)
    set_model_state_dict(model, state["model_state_dict"], options=options)
    assert_resumes(optimizer, dtype)


@pytest.mark.parametrize("broadcast", [False, True])
@over_dtypes(torch.float32, torch.bfloat16, torch.float16)
def test_a_full_state_dict_from_one_process_is_sharded(dtype, broadcast, tmp_path):
    state = state_without_ranks(dtype)
    # The step that the manual asks for, since PyTorch sends these through a collective.
    for entry in state["optim_state_dict"]["state"].values():
        entry.update({key: value.int() for key, value in entry.items() if key == "residual"})
    torch.save(state, tmp_path / "state.pt")
    run_on_ranks(2, resume_from_full_state, dtype=dtype, path=tmp_path / "state.pt", broadcast=broadcast)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint_moves_between_ranks_and_a_process_without_any(tmp_path):
    dcp.save(state_without_ranks(torch.bfloat16), checkpoint_id=tmp_path / "alone")
    run_on_ranks(2, resume, wrap=sharded, dtype=torch.bfloat16, folder=tmp_path / "alone")
    run_on_ranks(2, save_halfway, wrap=sharded, dtype=torch.bfloat16, folder=tmp_path / "sharded")
    resume(lambda model: model, torch.bfloat16, tmp_path / "sharded")


@on_ranks(2)
def test_every_bit_pattern_of_a_residual_survives_gathering_and_sharding():
    def layer():
        return torch.nn.Sequential(torch.nn.Linear(255, 259, bias=False, dtype=torch.bfloat16))

    alone, model = layer(), sharded(layer())
    source, optimizer = train(AdamW(alone.parameters()), [0]), AdamW(model.parameters())
    residual = source.state[alone[0].weight]["residual"].view(torch.int16)
    residual.copy_(torch.arange(residual.numel()).view(residual.shape))
    expected = everything(source)
    options = StateDictOptions(full_state_dict=True)
    set_state_dict(model, optimizer, **state_of(alone, source), options=options)
    target = AdamW(alone.parameters())
    set_state_dict(alone, target, **state_of(model, optimizer, full_state_dict=True))
    assert_same_records(everything(target), expected)


def assert_same_moments(optimizer, source):
    for ours, theirs in zip(optimizer.state.values(), source.state.values(), strict=True):
        for key in ("step", "exp_avg", "exp_avg_sq"):
            assert ours[key].dtype == torch.float32
            assert torch.equal(whole(ours[key]), whole(theirs[key]).float())


@over_dtypes(torch.float32, torch.bfloat16, torch.float16)
@on_ranks(2)
def test_pytorchs_checkpoint_loads_once_missing_keys_are_allowed(dtype, tmp_path):
    theirs, model = sharded(network(dtype)), sharded(network(dtype, seed=1))
    source = train(torch.optim.AdamW(theirs.parameters(), lr=0.25, eps=1e-3), range(2))
    dcp.save(state_of(theirs, source), checkpoint_id=tmp_path)
    optimizer = AdamW(model.parameters(), clip_global_norm=0.5)
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        load(model, optimizer, tmp_path)

    load(model, optimizer, tmp_path, dcp.DefaultLoadPlanner(allow_partial_load=True))
    assert_same_moments(optimizer, source)
    assert [optimizer.param_groups[0][key] for key in ("lr", "clip_global_norm")] == [0.25, 0.5]

    # Whatever the missing masters were left holding, training goes on as after a plain load.
    alone = network(dtype)
    full = state_of(theirs, source, full_state_dict=True)
    alone.load_state_dict(full["model_state_dict"])
    twin = AdamW(alone.parameters(), clip_global_norm=0.5)
    twin.load_state_dict(full["optim_state_dict"])
    assert_same_training(train(optimizer, [2]), train(twin, [2]))


@on_ranks(2)
def test_pytorch_loads_our_checkpoint_as_it_is(tmp_path):
    model, theirs = sharded(network()), sharded(network(seed=1))
    source = train(AdamW(model.parameters(), clip_global_norm=0.5), range(2))
    dcp.save(state_of(model, source), checkpoint_id=tmp_path)
    optimizer = torch.optim.AdamW(theirs.parameters())
    load(theirs, optimizer, tmp_path)
    assert_same_moments(optimizer, source)
