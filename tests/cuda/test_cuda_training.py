"""Whole training steps on a GPU: the backward modes, Hugging Face's Trainer, and FSDP2 with CPU offload."""

import contextlib
import math
import sys

import pytest
import torch
import torch.distributed as dist

from fusestep.testing._bounds import gamma
from fusestep.torch import AdamW
from pytorch.backward.networks import MODES, Network, data, each_mode, optimizer_for, outcome
from pytorch.oracle import through_a_file

COMPACT = {"master_bits": 24, "moment_bits": 8}


def device_of(gpu):
    return "cpu" if gpu.emulated else "cuda"


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def everything(optimizer):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return params, [optimizer.state.get(param, {}) for param in params]


@each_mode
@pytest.mark.parametrize("options", [{}, {"clip_tensor_norm": 0.5, **COMPACT}], ids=["full", "compact"])
def test_a_mode_never_waits_and_has_the_bits_of_an_ordinary_step(torch_gpu, mode, options):
    batches = [data(seed).to(device_of(torch_gpu)) for seed in range(5)]

    def run(mode):
        model = Network(torch.bfloat16).to(device_of(torch_gpu))
        optimizer = optimizer_for(model, **options)
        mode and getattr(optimizer, mode)(model)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

        def train(steps):
            for step in steps:
                (model(batches[step], rare=step % 2 == 0) * (math.nan if step in (1, 3) else 1)).backward()
                optimizer.step()
                model.zero_grad()
                schedule.step()

        train([0, 1])  # these load the kernels, which waits
        with torch_gpu.never_waiting():
            train([2, 3, 4])
        return optimizer

    optimizer, ordinary = run(mode), run(None)
    assert_same_bits(everything(optimizer), everything(ordinary))
    assert outcome(optimizer)[::2] == outcome(ordinary)[::2]
    assert optimizer.last_step.grad_norm == pytest.approx(ordinary.last_step.grad_norm, rel=gamma(12))
    assert optimizer.skipped_steps == ordinary.skipped_steps == 2


def test_sums_are_dropped_saved_and_resumed(torch_gpu):
    device = device_of(torch_gpu)

    def prepared(seeds, mode="accumulate_in_backward"):
        model = Network().to(device)
        optimizer = optimizer_for(model, clip_global_norm=1.0)
        mode and getattr(optimizer, mode)(model)
        model(data(9).to(device), rare=True).backward()
        model.zero_grad()
        for seed in seeds:
            model(data(seed).to(device), rare=True).backward()
        model.rare.zero_grad()
        return model, optimizer

    (model, resumed), (_, ordinary) = prepared([]), prepared([0, 1, 2], None)
    resumed.load_state_dict(through_a_file(prepared([0, 1])[1].state_dict()))
    model(data(2).to(device), rare=True).backward()
    model.rare.zero_grad()
    resumed.step()
    ordinary.step()
    assert_same_bits(everything(resumed), everything(ordinary))


@contextlib.contextmanager
def one_rank(folder):
    store = dist.FileStore(str(folder / "store"), 1)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            patch.setenv(name, "lo")
        backend = "cuda:nccl,cpu:gloo" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, store=store, rank=0, world_size=1)
        try:
            yield
        finally:
            dist.destroy_process_group()


@pytest.mark.parametrize("mode", [None, *MODES])
def test_fsdp2_with_cpu_offload_has_the_bits_of_a_step_on_the_device(real_gpu, mode, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

    device = device_of(real_gpu)
    clip = {"clip_value": 0.001} if mode == "step_in_backward" else {"clip_global_norm": 0.01}

    def run(mode, policy):
        torch.manual_seed(0)
        # Large enough that a hook would notice a gradient whose copy has not arrived.
        layers = [torch.nn.Linear(2048, 2048, dtype=torch.bfloat16) for _ in range(2)]
        model, batch = torch.nn.Sequential(*layers), torch.randn(8, 2048).to(device, torch.bfloat16)
        for module in (*layers, model):
            fully_shard(module, mesh=mesh, offload_policy=policy)
        optimizer = AdamW(model.parameters(), **clip, **COMPACT)
        mode and getattr(optimizer, mode)(model)
        for _ in range(3):
            model(batch).float().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return [master.to_local() for master in optimizer.master_weights(model).values()]

    with one_rank(tmp_path):
        mesh = init_device_mesh(device, (1,))
        expected = run(None, OffloadPolicy())
        offloaded = run(mode, CPUOffloadPolicy(pin_memory=device == "cuda"))
        assert all(master.is_cpu for master in offloaded)
        assert_same_bits(offloaded, expected)
        assert_same_bits(run(mode, OffloadPolicy()), expected)


def test_ddp_s_reduction_in_the_step_has_the_bits_of_its_own(real_gpu, tmp_path):
    def run(hooked):
        network = Network().to(device_of(real_gpu))
        model = torch.nn.parallel.DistributedDataParallel(network, find_unused_parameters=True)
        optimizer = optimizer_for(model, clip_global_norm=1.0)
        hooked and optimizer.accumulate_in_backward(model)
        for seed in range(3):
            model(data(seed).to(device_of(real_gpu)), rare=seed == 1).backward()
            optimizer.step()
            optimizer.zero_grad()
        return everything(optimizer)

    with one_rank(tmp_path):
        assert_same_bits(run(True), run(False))


@pytest.fixture
def trainers(monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setitem(sys.modules, "kernels", None)  # transformers would find the repository's folder
    from hosts import trainers

    return trainers


@pytest.mark.parametrize("in_backward", [False, True], ids=["after", "in-backward"])
def test_trainer_under_fuse_logs_what_it_did_before_and_saves_the_masters(
    real_gpu, trainers, in_backward, tmp_path
):
    from transformers import AutoModelForCausalLM

    from fusestep.transformers import fuse

    place = {"use_cpu": real_gpu.emulated}
    (stock := trainers.trainer(tmp_path, **place)).train()
    (ours := fuse(trainers.trainer(tmp_path, **place), in_backward=in_backward)).train()
    assert ours.model.device.type == device_of(real_gpu)
    trainers.assert_same_logs(ours, stock)

    def compact(**changes):
        plain = trainers.trainer(tmp_path, trainers.llama(torch.bfloat16), **place, **changes)
        return fuse(plain, in_backward=in_backward, **COMPACT)

    (unbroken := compact(save_strategy="steps", save_steps=2)).train()
    (resumed := compact()).train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    resumed.save_model()
    masters = trainers.optimizer_of(unbroken).master_weights(unbroken.model)
    assert_same_bits(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), masters)


def test_trainer_with_fp16_skips_the_steps_that_pytorch_s_does(real_gpu, trainers, tmp_path):
    from fusestep.transformers import fuse

    def run(prepare):
        trainer = prepare(trainers.trainer(tmp_path, use_cpu=False, fp16=True, optim="adamw_torch"))
        # The first scale overflows, and the second does not.
        scaler = trainer.accelerator.scaler
        scaler.load_state_dict(scaler.state_dict() | {"scale": 2.0**40, "backoff_factor": 2.0**-32})
        trainer.train()
        return trainer, [math.isfinite(norm) for norm in trainers.logged(trainer, "grad_norm")]

    (ours, finite), (stock, expected) = run(fuse), run(lambda trainer: trainer)
    assert finite == expected == [False, True, True, True]
    assert trainers.logged(ours, "learning_rate") == trainers.logged(stock, "learning_rate")
    assert trainers.optimizer_of(ours).skipped_steps == 1
