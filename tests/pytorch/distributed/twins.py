"""Distributed models and tensors, and comparisons with their twins in one process."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from fusestep.testing import assert_same_bits
from fusestep.testing._bounds import gamma
from fusestep.torch import AdamW

NORM_CLIPS = ["clip_global_norm", "clip_tensor_norm"]


def over_dtypes(*dtypes):
    return pytest.mark.parametrize("dtype", dtypes, ids=lambda dtype: str(dtype).removeprefix("torch."))


@functools.cache
def mesh(*shape):
    """All ranks, in a line by default."""
    shape = shape or (dist.get_world_size(),)
    return init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor", "spare")[: len(shape)])


def random(shape, seed, dtype=torch.float32):
    """The same on every rank."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def network(dtype=torch.float32, seed=0):
    """Over two ranks, 37 rows split unevenly, and the last layer's one row leaves a shard empty."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 37), nn.Tanh(), nn.Linear(37, 8), nn.Tanh(), nn.Linear(8, 1)).to(dtype)


def sharded(model, over=None, **options):
    over = mesh() if over is None else over
    fully_shard(model[0], mesh=over, **options)
    return fully_shard(model, mesh=over, **options)


def replicated(model):
    return nn.parallel.DistributedDataParallel(model)


def loss(model, step, rank):
    dtype = next(model.parameters()).dtype
    return (model(random((4, 5), 100 * step + rank, dtype)) - 3).square().mean()


def spread(tensor, placements=None, over=None):
    """This rank's part of a tensor that every rank has in full."""
    over = mesh() if over is None else over
    return distribute_tensor(tensor.clone(), over, placements or [Shard(0)], src_data_rank=None)


def spread_like(param, tensor):
    if isinstance(param, DTensor):
        return spread(tensor, param.placements, param.device_mesh)
    return tensor.clone()


def with_gradient(grad):
    """A parameter of ones, placed as its gradient is."""
    param = nn.Parameter(torch.ones_like(grad))
    param.grad = grad
    return param


def whole(tensor):
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()


def twins_of(params):
    """Plain copies of parameters, and of their gradients."""
    twins = [nn.Parameter(whole(param).clone()) for param in params]
    copy_gradients(params, twins)
    return twins


def copy_gradients(params, twins):
    for param, twin in zip(params, twins, strict=True):
        twin.grad = None if param.grad is None else whole(param.grad).clone()


def give_gradients(params, step):
    """Gradients that do not depend on the number of ranks."""
    for index, param in enumerate(params):
        param.grad = spread_like(param, random(param.shape, 100 * step + index, param.dtype))


def train(optimizer, steps):
    for step in steps:
        give_gradients(optimizer.param_groups[0]["params"], step)
        optimizer.step()
    optimizer.zero_grad()
    return optimizer


def state_of(model, optimizer, **options):
    """Under the names of `set_state_dict`'s arguments."""
    weights, state = get_state_dict(model, optimizer, options=StateDictOptions(**options))
    return {"model_state_dict": weights, "optim_state_dict": state}


def load(model, optimizer, folder, planner=None, **options):
    state = state_of(model, optimizer, **options)
    dcp.load(state, checkpoint_id=folder, planner=planner)
    set_state_dict(model, optimizer, **state, options=StateDictOptions(**options))


def _whole_bits(tensor):
    tensor = tensor.detach()
    if tensor.dtype.itemsize != 2:
        return whole(tensor).numpy().copy()
    if not isinstance(tensor, DTensor):
        return tensor.view(torch.int16).int().numpy()
    # Gloo carries no 16-bit integers.
    part = tensor.to_local().view(torch.int16).int()
    layout = {"shape": tensor.shape, "stride": tensor.stride()}
    return whole(DTensor.from_local(part, tensor.device_mesh, tensor.placements, **layout)).numpy()


def everything(optimizer):
    """A copy of all weights and state, gathered from all ranks."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return {
        f"{key}[{index}]": _whole_bits(tensor)
        for index, param in enumerate(params)
        for key, tensor in sorted({"param": param, **optimizer.state.get(param, {})}.items())
    }


def assert_same_records(actual, expected):
    assert actual.keys() == expected.keys(), f"{sorted(actual)} is not {sorted(expected)}"
    for key in expected:
        assert_same_bits(actual[key], expected[key], key)


def assert_same_training(optimizer, twin):
    """Float64 norms that differ in their last bits round to one float32 clip factor, so the bits agree."""
    assert_same_records(everything(optimizer), everything(twin))
    ours, theirs = optimizer.last_step, twin.last_step
    assert ours.skipped == theirs.skipped
    if theirs.grad_norm is None:
        assert ours.grad_norm is None
    else:
        # The same exact squares are summed in two orders. The root halves each error, and rounds.
        count = sum(param.numel() for group in twin.param_groups for param in group["params"])
        assert ours.grad_norm == pytest.approx(theirs.grad_norm, rel=gamma(count + 4), abs=0), (ours, theirs)


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def step_beside_twin(params, **options):
    optimizer, twin = AdamW(params, **options), AdamW(twins_of(params), **options)
    optimizer.step()
    twin.step()
    assert_same_training(optimizer, twin)
    return optimizer.last_step


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@contextlib.contextmanager
def all_reduces():
    """Yields a spy on `torch.distributed.all_reduce`."""
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
        yield spy
