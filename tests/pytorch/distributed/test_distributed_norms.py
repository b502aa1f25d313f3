"""However DTensors are placed, each element counts once and all ranks decide alike."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from fusestep.torch import AdamW, clip_grad_norm_
from pytorch.distributed.ranks import on_ranks
from pytorch.distributed.twins import (
    NORM_CLIPS,
    all_reduces,
    assert_same_records,
    everything,
    from_all_ranks,
    local,
    mesh,
    over_dtypes,
    random,
    spread,
    step_beside_twin,
    twins_of,
    whole,
    with_gradient,
)
from support.snapshots import refused


def thirteen():
    """Gradients of 3 and 4 in shards, 12 in replicas and 0 in a plain tensor."""
    grads = spread(torch.tensor([3.0, 4])), spread(torch.tensor([12.0]), [Replicate()]), torch.zeros(1)
    return list(map(with_gradient, grads))


@pytest.mark.parametrize("clip", NORM_CLIPS)
@on_ranks(2)
def test_replicas_and_plain_tensors_count_once(clip):
    params = thirteen()
    assert step_beside_twin(params, **{clip: 1}).grad_norm == 13
    params[2].grad += 84
    assert step_beside_twin(params, **{clip: 1}).grad_norm == 85


@on_ranks(2)
def test_a_tied_parameter_counts_once():
    params = thirteen()
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = AdamW([*params, params[0]], clip_global_norm=1)
    optimizer.step()
    assert optimizer.last_step.grad_norm == clip_grad_norm_([*params, params[0]], 1).item() == 13


@pytest.mark.parametrize("clip", NORM_CLIPS)
@on_ranks(2)
def test_a_rank_whose_only_shard_is_empty_joins_in(clip):
    assert step_beside_twin([with_gradient(spread(torch.tensor([[3.0, 4]])))], **{clip: 1}).grad_norm == 5


@pytest.mark.parametrize("clip", NORM_CLIPS)
@on_ranks(2)
def test_the_norm_is_taken_after_the_clip_by_value(clip):
    params = [with_gradient(spread(torch.tensor([3, -math.inf])))]
    assert step_beside_twin(params, clip_value=4, **{clip: 1}).grad_norm == 5


@pytest.mark.parametrize("clip", NORM_CLIPS)
@over_dtypes(torch.float16, torch.float64)
@on_ranks(2)
def test_columns_may_be_sharded_in_any_dtype(dtype, clip):
    params = [with_gradient(spread(random((3, 5), 0, dtype), [Shard(1)]))]
    # Float64 keeps the last bits of a norm, so these sum exactly.
    params[0].grad.mul_(8).round_()
    assert step_beside_twin(params, **{clip: 1}).grad_norm > 1


@pytest.mark.parametrize("bad", [math.inf, math.nan])
@pytest.mark.parametrize("where", [0, 1, 2], ids=["shard", "replica", "plain"])
@pytest.mark.parametrize("guard", [*NORM_CLIPS, "skip_nonfinite"])
@on_ranks(2)
def test_an_overflow_on_one_rank_makes_both_skip(guard, where, bad):
    params = thirteen()
    optimizer = AdamW(params, **{guard: True if guard == "skip_nonfinite" else 1})
    optimizer.step()
    before, good = everything(optimizer), params[where].grad.clone()
    if dist.get_rank() == 1:
        local(params[where].grad)[-1] = bad
    optimizer.step()
    assert optimizer.last_step.skipped
    assert_same_records(everything(optimizer), before)
    params[where].grad = good
    optimizer.step()
    assert [optimizer.state[param]["step"] for param in params] == [2, 2, 2]


@pytest.mark.parametrize("clip", [{}, {"clip_global_norm": 1}], ids=str)
@on_ranks(2)
def test_a_clip_by_value_hides_no_overflow_from_the_other_rank(clip):
    optimizer = AdamW(
        [with_gradient(spread(torch.tensor([3, math.inf])))], clip_value=1, skip_nonfinite=True, **clip
    )
    optimizer.step()
    assert optimizer.last_step.skipped


@on_ranks(2)
def test_huge_finite_gradients_are_no_reason_to_skip():
    params = [with_gradient(spread(torch.tensor([1, 1e200], dtype=torch.float64)))]
    assert not step_beside_twin(params, skip_nonfinite=True).skipped


@pytest.mark.parametrize("as_dtensor", [False, True])
@on_ranks(2)
def test_a_known_norm_needs_no_exchange(as_dtensor):
    params = thirteen()
    optimizer, twin = AdamW(params, clip_global_norm=1), AdamW(twins_of(params), clip_global_norm=1)
    norm = clip_grad_norm_(params, math.inf)
    with all_reduces() as spy:
        optimizer.step(known_norm=norm if as_dtensor else norm.item())
    twin.step()
    assert spy.call_count == 0
    assert_same_records(everything(optimizer), everything(twin))


@pytest.mark.parametrize("clip", NORM_CLIPS)
@on_ranks(2)
def test_a_rank_with_no_gradients_joins_in(clip):
    params = thirteen()
    optimizer = AdamW(params, **{clip: 1})
    if dist.get_rank() == 0:
        params[0].grad *= 5 / 3
    else:
        optimizer.zero_grad()
    norm = math.hypot(5, 12)
    assert clip_grad_norm_(params, math.inf).item() == norm
    optimizer.step()
    assert optimizer.last_step.grad_norm == norm
    assert from_all_ranks(len(optimizer.state)) == [3, 0]


@pytest.mark.parametrize("clip", NORM_CLIPS)
@on_ranks(2)
def test_a_parameter_that_is_idle_on_one_rank_counts_on_both(clip):
    params = thirteen()
    if dist.get_rank() == 1:
        params[1].grad = None
    optimizer = AdamW(params, **{clip: 1})
    optimizer.step()
    assert optimizer.last_step.grad_norm == 13


@pytest.mark.parametrize(
    ("options", "shape"),
    [({"clip_global_norm": 1}, ()), ({"skip_nonfinite": True}, ()), ({"clip_tensor_norm": 1}, (3,))],
    ids=str,
)
@on_ranks(2)
def test_only_a_scalar_crosses_ranks_or_one_for_each_tensor(options, shape):
    with all_reduces() as spy:
        AdamW(thirteen(), **options).step()
    assert [call.args[0].shape for call in spy.call_args_list] == [shape]


@on_ranks(2)
def test_offloaded_shards_are_reduced_on_the_meshs_device():
    params = [with_gradient(spread(torch.tensor([3.0, 4])))]
    optimizer = AdamW(params, clip_global_norm=1)
    optimizer.step()
    make, reduce, on_device = torch.tensor, dist.all_reduce, []

    def tensor(data, *, device=None, **options):
        made = make(data, **options)
        if device == "accelerator":
            on_device.append(made)
        return made

    def all_reduce(total, **options):
        assert any(total is made for made in on_device), "this group takes no host tensors"
        reduce(total, **options)

    with (
        mock.patch.object(DeviceMesh, "device_type", "accelerator"),
        mock.patch.object(torch, "tensor", tensor),
        mock.patch.object(dist, "all_reduce", all_reduce),
    ):
        optimizer.step()
    assert optimizer.last_step.grad_norm == 5
    assert [made.shape for made in on_device] == [()]


@pytest.mark.parametrize("placement", [Replicate(), Shard(0)], ids=str)
@on_ranks(2)
def test_partial_gradients_are_summed_first(placement):
    param = torch.nn.Parameter(spread(torch.ones(3), [placement]))
    terms = torch.tensor([[5.0, -1, 2], [-2, 5, 10]])
    param.grad = DTensor.from_local(terms[dist.get_rank()].clone(), mesh(), [Partial()])
    assert step_beside_twin([param], clip_global_norm=1).grad_norm == 13
    assert torch.equal(param.grad.to_local(), terms[dist.get_rank()])
    assert clip_grad_norm_(param, 1).item() == 13
    assert torch.equal(whole(param.grad), terms.sum(0) * (1 / (13 + 1e-6)))


@over_dtypes(torch.float32, torch.bfloat16)
@on_ranks(2)
def test_a_step_invalidates_graphs_of_dtensor_parameters(dtype):
    # Rank 1's shard is empty, and it must fail alike or the ranks would part ways.
    param = with_gradient(spread(torch.ones(1, 2, dtype=dtype)))
    optimizer = AdamW([param])
    for _ in range(2):
        stale, version = (param * param).sum(), param._version
        optimizer.step()
        assert param._version > version
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()


@over_dtypes(torch.float32, torch.bfloat16)
@on_ranks(2)
def test_the_stand_alone_clip_scales_shards_as_one_process_does(dtype):
    shards = [spread(random(shape, 0, dtype)) for shape in [(37, 5), (1, 3)]]
    others = spread(random(4, 1, dtype), [Replicate()]), random(2, 2, dtype)
    params = list(map(with_gradient, [*shards, *others]))
    twins, versions = twins_of(params), [param.grad._version for param in params]
    with all_reduces() as spy:
        norm = clip_grad_norm_(params, 1)
    assert [call.args[0].shape for call in spy.call_args_list] == [()]
    assert norm.placements == (Replicate(),)
    assert norm.full_tensor() == clip_grad_norm_(twins, 1) > 1
    for param, twin, version in zip(params, twins, versions, strict=True):
        assert torch.equal(whole(param.grad), twin.grad)
        assert param.grad._version > version


@on_ranks(2)
def test_the_stand_alone_clip_raises_on_both_ranks():
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(with_gradient(spread(torch.tensor([3, math.inf]))), 1, error_if_nonfinite=True)


@on_ranks(2)
def test_a_plain_state_for_a_dtensor_is_refused():
    params = thirteen()
    optimizer, twin = AdamW(params), AdamW(twins_of(params))
    twin.step()
    optimizer.load_state_dict(twin.state_dict())
    with refused(TypeError, "exp_avg", "DTensors", unchanged=list(map(local, params))):
        optimizer.step()


@on_ranks(2)
def test_a_rank_outside_a_mesh_refuses_a_norm_that_would_miss_the_tensor():
    elsewhere = with_gradient(spread(torch.ones(2), over=DeviceMesh("cpu", [1])))
    params = [*thirteen(), elsewhere]
    if dist.get_rank() == 0:
        with refused(ValueError, "outside", unchanged=list(map(local, params))):
            AdamW(params, clip_global_norm=1).step()
