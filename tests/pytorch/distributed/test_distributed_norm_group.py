"""A global clip covers all the ranks that hold a part of the model, or the step raises."""

import copy
import functools
import math
import pickle
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullOptimStateDictConfig, FullyShardedDataParallel, StateDictType
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.optim import ZeroRedundancyOptimizer

from fusestep.torch import AdamW, _replica_check
from pytorch.distributed.ranks import on_ranks
from pytorch.distributed.twins import (
    NORM_CLIPS,
    all_reduces,
    assert_same_records,
    everything,
    give_gradients,
    local,
    loss,
    mesh,
    network,
    replicated,
    sharded,
    spread,
    with_gradient,
)
from pytorch.oracle import through_a_file
from support.compact import keywords

GUARDS = [{"clip_global_norm": 1}, {"clip_tensor_norm": 1}, {"skip_nonfinite": True}]


def own(*values):
    """A parameter whose gradient is this rank's entry of `values`."""
    return with_gradient(torch.tensor([float(values[dist.get_rank()])]))


def used_gradient(opt, param):
    return local(opt.state[param]["exp_avg"]).tolist()


def impatient():
    """All ranks reach their steps together, so that a short wait is no race."""
    dist.barrier()
    return mock.patch.object(_replica_check, "PATIENCE_SECONDS", 0.5)


def refuses(opt):
    before = [local(param).clone() for param in opt.param_groups[0]["params"]]
    with pytest.raises(RuntimeError, match=r'on rank \d but .* on rank \d.*norm_group="world".*"self"'):
        opt.step()
    assert all(map(torch.equal, map(local, opt.param_groups[0]["params"]), before))


@pytest.mark.parametrize("values", [(3, 4), (0, 4), (math.nan, 4)], ids=str)
@pytest.mark.parametrize("guard", GUARDS, ids=str)
@on_ranks(2)
def test_ranks_with_other_gradients_are_refused_at_every_step(guard, values):
    opt = AdamW([own(*values)], **guard)
    with impatient():
        refuses(opt), refuses(opt)


@on_ranks(2)
def test_the_check_goes_on_until_the_norms_are_finite_and_not_zero():
    opt = AdamW([param := own(0, 0)], clip_global_norm=1)
    for value in (0, math.inf, math.nan):
        param.grad.fill_(value)
        opt.step()
    param.grad.fill_(3 + dist.get_rank())
    with impatient():
        refuses(opt)


@on_ranks(2)
def test_replicas_are_compared_once_and_without_a_collective():
    model = replicated(network())
    opt = AdamW(model.parameters(), clip_global_norm=1)
    with mock.patch.object(
        _replica_check._Board, "post", autospec=True, side_effect=_replica_check._Board.post
    ) as post:
        for step in range(3):
            loss(model, step, dist.get_rank()).backward()
            with all_reduces() as spy:
                opt.step()
            assert spy.call_count == 0
    assert post.call_count == 1


