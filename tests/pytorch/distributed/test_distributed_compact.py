"""Compact state on several ranks: the bits of one process, and noise that only replicas share."""

import gc

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_state_dict
from torch.distributed.tensor import Replicate, Shard

from fusestep.torch import AdamW
from pytorch.distributed.ranks import on_ranks, run_on_ranks
from pytorch.distributed.twins import (
    assert_same_records,
    assert_same_training,
    everything,
    from_all_ranks,
    load,
    local,
    network,
    random,
    replicated,
    sharded,
    spread,
    state_of,
    train,
    whole,
    with_gradient,
)
from pytorch.oracle import MOMENTS
from support.compact import keywords

OPTIONS = {"amsgrad": True, "clip_global_norm": 1.0, "seed": 5}


def sharded_run(wrap, bits, steps, seed=0):
    model = wrap(network(torch.bfloat16, seed))
    return model, train(AdamW(model.parameters(), **keywords(*bits), **OPTIONS), steps)


@pytest.mark.parametrize(("wrap", "bits"), [(sharded, (24, 16)), (sharded, (16, 16)), (replicated, (24, 8))])
@on_ranks(2)
def test_two_ranks_have_the_bits_of_one_process_through_a_checkpoint(wrap, bits, tmp_path):
    dcp.save(state_of(*sharded_run(wrap, bits, range(2))), checkpoint_id=tmp_path)
    model, opt = sharded_run(wrap, bits, (), seed=1)
    load(model, opt, tmp_path)
    _, alone = sharded_run(lambda model: model, bits, range(4))
    assert_same_training(train(opt, range(2, 4)), alone)


@on_ranks(2)
def test_replicas_share_their_noise_and_columns_do_not():
    for placement, alike in ((Replicate(), True), (Shard(1), False)):
        param = with_gradient(spread(torch.ones(40, 40, dtype=torch.bfloat16), [placement]))
        AdamW([param], master_bits=16).step()
        first, second = from_all_ranks(param.to_local().tolist())
        assert (first == second) == alike


def eight_bit_run(steps, seed=0):
    return sharded_run(sharded, (24, 8), steps, seed)


def decoded_moments(opt):
    """Whole tensors, by way of the state dict."""
    entries = opt.state_dict()["state"].values()
    return [[whole(entry[key]).float() for key in MOMENTS.values()] for entry in entries]


@on_ranks(2)
def test_8_bit_shards_of_whole_blocks_have_the_bits_of_one_process():
    def run(param):
        opt = train(AdamW([torch.nn.Parameter(param)], **keywords(24, 8), **OPTIONS), range(3))
        return {key: x for key, x in everything(opt).items() if "scales" not in key}

    weight = random((3, 64), 0, torch.bfloat16)
    assert_same_records(run(spread(weight)), run(weight))


@on_ranks(2)
def test_each_uneven_8_bit_shard_steps_as_a_tensor_of_its_own():
    model, opt = eight_bit_run([0])
    exact_model, full = sharded_run(sharded, (32, 32), [0])
    # The first update is made from moments that are not rounded yet. 24-bit masters round 8 bits away.
    for ours, exact in zip(
        opt.master_weights(model).values(), full.master_weights(exact_model).values(), strict=True
    ):
        torch.testing.assert_close(whole(ours), whole(exact), rtol=2**-15, atol=0)
    for param, entry in opt.state.items():
        assert entry["exp_avg_scales"].shape == (-(-local(param).numel() // 32),)
    # A code has three bits of fraction.
    torch.testing.assert_close(decoded_moments(opt), decoded_moments(full), rtol=2**-3, atol=0)


@pytest.mark.parametrize("options", [{}, {"flatten_optimizer_state_dict": True}], ids=["nested", "flat"])
@on_ranks(2)
def test_uneven_8_bit_shards_resume_bit_for_bit(options, tmp_path):
    model, first = eight_bit_run(range(2))
    dcp.save(state_of(model, first, **options), checkpoint_id=tmp_path)
    model, opt = eight_bit_run((), seed=1)
    load(model, opt, tmp_path, **options)
    assert_same_training(train(opt, range(2, 4)), train(first, range(2, 4)))


def save_8_bit_shards(folder):
    model, opt = eight_bit_run(range(2))
    dcp.save(state_of(model, opt), checkpoint_id=folder / "shards")
    expected = decoded_moments(opt)
    if torch.distributed.get_rank() == 0:
        torch.save(expected, folder / "moments.pt")


def resume_8_bit_shards(folder):
    model, opt = eight_bit_run((), seed=1)
    load(model, opt, folder / "shards")
    # No value is so far below its new block's largest that it would be lost.
    torch.testing.assert_close(decoded_moments(opt), torch.load(folder / "moments.pt"), rtol=0, atol=0)
    train(opt, [2])
    assert all(entry["step"] == 3 and "exp_avg_codes" in entry for entry in opt.state.values())


@pytest.mark.parametrize("size", [1, 4])
def test_8_bit_shards_resume_at_another_world_size(size, tmp_path):
    run_on_ranks(2, save_8_bit_shards, folder=tmp_path)
    run_on_ranks(size, resume_8_bit_shards, folder=tmp_path)


@pytest.mark.parametrize("wrap", [sharded, replicated])
@pytest.mark.parametrize("bits", [(24, 8), (32, 32)], ids=str)
@on_ranks(2)
def test_a_full_8_bit_state_is_not_mistaken_for_the_zeros_of_the_template(bits, wrap):
    alone, source = sharded_run(lambda model: model, (24, 8), range(2))
    model, opt = sharded_run(wrap, bits, (), seed=1)
    set_state_dict(model, opt, **state_of(alone, source), options=StateDictOptions(full_state_dict=True))
    masters = [
        list(map(whole, each.master_weights(its).values())) for each, its in ((opt, model), (source, alone))
    ]
    torch.testing.assert_close(*masters, rtol=0, atol=0)
    (expected := AdamW(alone.parameters())).load_state_dict(source.state_dict())
    if wrap is replicated:
        (decoding := AdamW(model.parameters())).load_state_dict(opt.state_dict())
        opt = decoding
    torch.testing.assert_close(decoded_moments(opt), decoded_moments(expected), rtol=0, atol=0)


@pytest.mark.parametrize("kept", [False, True], ids=["dict dropped", "dict kept"])
@pytest.mark.parametrize(("wrap", "bits"), [(replicated, (32, 32)), (sharded, (32, 32)), (sharded, (32, 8))])
@on_ranks(2)
def test_a_load_in_place_restores_what_the_state_dict_holds_as_copies(wrap, bits, kept, tmp_path):
    model, opt = sharded_run(wrap, bits, range(2))
    dcp.save({"model": model.state_dict(), "optimizer": opt.state_dict()}, checkpoint_id=tmp_path)
    state = {"model": model.state_dict(), "optimizer": opt.state_dict()}
    expected = everything(train(opt, [2]))
    dcp.load(state, checkpoint_id=tmp_path)
    if not kept:
        del state
        gc.collect()
        assert not opt._exports.outstanding
    assert_same_records(everything(train(opt, [2])), expected)


@on_ranks(2)
def test_a_state_dict_that_is_only_kept_rolls_nothing_back():
    (_, opt), (_, twin) = (sharded_run(sharded, (32, 8), range(2)) for _ in range(2))
    state = opt.state_dict()
    train(opt, [2])
    del state
    assert_same_training(train(opt, [3]), train(twin, [2, 3]))
