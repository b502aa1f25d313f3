"""fusestep.torch on CUDA tensors, against fusestep.AdamW on the CPU."""

import copy

import numpy as np
import pytest
import torch

import fusestep as fs
import fusestep.torch
from fusestep.testing import assert_same_bits
from fusestep.testing._floats import BF16, F32

SHAPES = {(130, 129): BF16, (7,): F32, (3, 5): F32}


def dyadic(seed):
    rng = np.random.default_rng(seed)
    return [(rng.integers(-40, 40, shape) / 16).astype(dtype) for shape, dtype in SHAPES.items()]


class Twins:
    def __init__(self, gpu, lr=0.125, **options):
        self.gpu, self.weights = gpu, dyadic(0)
        self.params = [torch.nn.Parameter(gpu.put(x)) for x in self.weights]
        groups = [{"params": self.params[:2]}, {"params": self.params[2:], "lr": 0.25}]
        self.actual = fusestep.torch.AdamW(groups, lr, clip_global_norm=1.0, **options)
        self.expected = fs.AdamW(self.weights, 0.125, lr_scale=[1, 1, 2], clip_global_norm=1.0, **options)

    def give(self, grads):
        for param, grad in zip(self.params, grads, strict=True):
            param.grad = None if grad is None else self.gpu.put(grad)
        return grads

    def check(self):
        for param, weight in zip(self.params, self.weights, strict=True):
            assert_same_bits(self.gpu.get(param), weight)


@pytest.mark.parametrize("options", [{"amsgrad": True}, {"moment_bits": 8, "master_bits": 24}], ids=str)
def test_steps_and_a_reloaded_state_give_the_cpu_s_bits(torch_gpu, options):
    twins = Twins(torch_gpu, **options)
    for step in range(4):
        grads = dyadic(step)
        grads[1] = [None, grads[1], np.full(7, np.nan, F32), grads[1]][step]
        result, version = twins.expected.step(twins.give(grads)), twins.params[0]._version
        twins.actual.step()
        assert repr(twins.actual.last_step) == repr(result) and twins.params[0]._version > version
        if step == 1:
            twins.actual.load_state_dict(copy.deepcopy(twins.actual.state_dict()))
    twins.check()
    steps = [twins.actual.state[param]["step"] for param in twins.params]
    assert [(count.item(), count.device) for count in steps] == [
        (n, twins.params[0].device) for n in (3, 2, 3)
    ]


@pytest.mark.parametrize("norm", [None, 8.0, np.inf])
def test_a_rate_a_multiplier_and_a_norm_on_the_device_never_wait(torch_gpu, norm):
    twins = Twins(torch_gpu, torch_gpu.put(np.float32(0.125)))
    given = {"grad_multiplier": 0.25} | ({} if norm is None else {"known_norm": norm})
    on_device = {key: torch_gpu.put(np.float32(value)) for key, value in given.items()}
    grads = twins.give(dyadic(1))
    twins.actual.step(**on_device)
    twins.give(grads)
    with torch_gpu.never_waiting():
        twins.actual.step(**on_device)
    for _ in range(2):
        twins.expected.step(grads, **given)
    assert twins.actual.last_step.skipped == (norm == np.inf)
    twins.check()


def test_a_multiplier_that_is_not_finite_skips_the_step_and_is_reported(torch_gpu):
    twins = Twins(torch_gpu)
    twins.give(dyadic(1)), twins.actual.step(grad_multiplier=torch_gpu.put(np.float32(np.inf)))
    with pytest.raises(ValueError, match="grad_multiplier was not finite"):
        _ = twins.actual.last_step.skipped
    twins.check()


def test_masters_are_set_and_read_on_the_device(torch_gpu):
    twins = Twins(torch_gpu)
    model = torch.nn.ParameterList(twins.params)
    values = [x.astype(F32) + np.float32(2**-12) for x in dyadic(2)]
    twins.actual.set_master_weights(model, {str(i): torch_gpu.put(x) for i, x in enumerate(values)})
    twins.expected.set_master_weights(values)
    twins.expected.step(twins.give(dyadic(1))), twins.actual.step()
    masters = twins.actual.master_weights(model).values()
    for ours, expected in zip(masters, twins.expected.master_weights(), strict=True):
        assert_same_bits(torch_gpu.get(ours), expected)