@on_ranks(2)
def test_a_rank_that_steps_alone_waits_once_and_disturbs_no_later_optimizer():
    with impatient():
        if dist.get_rank() == 0:
            (opt := AdamW([param := own(0, 0)], clip_global_norm=1)).step()
            with mock.patch.object(time, "sleep", side_effect=AssertionError("it waited again")):
                for step in range(20):
                    param.grad.fill_(step // 2)
                    opt.step()
            assert opt.state[param]["step"] == 21
    dist.barrier()
    (together := AdamW([own(7, 7)], clip_global_norm=1)).step()
    assert together.last_step.grad_norm == 7


@on_ranks(2)
def test_a_rank_that_comes_late_finds_the_difference_and_tells_the_other():
    opt = AdamW([own(3, 4)], clip_global_norm=1)
    with impatient():
        for turn in range(2):
            if dist.get_rank() == turn:
                refuses(opt) if turn else opt.step()
            dist.barrier()
        refuses(opt)


@on_ranks(2)
def test_a_second_process_group_on_the_same_store_does_not_see_the_firsts_norms():
    for norm in (3, 7):
        with impatient():
            # This is all that a process keeps of a group.
            _replica_check._boards.clear()
            time.sleep(0.1 * dist.get_rank())
            (opt := AdamW([own(norm, norm)], clip_global_norm=1)).step()
        assert opt.last_step.grad_norm == norm


@on_ranks(2)
def test_self_leaves_each_rank_its_own_norm():
    (opt := AdamW([own(3, 4)], clip_global_norm=1, norm_group="self")).step()
    assert opt.last_step.grad_norm == 3 + dist.get_rank()


@pytest.mark.parametrize(
    ("clip", "used"), [("clip_global_norm", [0.75, 1]), ("clip_tensor_norm", [1.25, 1.25])]
)
@on_ranks(2)
def test_the_world_has_one_norm(clip, used):
    opt = AdamW([param := own(3, 4)], betas=(0, 0), norm_group="world", **{clip: 1.25})
    with all_reduces() as spy:
        opt.step()
    assert [call.args[0].shape for call in spy.call_args_list] == [()]
    assert (opt.last_step.grad_norm, used_gradient(opt, param)) == (5, [used[dist.get_rank()]])


@pytest.mark.parametrize("guard", GUARDS, ids=str)
@on_ranks(2)
def test_an_overflow_on_one_rank_of_the_group_skips_on_both(guard):
    (opt := AdamW([param := own(3, math.nan)], norm_group="world", **guard)).step()
    assert opt.last_step.skipped and param == 1


@pytest.mark.parametrize("unscale", [False, True], ids=["step alone", "after unscale_"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@on_ranks(2)
def test_plain_scalers_skip_and_back_off_together(dtype, unscale):
    param, scaler = torch.ones(1, dtype=dtype, requires_grad=True), torch.amp.GradScaler("cpu", 8.0)
    opt, history = AdamW([param], clip_global_norm=1, norm_group="world"), []
    for grads in ((3, math.inf), (3, 4), (math.nan, 4), (5, 12)):
        opt.zero_grad()
        scaler.scale(param.float().sum() * grads[dist.get_rank()]).backward()
        if unscale:
            scaler.unscale_(opt)
        scaler.step(opt), scaler.update()
        history.append((opt.last_step.grad_norm, scaler.get_scale()))
    assert history == [(math.inf, 4), (5, 4), (math.inf, 2), (13, 2)]
    assert opt.skipped_steps == opt.state[param]["step"] == 2


@on_ranks(2)
def test_huge_finite_gradients_skip_nothing_in_a_group():
    param = with_gradient(torch.tensor([1e200], dtype=torch.float64))
    (opt := AdamW([param], skip_nonfinite=True, norm_group="world")).step()
    assert not opt.last_step.skipped


@pytest.mark.parametrize("count", [1, 2], ids=["one rank has nothing", "one each"])
@on_ranks(2)
def test_zero_redundancy_clips_globally_and_saves_no_group(count):
    params = [with_gradient(torch.tensor([value])) for value in (4.0, 3.0)[:count]]
    opt = ZeroRedundancyOptimizer(params, AdamW, clip_global_norm=1, norm_group=dist.group.WORLD)
    opt.step()
    assert opt.optim.last_step.grad_norm == 3 + count
    assert "norm_group" not in opt.optim.state_dict()["param_groups"][0]


@pytest.mark.parametrize("bits", [(32, 32), (24, 8)], ids=str)
@on_ranks(2)
def test_zero_redundancy_resumes_from_a_file(bits):
    def start():
        bound = functools.partial(AdamW, norm_group=dist.group.WORLD)
        params = list(network(torch.bfloat16).parameters())
        give_gradients(params, 0)
        return ZeroRedundancyOptimizer(params, bound, clip_global_norm=1, **keywords(*bits)), params

    (first, trained), (second, params) = start(), start()
    first.step(), first.consolidate_state_dict(0)
    box = [through_a_file(first.state_dict()) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(box)
    second.load_state_dict(box[0])
    for param, source in zip(params, trained, strict=True):
        param.data.copy_(source)
    first.step(), second.step()
    assert_same_records(everything(second.optim), everything(first.optim))


def zero_state(kind, **options):
    """The whole state, on each rank, after one step."""
    opt = ZeroRedundancyOptimizer([own(3, 3), own(4, 4)], kind, lr=0.25, **options)
    opt.step()
    for rank in range(2):
        opt.consolidate_state_dict(rank)
        if rank == dist.get_rank():
            state = through_a_file(opt.state_dict())
    return state


@on_ranks(2)
def test_a_load_into_zero_redundancy_keeps_the_clip_the_skip_and_the_bits():
    kept = {"clip_global_norm": 1, "skip_nonfinite": True, "moment_bits": 16}
    opt = ZeroRedundancyOptimizer([own(3, 3), own(4, 4)], AdamW, norm_group="world", **kept)
    opt.load_state_dict(zero_state(AdamW))
    opt.step()
    for group in (*opt.param_groups, *opt.optim.param_groups):
        assert group.items() >= (kept | {"lr": 0.25}).items()
    assert opt.optim.last_step.grad_norm == 5
    with pytest.raises(ValueError, match="lacks betas and eps"):
        opt.load_state_dict(zero_state(torch.optim.SGD))


@pytest.mark.parametrize("clip", NORM_CLIPS)
@on_ranks(2)
def test_a_ranks_own_tensors_beside_dtensors_are_refused_or_added(clip):
    def params():
        return [with_gradient(spread(torch.tensor([12.0, 0]))), own(3, 4)]

    with impatient():
        refuses(AdamW(params(), **{clip: 1}))
    (opt := AdamW(params(), norm_group="world", **{clip: 1})).step()
    assert opt.last_step.grad_norm == 13


@pytest.mark.parametrize("clip", NORM_CLIPS)
@on_ranks(4)
def test_pipeline_stages_of_sharded_tensors_are_refused_or_added(clip):
    stages, shards = mesh(2, 2)["data"], mesh(2, 2)["tensor"]
    grad = torch.tensor([[3.0, 4], [0.0, 12]][stages.get_local_rank()])

    def optimizer(*others, **options):
        return AdamW([with_gradient(spread(grad, over=shards)), *others], **{clip: 1}, **options)

    with impatient():
        refuses(optimizer())
    (opt := optimizer(norm_group="world")).step()
    assert opt.last_step.grad_norm == 13
    # The ranks of one stage hold copies of its plain tensor, and the group has one rank of each stage.
    (opt := optimizer(own(84, 84, 0, 0), norm_group=stages.get_group())).step()
    assert opt.last_step.grad_norm == 85


def flattened(dtype=torch.float32, **options):
    return FullyShardedDataParallel(network(dtype), device_id=torch.device("cpu"), **options)


@pytest.mark.parametrize("use_orig_params", [False, True])
@on_ranks(2)
def test_the_world_gives_fsdp1_its_own_norm(use_orig_params):
    model = flattened(use_orig_params=use_orig_params)
    opt = AdamW(model.parameters(), clip_global_norm=1, norm_group="world")
    loss(model, 0, dist.get_rank()).backward()
    expected = model.clip_grad_norm_(math.inf).item()
    opt.step()
    # FSDP1 adds up its 535 squares in float32.
    assert opt.last_step.grad_norm == pytest.approx(expected, rel=535 * 2**-24)


@pytest.mark.parametrize("use_orig_params", [False, True])
@pytest.mark.parametrize("bits", [(32, 32), (24, 8), (16, 16)], ids=str)
@on_ranks(2)
def test_fsdp1_gathers_and_reshards_masters_and_compact_moments(bits, use_orig_params):
    model = flattened(torch.bfloat16, use_orig_params=use_orig_params)
    first, second = (AdamW(model.parameters(), **keywords(*bits)) for _ in range(2))
    loss(model, 0, dist.get_rank()).backward()
    first.step()
    # Its default, to offload, gives aliases of one buffer where the state is on the CPU already.
    whole = StateDictType.FULL_STATE_DICT, None, FullOptimStateDictConfig(offload_to_cpu=False)
    with FullyShardedDataParallel.state_dict_type(model, *whole):
        saved = FullyShardedDataParallel.optim_state_dict(model, first)
        second.load_state_dict(FullyShardedDataParallel.optim_state_dict_to_load(model, second, saved))
    assert_same_records(everything(second), everything(first))


@on_ranks(2)
def test_fsdp1s_ranks_skip_and_back_off_together():
    model, scaler = flattened(), ShardedGradScaler("cpu", init_scale=1024.0)
    opt = AdamW(params := list(model.parameters()))
    scaler.scale(loss(model, 0, 0)).backward()
    params[0].grad[0] = [math.inf, 0][dist.get_rank()]
    scaler.step(opt), scaler.update()
    assert (scaler.get_scale(), opt.last_step.skipped, len(opt.state)) == (512, True, 0)


@pytest.mark.parametrize("wrap", [replicated, sharded])
@on_ranks(2)
def test_float16_weights_train_under_a_scaler_with_gradients_that_are_kept(wrap):
    model, scaler = wrap(network(torch.float16)), torch.amp.GradScaler("cpu", init_scale=8.0)
    opt = AdamW(model.parameters(), clip_global_norm=1)
    for step in range(3):
        opt.zero_grad(set_to_none=False)
        scaler.scale(loss(model, step, dist.get_rank())).backward()
        scaler.step(opt), scaler.update()
    assert all(entry["step"] == 3 for entry in opt.state.values())


@on_ranks(2)
def test_masters_of_dtensors_are_set_from_whole_or_sharded_tensors():
    source, model = network(seed=1).state_dict(), sharded(network(torch.bfloat16))
    opt = AdamW(model.parameters())
    opt.set_master_weights(model, source)
    masters = opt.master_weights(model)
    give_gradients(list(model.parameters()), 0), opt.step()
    opt.set_master_weights(model, masters)
    for name, master in opt.master_weights(model).items():
        assert torch.equal(master.full_tensor(), source[name])


@on_ranks(2)
def test_pickles_keep_the_two_words_and_refuse_a_group():
    opt = copy.deepcopy(AdamW([own(3, 4)], clip_global_norm=1, norm_group="world"))
    opt.param_groups[0]["params"][0].grad = own(3, 4).grad
    opt.step()
    assert opt.last_step.grad_norm == 5
    with pytest.raises(pickle.PicklingError, match="process group"):
        pickle.dumps(AdamW([own(3, 4)], norm_group=dist.group.WORLD))


def test_without_ranks_the_world_is_this_process():
    (opt := AdamW([with_gradient(torch.tensor([3.0, 4]))], clip_global_norm=1, norm_group="world")).step()
    assert opt.last_step.grad_norm == 5


@pytest.mark.parametrize("value", ["all", True, -100, [0, 1]], ids=str)
def test_any_other_norm_group_is_refused(value):
    with pytest.raises(ValueError, match="norm_group must be"):
        AdamW([torch.ones(1)], norm_group=value)
    with pytest.raises(ValueError, match="norm_group spans all groups"):
        AdamW([{"params": [torch.ones(1)], "norm_group": value}])
