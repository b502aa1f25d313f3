"""The backward modes under DDP and FSDP2, and with ranks whose gradients nobody reduces."""

import copy
import functools
import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import fusestep as fs
from fusestep.torch import AdamW
from pytorch.backward import networks
from pytorch.backward.networks import each_mode
from pytorch.distributed import twins
from pytorch.distributed.ranks import on_ranks
from pytorch.oracle import contents

COMPACT = {"master_bits": 24, "moment_bits": 8}


@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True, "gradient_as_bucket_view": True}])
@on_ranks(2)
def test_ddp_averages_the_float32_sums_once_and_measures_them_afterwards(options):
    def seeds(step, rank):
        """Only rank 1 uses the rare layer, and only in the second step."""
        return [6 * step + 3 * rank + (step == rank == 1), 30 + 6 * step + 3 * rank]

    model, twin = (
        DistributedDataParallel(networks.Network(torch.bfloat16), **options),
        networks.Network(torch.bfloat16),
    )
    optimizer = AdamW(model.parameters(), clip_global_norm=1.0)
    expected = fs.AdamW(list(twin.parameters()), clip_global_norm=1.0)
    handle = optimizer.accumulate_in_backward(model)
    for step in range(3):
        first, second = seeds(step, dist.get_rank())
        with model.no_sync():
            networks.backward(model, first)
        networks.backward(model, second)
        assert all(param.grad is None for param in model.parameters())
        optimizer.step()

        sums = [{}, {}]
        for rank, its_sums in enumerate(sums):
            for seed in seeds(step, rank):
                networks.backward(twin, seed)
                its_sums |= {
                    p: its_sums.get(p, 0) + p.grad.float() for p in twin.parameters() if p.grad is not None
                }
                twin.zero_grad()
        result = expected.step(
            [sums[0].get(p, 0) / 2 + sums[1][p] / 2 if p in sums[1] else None for p in twin.parameters()]
        )
        assert networks.outcome(optimizer) == (False, result.grad_norm, result.tensor_norms)
        assert contents(list(model.parameters())) == contents(list(twin.parameters()))

    handle.remove()
    networks.backward(model, 1 + 3 * dist.get_rank())
    assert torch.equal(*twins.from_all_ranks(model.module.first.weight.grad))


@on_ranks(2)
def test_ddp_reduces_large_and_strided_sums_and_still_broadcasts_buffers():
    torch.manual_seed(0)
    inner = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(3, 90_000))
    inner.to(memory_format=torch.channels_last)

    def run(hooked):
        model = DistributedDataParallel(copy.deepcopy(inner))
        optimizer = AdamW(model.parameters(), clip_global_norm=1.0)
        hooked and optimizer.accumulate_in_backward(model)
        for step in range(2):
            model(twins.random((4, 2, 2, 2), 2 * step + dist.get_rank())).square().mean().backward()
            optimizer.step()
            model.zero_grad()
        return contents([optimizer, model.state_dict()])

    assert run(True) == run(False)


@on_ranks(2)
def test_what_would_leave_a_gradient_unreduced_is_refused():
    def refused(model, message, mode="accumulate_in_backward", params=None, **options):
        optimizer = AdamW(params or model.parameters(), clip_global_norm=math.inf, **options)
        with pytest.raises(ValueError, match=message):
            getattr(optimizer, mode)(model)

    for mode in networks.MODES:
        refused(twins.network(), "nothing is known to reduce", mode)
        flat = FullyShardedDataParallel(twins.network(), device_id=torch.device("cpu"))
        refused(flat, "fully_shard", mode, norm_group="world")
        partly_sharded = nn.Sequential(twins.sharded(twins.network()), nn.Linear(1, 1))
        refused(partly_sharded, "'1.weight'", mode)
    ddp = twins.replicated(twins.network())
    refused(ddp, "accumulate_in_backward", "step_in_backward")
    refused(ddp, "'2.weight', which is not in this optimizer", params=list(ddp.parameters())[:2])
    refused(ddp.module, "wrapper")
    refused(DistributedDataParallel(twins.network(), static_graph=True), "static_graph")

    optimizer = AdamW(ddp.parameters(), clip_global_norm=1.0, norm_group="self")
    with optimizer.accumulate_in_backward(ddp.module):
        twins.loss(ddp, 0, dist.get_rank()).backward()
        with pytest.raises(RuntimeError, match="wrapper"):
            optimizer.step()
    optimizer.zero_grad()
    with optimizer.accumulate_in_backward(ddp):
        twins.loss(ddp, 0, dist.get_rank()).backward()
        with pytest.raises(RuntimeError, match="pending"):
            optimizer.state_dict()
        ddp.register_comm_hook(None, allreduce_hook)
        with pytest.raises(ValueError, match="communication hook"):
            twins.loss(ddp, 0, dist.get_rank())
    refused(ddp, "communication hook")


@pytest.mark.parametrize("norm_group, norm", [("world", 5.0), ("self", None)])
@on_ranks(2)
def test_ranks_with_tensors_of_their_own_say_so(norm_group, norm):
    model, own = nn.ParameterList([torch.ones(1)]), 3.0 + dist.get_rank()
    optimizer = AdamW(model, clip_global_norm=1.0, norm_group=norm_group)
    optimizer.accumulate_in_backward(model)
    (model[0] * own).sum().backward()
    optimizer.step()
    assert optimizer.last_step.grad_norm == (norm or own)