def test_the_clip_never_waits_and_returns_a_tensor_on_the_device(torch_gpu):
    twins = Twins(torch_gpu)
    twins.give(dyadic(1)), fusestep.torch.clip_grad_norm_(twins.params, 2.0)
    grads = twins.give([*dyadic(1)[:2], None])
    with torch_gpu.never_waiting():
        norm = fusestep.torch.clip_grad_norm_(twins.params, 2.0)
    exact = fs.global_norm(grads)
    assert (norm.item(), norm.shape, norm.device) == (np.float32(exact), (), twins.params[0].device)
    assert_same_bits(torch_gpu.get(twins.params[1].grad), grads[1] * np.float32(2 / (exact + 1e-6)))
    twins.params[1].grad.fill_(np.nan)
    with pytest.raises(RuntimeError, match="non-finite"):
        fusestep.torch.clip_grad_norm_(twins.params, 2.0, error_if_nonfinite=True)


def test_sharded_parameters_agree_on_the_host(torch_gpu, world_of_one):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    twins, kind = Twins(torch_gpu), torch_gpu.put(np.ones(1)).device.type
    mesh = init_device_mesh(kind, (1,))
    shards = [torch.nn.Parameter(DTensor.from_local(p.detach(), mesh, [Shard(0)])) for p in twins.params]
    for shard, grad in zip(shards[:2], dyadic(1), strict=False):
        shard.grad = DTensor.from_local(torch_gpu.put(grad), mesh, [Shard(0)])
    (opt := fusestep.torch.AdamW(shards, 0.125, clip_global_norm=1.0)).step()
    norm = fusestep.torch.clip_grad_norm_(shards, np.inf).full_tensor()
    result = twins.expected.step([*dyadic(1)[:2], None])
    assert repr(opt.last_step) == repr(result) and norm.item() == np.float32(result.grad_norm)
    twins.check()


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_step_replays_in_a_graph_with_a_changing_rate(torch_gpu):
    twins = Twins(torch_gpu, lr := torch_gpu.put(np.float32(0.125)))
    twins.actual.param_groups[1]["lr"] = second_lr = 2 * lr
    grads = twins.give(dyadic(1))
    with pytest.raises(RuntimeError, match="outside the graph first"):
        torch_gpu.capture(twins.actual.step)
    twins.actual.step(), twins.expected.step(grads)
    _, replay = torch_gpu.capture(twins.actual.step)
    for rate in (0.5, 0.0, 0.25):
        lr.fill_(rate), second_lr.fill_(2 * rate), replay()
        twins.expected.lr = rate
        twins.expected.step(grads)
    twins.check()


def test_the_real_scaler_skips_an_overflow_and_backs_off(torch_gpu):
    param = torch.nn.Parameter(torch_gpu.ones(5))
    scaler = torch.amp.GradScaler(param.device.type, init_scale=4.0)
    opt = fusestep.torch.AdamW([param], weight_decay=0)
    for factor in (1.0, np.inf, 1.0):
        opt.zero_grad(), scaler.scale(param.sum() * factor).backward(), scaler.step(opt), scaler.update()
    assert (scaler.get_scale(), opt.state[param]["step"].item()) == (2, 2)
    torch.testing.assert_close(param.detach(), torch.full_like(param, 0.998))


def test_a_traced_rule_refuses_cuda_tensors_and_adam_without_a_penalty_runs(torch_gpu):
    param = torch.nn.Parameter(torch_gpu.put(weight := dyadic(0)[1]))
    param.grad = torch_gpu.put(grad := dyadic(1)[1])
    for call in (
        lambda: fusestep.torch.SGD([param], momentum=0.9).step(),
        lambda: fusestep.torch.Adam([param], weight_decay=0.1).step(),
        lambda: fs.Optimizer(param, fs.rules.lion),
        lambda: fs.update(fs.rules.sgd, param, param.grad),
    ):
        with pytest.raises(ValueError, match="kernels for AdamW alone; other rules run on the CPU"):
            call()
    fusestep.torch.Adam([param], lr=0.125).step()
    fs.AdamW(weight, 0.125, weight_decay=0).step(grad)
    assert_same_bits(torch_gpu.get(param), weight)
