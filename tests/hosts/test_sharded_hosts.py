"""Trainer on two ranks, and DeepSpeed's ZeRO-Offload with compact state."""

import contextlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

import fusestep.torch
from fusestep.transformers import fuse
from hosts.launching import launched_on, start_deepspeed
from hosts.trainers import assert_same_bits, assert_same_logs, llama, logged, optimizer_of, trainer

both_ways = pytest.mark.parametrize("in_backward", [False, True], ids=["after", "in-backward"])


@both_ways
@launched_on(2)
def test_trainer_under_ddp(in_backward, tmp_path):
    (stock := trainer(tmp_path)).train()
    ours = fuse(trainer(tmp_path, save_strategy="steps", save_steps=2), in_backward=in_backward)
    ours.train()
    assert isinstance(ours.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    assert_same_logs(ours, stock)
    dist.barrier()
    resumed = fuse(trainer(tmp_path), in_backward=in_backward)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    dist.all_gather_object(replicas := [None] * 2, resumed.model.state_dict())
    assert_same_bits(replicas, [ours.model.state_dict()] * 2)


@contextlib.contextmanager
def accelerates_fsdp(version):
    """Accelerate turns FSDP on only where it has found GPUs, though FSDP itself runs on gloo."""
    from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState

    def make(folder, dtype=torch.float32, **changes):
        made = trainer(folder, llama(dtype), **changes)
        state, made.is_fsdp_enabled = made.accelerator.state, True
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        state.fsdp_plugin = FullyShardedDataParallelPlugin(
            fsdp_version=version, state_dict_type="FULL_STATE_DICT", sync_module_states=False
        )
        return made

    with mock.patch.dict(os.environ):
        yield make


@both_ways
@launched_on(2)
def test_trainer_under_fsdp2(in_backward, tmp_path):
    with accelerates_fsdp(2) as make:
        (stock := make(tmp_path)).train()
        (ours := fuse(make(tmp_path), in_backward=in_backward)).train()
        assert_same_logs(ours, stock)
        (narrow := fuse(make(tmp_path, torch.bfloat16), in_backward=in_backward, moment_bits=8)).train()
        narrow.save_model()
    masters = {name: x.full_tensor() for name, x in optimizer_of(narrow).master_weights(narrow.model).items()}
    dist.barrier()
    assert_same_bits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), masters)


@launched_on(2)
def test_fsdp1_keeps_its_clip(tmp_path):
    with accelerates_fsdp(1) as make:
        (stock := make(tmp_path)).train()
        with pytest.raises(ValueError, match="FSDP1"):
            fuse(make(tmp_path), in_backward=True)
        (ours := fuse(make(tmp_path))).train()
    assert_same_logs(ours, stock)
    assert optimizer_of(ours).last_step.grad_norm is None


def offloading(folder, stage, config=(), **changes):
    start_deepspeed()
    zero = {"stage": stage, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": 4096}
    automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    config = {"zero_optimization": zero, **dict.fromkeys(automatic, "auto"), **dict(config)}
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    return trainer(folder, deepspeed=config, use_cpu=False, dataloader_pin_memory=False, **changes)


@pytest.mark.parametrize("stage", [2, 3])
@launched_on(2)
def test_zero_offload_keeps_our_optimizer_and_its_own_clip(stage, tmp_path):
    (stock := offloading(tmp_path, stage, {"zero_force_ds_cpu_optimizer": False})).train()
    (ours := fuse(offloading(tmp_path, stage))).train()
    assert type(optimizer_of(ours)) is fusestep.torch.AdamW
    assert optimizer_of(ours).last_step.grad_norm is None
    assert_same_logs(ours, stock)


@pytest.mark.parametrize("stage", [2, 3])
@launched_on(2)
def test_zero_offload_resumes_8_bit_moments(stage, tmp_path):
    unbroken = fuse(offloading(tmp_path, stage, save_strategy="steps", save_steps=2), moment_bits=8)
    unbroken.train()
    resumed = fuse(offloading(tmp_path, stage), moment_bits=8)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert logged(resumed, "loss") == logged(unbroken, "loss")
    states = [optimizer_of(run).state for run in (resumed, unbroken)]
    assert_same_bits(*([(partition.data, entry) for partition, entry in state.items()] for state in states))
    held = sum(value.nbytes for entry in states[0].values() for value in entry.values())
    assert 0 < held < 8 * sum(partition.numel() for partition in states[0]) / 3


@launched_on(2)
def test_what_deepspeed_would_ignore_is_refused(tmp_path):
    with pytest.raises(ValueError, match="delete that entry"):
        fuse(offloading(tmp_path, 2, {"optimizer": {"type": "AdamW"}}))
    with pytest.raises(ValueError, match="in_backward"):
        fuse(offloading(tmp_path, 2), in_backward=True)
    with pytest.raises(ValueError, match="gradient_clipping"):
        fuse(offloading(tmp_path, 2), clip_global_norm=1.0).train()
    by_hand = offloading(tmp_path, 2)
    by_hand.optimizer_cls_and_kwargs = fusestep.torch.AdamW, {"moment_bits": 8}
    with pytest.raises(ValueError, match="zero_force_ds_cpu_optimizer"):
        by_hand.train()
