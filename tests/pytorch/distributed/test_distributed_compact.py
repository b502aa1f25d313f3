"""Compact state on several ranks: the bits of one process, and noise that only replicas share."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Replicate, Shard

from fusestep.torch import AdamW
from pytorch.distributed.ranks import on_ranks
from pytorch.distributed.twins import (
    assert_same_training,
    from_all_ranks,
    load,
    network,
    replicated,
    sharded,
    spread,
    state_of,
    train,
    with_gradient,
)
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


@on_ranks(2)
def test_8_bit_moments_are_refused_on_shards():
    opt = AdamW([with_gradient(spread(torch.ones(64)))], moment_bits=8)
    with pytest.raises(ValueError, match=r"DTensor.*moment_bits=16"):
        opt.step()
    assert not opt.state
