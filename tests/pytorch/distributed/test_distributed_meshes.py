"""Meshes of several dimensions, and their slices, on four ranks."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from fusestep.torch import AdamW
from pytorch.distributed.ranks import on_ranks
from pytorch.distributed.twins import (
    NORM_CLIPS,
    all_reduces,
    from_all_ranks,
    give_gradients,
    local,
    mesh,
    random,
    spread,
    step_beside_twin,
    with_gradient,
)
from support.snapshots import refused


def over_a_square():
    square = mesh(2, 2)
    layouts = [
        ([Shard(0), Shard(1)], square),
        ([Replicate(), Shard(0)], square),
        ([Shard(1), Replicate()], square),
        ([Replicate(), Replicate()], square),
        ([Shard(0)], square["data"]),
        ([Shard(1)], square["tensor"]),
        ([Replicate()], square["tensor"]),
        ([Shard(0)], mesh()),
    ]
    params = [torch.nn.Parameter(spread(random((3, 5), 0), *layout)) for layout in layouts]
    give_gradients(params, 1)
    return params


@pytest.mark.parametrize("clip", NORM_CLIPS)
@on_ranks(4)
def test_a_square_mesh_and_its_slices_need_one_all_reduce(clip):
    params = over_a_square()
    with all_reduces() as spy:
        norm = step_beside_twin(params, **{clip: 1}).grad_norm
    assert spy.call_count == 1
    assert from_all_ranks(norm) == [norm] * 4


@pytest.mark.parametrize("culprit", range(4))
@on_ranks(4)
def test_an_overflow_in_any_copy_of_a_slice_makes_all_skip(culprit):
    params = over_a_square()
    if dist.get_rank() == culprit:
        params[5].grad.to_local()[0] = math.nan
    optimizer = AdamW(params, clip_global_norm=1)
    optimizer.step()
    assert optimizer.last_step.skipped


@pytest.mark.parametrize("axes", ["tensor", ("tensor", "spare")], ids=str)
@on_ranks(4)
def test_with_self_ranks_beyond_the_widest_mesh_keep_their_own_norm(axes):
    cube = mesh(2, 2, 1)
    scale, over = 1 + cube.get_local_rank("data"), cube[axes]
    grad = spread(torch.tensor([3.0, 4]) * scale, [Shard(0)] * over.ndim, over)
    params = [with_gradient(grad), with_gradient(torch.tensor([12.0 * scale]))]
    assert step_beside_twin(params, clip_global_norm=1, norm_group="self").grad_norm == 13 * scale


@on_ranks(4)
def test_meshes_that_only_cross_are_refused_a_norm_but_not_a_step():
    params = over_a_square()[4:6]
    with refused(ValueError, "no common norm", unchanged=list(map(local, params))):
        AdamW(params, clip_global_norm=1).step()
    assert not step_beside_twin(params).skipped


@on_ranks(4)
def test_every_rank_refuses_a_parameter_of_partial_sums():
    partial = torch.nn.Parameter(DTensor.from_local(torch.ones(2), mesh(2, 2)["tensor"], [Partial()]))
    params = [*over_a_square(), partial]
    with refused(ValueError, "partial sums", unchanged=list(map(local, params))):
        AdamW(params).step()
