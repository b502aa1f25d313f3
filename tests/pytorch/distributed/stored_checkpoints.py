"""The run whose distributed checkpoints each release stores. Stored files depend on it, so only add to it."""

import contextlib
import shutil
import tempfile

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard

from fusestep.torch import AdamW
from pytorch.distributed.ranks import run_on_ranks
from pytorch.distributed.twins import everything, mesh, spread_like, state_of

LAYOUTS = {"nested": {}, "flattened": {"flatten_optimizer_state_dict": True}}
# By layer: its dtype, whether it is sharded, and its group's keywords.
LAYERS = [
    (torch.float32, True, {}),
    (torch.bfloat16, True, {}),
    (torch.float16, True, {}),
    (torch.bfloat16, True, {"master_bits": 24, "moment_bits": 16}),
    (torch.bfloat16, False, {"master_bits": 16, "moment_bits": 8}),
]
SHAPE = (5, 8)
STEPS_BEFORE, STEPS_AFTER = range(3), range(3, 5)


def _values(seed, dtype):
    """From integers, since PyTorch may change its random streams."""
    spread = (torch.arange(40) * 7919 + seed * 104729) ** 2 % 2003
    return ((spread - 1001) / 1024).reshape(SHAPE).to(dtype)


def start(**options):
    model, groups = torch.nn.Sequential(), []
    for dtype, is_sharded, keywords in LAYERS:
        model.append(layer := torch.nn.Linear(*SHAPE[::-1], bias=False, dtype=dtype))
        torch.nn.init.ones_(layer.weight)
        if is_sharded:
            fully_shard(layer, mesh=mesh())
        groups.append({"params": [layer.weight], **keywords})
    return model, AdamW(groups, amsgrad=True, **options)


def train(model, optimizer, steps):
    """Returns all weights and state afterwards."""
    for step in steps:
        for index, param in enumerate(model.parameters()):
            param.grad = spread_like(param, _values(10 * step + index, param.dtype))
        optimizer.step()
    optimizer.zero_grad()
    return everything(optimizer)


def _save(scratch, folder):
    model, optimizer = start(lr=0.01, betas=[0.8, 0.95], clip_global_norm=1.0, seed=7)
    train(model, optimizer, STEPS_BEFORE)
    # A checkpoint records its own path, so that is a relative one.
    with contextlib.chdir(scratch):
        for layout, options in LAYOUTS.items():
            dcp.save(state_of(model, optimizer, **options), checkpoint_id=layout)
    resumed = train(model, optimizer, STEPS_AFTER)
    if dist.get_rank() == 0:
        np.savez_compressed(f"{scratch}/resumed.npz", **resumed)
        shutil.make_archive(str(folder / "torch-distributed"), "xztar", scratch, owner="root", group="root")


def store(folder):
    """Writes torch-distributed.tar.xz from two ranks: a checkpoint in each layout, and what came of it."""
    with tempfile.TemporaryDirectory() as scratch:
        run_on_ranks(2, _save, scratch=scratch, folder=folder.resolve())