@pytest.mark.parametrize("use", ["detach", "local", "alias"])
@on_ranks(2)
def test_a_recomputation_with_a_dtensor_that_has_moved_raises(use):
    mesh = init_device_mesh("cpu", (2,))
    model = nn.ParameterList([distribute_tensor(torch.ones(4, 4), mesh, [Shard(0)]) for _ in range(2)])
    optimizer = AdamW(model, clip_value=1.0)
    optimizer.step_in_backward(model)
    alias = model[1].detach() if use == "alias" else None

    def layer():
        if use == "local":
            with torch.no_grad():
                factor = model[1].to_local().sum().item()
        else:
            factor = model[1].detach() if alias is None else alias
        return (model[0] * factor).tanh()

    loss = (checkpoint(layer, use_reentrant=False) * model[1]).to_local().sum()
    with pytest.raises(RuntimeError, match="recomputed"):
        loss.backward()
    optimizer.step()
    assert all(type(param) is DTensor for param in model)


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_fsdp2_steps_checkpointed_layers_in_backward(reentrant):
    def run(in_backward):
        model = twins.network()
        for layer in model:
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=reentrant)
        model.register_forward_pre_hook(lambda _, args: args[0].clone().requires_grad_())
        optimizer = AdamW(twins.sharded(model).parameters(), clip_value=1.0)
        in_backward and optimizer.step_in_backward(model)
        for step in range(3):
            twins.loss(model, step, dist.get_rank()).backward()
            optimizer.step()
            model.zero_grad()
        return contents([param.to_local() for param in model.parameters()])

    assert run(True) == run(False)


def sharded_run(mode, steps, folder=None, policy=None, **options):
    offload = {"offload_policy": policy} if policy else {}
    model = twins.sharded(twins.network(torch.bfloat16), **offload)
    optimizer = AdamW(model.parameters(), **COMPACT, **options)
    mode and getattr(optimizer, mode)(model)
    if folder:
        twins.load(model, optimizer, folder)
    for step in steps:
        twins.loss(model, step, dist.get_rank()).backward()
        assert all(param.grad is None for param in model.parameters()) == bool(mode)
        optimizer.step()
        model.zero_grad()
    return model, optimizer


@pytest.mark.parametrize(
    "mode, options",
    [
        ("accumulate_in_backward", {"clip_global_norm": 0.5}),
        ("accumulate_in_backward", {"clip_tensor_norm": 0.5}),
        ("step_in_backward", {"clip_value": 0.5}),
    ],
)
@on_ranks(2)
def test_fsdp2_with_offload_has_the_bits_of_an_ordinary_step(mode, options):
    _, ordinary = sharded_run(None, range(3), **options)
    for way in (None, mode):
        _, optimizer = sharded_run(way, range(3), policy=CPUOffloadPolicy(pin_memory=False), **options)
        twins.assert_same_training(optimizer, ordinary)
        assert optimizer.last_step.tensor_norms is None


@each_mode
@on_ranks(2)
def test_a_distributed_checkpoint_resumes_in_the_mode(mode, tmp_path):
    clip = {"clip_global_norm": math.inf}
    dcp.save(twins.state_of(*sharded_run(mode, range(2), **clip)), checkpoint_id=tmp_path)
    _, resumed = sharded_run(mode, [2], tmp_path, **clip)
    twins.assert_same_records(
        twins.everything(resumed), twins.everything(sharded_run(None, range(3), **clip)[1])
    )
    assert (resumed.last_step.grad_norm is None) == (mode == "step_in_backward")


@pytest.mark.parametrize("options", [{"clip_tensor_norm": 1.0}, {"clip_value": 1.0, "skip_nonfinite": True}])
@on_ranks(2)
def test_step_in_backward_refuses_a_decision_that_needs_other_ranks(options):
    with pytest.raises(ValueError, match="other ranks"):
        sharded_run("step_in_backward", [], **options)


@on_ranks(2)
def test_ddp_averages_sparse_sums_without_making_them_dense():
    class Tables(nn.ModuleList):
        def forward(self, rank):
            """Only rank 1 uses the second table. The third has a sparse gradient on rank 0 alone."""
            self[2].sparse = rank == 0
            return sum(table(torch.tensor([rank, 3, 3])).sum() for table in (self[:: 2 - rank]))

    def tables():
        torch.manual_seed(0)
        return Tables(nn.Embedding(6, 4, sparse=True) for _ in range(3))

    model, twin = DistributedDataParallel(tables()), tables()
    optimizer, expected = (AdamW(m.parameters(), clip_global_norm=1.0, lazy_rows=True) for m in (model, twin))
    with optimizer.accumulate_in_backward(model):
        model(dist.get_rank()).backward()
        optimizer.step()
    for rank in range(2):
        (twin(rank) / 2).backward()
    expected.step()
    assert optimizer.last_step.grad_norm == expected.last_step.grad_norm
    assert all(map(torch.equal, model.parameters(), twin.parameters()))
    assert [
        int((a != b).any(dim=1).sum()) for a, b in zip(model.parameters(), tables().parameters(), strict=True)
    ] == [3, 2, 6]
