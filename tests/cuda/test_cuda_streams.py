"""Streams, graphs, and what goes wrong with devices."""

import os
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings

import fusestep as fs
from fusestep._arrays import device_of
from fusestep.kernels import cuda
from fusestep.testing._floats import F32
from support import emulated_cuda, gpus, mirrored_cuda, strategies
from support.problems import assert_same_problem, run_optimizer


def ones(gpu, length=70_001):
    return gpu.put(np.ones(length, F32))


def test_a_step_is_ordered_on_the_current_stream(streaming_gpu):
    gpu = streaming_gpu
    param, grad = ones(gpu), ones(gpu)
    opt = fs.AdamW(param, weight_decay=0, clip_global_norm=np.inf)
    opt.step(grad), gpu.fill(grad, 1)  # loading a kernel may wait, and CuPy fills zeros without one
    # On a real GPU the stream is kept busy, so a step on another would see the old gradient.
    with gpu.other_stream(), gpu.never_waiting():
        gpu.fill(grad, 2)
        result = opt.step(grad)
        gpu.fill(grad, 3)
    assert result.grad_norm == np.sqrt(4 * 70_001)


@pytest.mark.parametrize("read", [fs.AdamW.master_weights, fs.AdamW.moments], ids=lambda read: read.__name__)
def test_copies_of_the_state_wait_for_a_step_on_another_stream(streaming_gpu, read):
    gpu = streaming_gpu
    opt, grad, expected = fs.AdamW(ones(gpu, 9)), ones(gpu, 9), fs.AdamW(np.ones(9, F32))
    opt.step(grad), read(opt)  # loading a kernel may wait
    with gpu.other_stream(), gpu.never_waiting():
        opt.step(grad)
    expected.step(np.ones(9, F32)), expected.step(np.ones(9, F32))
    assert np.array_equal(read(opt), read(expected))


def test_a_sample_s_pinned_memory_outlives_its_copy(emulated):
    array = ones(emulated, 4)
    fetch = device_of(array).download_later(array)
    assert fetch() is None and emulated.cupy.waits == 0
    del fetch
    assert emulated.cupy.waits == 1


def test_a_graph_replays_with_a_changing_rate(streaming_gpu):
    gpu = streaming_gpu
    param, grad, lr = ones(gpu), ones(gpu), gpu.put(np.float32(9))
    expected = fs.AdamW(weights := np.ones(70_001, F32), clip_global_norm=1.0)
    opt = fs.AdamW(param, lr, clip_global_norm=1.0)
    result, replay = gpu.capture(lambda: opt.step(grad))
    for rate, value in [(1e-3, 1), (0, 2), (5e-4, np.inf), (5e-4, 3)]:
        gpu.fill(lr, rate), gpu.fill(grad, value), replay()
        fs.global_norm(ones(gpu, 5))  # must not take the graph's table
        expected.lr = rate
        assert repr(result) == repr(expected.step(np.full(70_001, value, F32)))
    assert opt.steps == 3 and np.array_equal(gpu.get(param), weights)


def test_graphs_may_split_accumulating_from_stepping_and_outlive_a_load(streaming_gpu):
    gpu = streaming_gpu
    param, grad = ones(gpu, 9), ones(gpu, 9)
    opt = fs.AdamW(param, clip_global_norm=np.inf)
    blank = opt.state_dict()
    opt.accumulate(grad), opt.step()
    _, add = gpu.capture(lambda: opt.accumulate(grad))
    result, step = gpu.capture(opt.step)
    opt.load_state_dict(blank)
    add(), add()
    assert opt.accumulated == 2
    step()
    assert (result.grad_norm, opt.steps, opt.accumulated) == (6, 1, 0)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_what_a_replay_would_get_wrong_is_refused_during_capture(streaming_gpu):
    gpu = streaming_gpu
    p, g, m, v = (ones(gpu, 4) for _ in range(4))
    opt, norm = fs.AdamW(p, lambda step: 0.1), fs.global_norm(g)
    for mistake, words in [
        (lambda: opt.step(g), "lr is a function"),
        (lambda: opt.accumulate(g), "first accumulate"),
        (lambda: opt.steps, "waits"),
        (lambda: float(norm), "waits"),
        (lambda: fs.AdamW(m), "making an optimizer"),
        (lambda: fs.adamw_update(p, g, m, v, step=1), "step number"),
    ]:
        with pytest.raises(RuntimeError, match=f"{words}.*captured"):
            gpu.capture(mistake)
    assert opt.accumulated == 0 and gpu.get(p).tolist() == [1] * 4


@settings(max_examples=40)
@given(problem=strategies.problems(for_optimizer=True), layouts=strategies.layout_lists)
@pytest.mark.parametrize("name", ["emulated-cupy", pytest.param("gpu-cupy", marks=gpus.needs_gpu)])
def test_for_one_clip_factor_any_step_has_the_cpu_s_bits(name, problem, layouts):
    if problem.known_norm is None:
        problem.clip_global_norm = problem.clip_tensor_norm = None
    actual, expected = problem.placed(layouts), problem.placed(layouts)
    with gpus.opened(name), mirrored_cuda.in_place_of_c():
        result = run_optimizer(actual, None)
    assert repr(result) == repr(run_optimizer(expected, None))
    assert_same_problem(actual, expected)


def test_launches_do_not_grow_with_the_number_of_tensors(emulated):
    def launches(count):
        opt = fs.AdamW([ones(emulated, 64) for _ in range(count)], clip_global_norm=1.0)
        before = emulated_cuda.controls().emulator_calls(b"cudaLaunchKernel")
        opt.step([ones(emulated, 64)] * count)
        return emulated_cuda.controls().emulator_calls(b"cudaLaunchKernel") - before

    assert launches(1) == launches(300) == 4


def test_a_call_runs_on_its_arrays_device_and_refuses_another_s(emulated):
    with emulated.cupy.cuda.Device(1):
        second = ones(emulated, 4)
    norm = fs.global_norm(second)
    assert float(norm) == 2 and emulated_cuda.controls().emulator_launch_ordinal() == 1
    with pytest.raises(ValueError, match=r"grads is on cuda:1 \(CuPy\), but sums is on cuda:0"):
        fs.accumulate(ones(emulated, 4), second)
    with pytest.raises(ValueError, match="scale is on cuda:1"):
        fs.accumulate(ones(emulated, 4), ones(emulated, 4), scale=norm)


def test_a_failed_launch_and_a_lack_of_memory_are_named(emulated):
    param = ones(emulated, 4)
    opt = fs.AdamW(param)
    emulated_cuda.controls().emulator_fail(b"cudaLaunchKernel")
    with pytest.raises(RuntimeError, match="cudaLaunchKernel failed with CUDA error"):
        opt.step(ones(emulated, 4))
    assert opt.steps == 0 and emulated.get(param).tolist() == [1] * 4
    emulated_cuda.controls().emulator_fail(b"cudaHostAlloc")
    with pytest.raises(RuntimeError, match=r"cudaHostAlloc failed .* out of memory"):
        fs.global_norm([param] * 20_000)  # a larger table than any so far


@pytest.mark.parametrize("problem", ["built without CUDA", "no driver"])
def test_info_and_the_error_say_why_there_is_no_cuda(problem, tmp_path):
    load_afresh = cuda._library.__wrapped__
    path = emulated_cuda.library_path() if problem == "no driver" else str(tmp_path / "missing.so")
    with (
        gpus.opened("emulated-cupy") as gpu,
        mock.patch.multiple(cuda, library_path=lambda: path, _library=load_afresh),
    ):
        fail = emulated_cuda.controls().emulator_fail if problem == "no driver" else len
        fail(b"cudaGetDeviceCount")
        assert problem in fs.info()["cuda"]
        fail(b"cudaGetDeviceCount")
        with pytest.raises(RuntimeError, match=f"CUDA arrays cannot be used: .*{problem}"):
            fs.global_norm(ones(gpu, 4))


def test_the_installed_library_is_usable_exactly_where_there_is_a_gpu():
    built = os.path.exists(cuda.library_path())
    assert built or os.environ.get("CUDA") != "enabled"
    expected = (
        "available"
        if gpus.HAS_GPU
        else "unavailable: there is no GPU"
        if built
        else "unavailable: fusestep was built without"
    )
    assert fs.info()["cuda"].startswith(expected)


def test_a_tensor_past_two_billion_elements_is_stepped_whole(real_gpu):
    length, places = 2**31 + 17, [0, 2**31 - 1, 2**31, 2**31 + 16]
    param = torch.ones(length, dtype=torch.bfloat16, device="cuda")
    grad = torch.zeros_like(param)
    grad[places] = 1
    result = fs.AdamW(param, 0.5, weight_decay=0, clip_global_norm=np.inf).step(grad)
    assert result.grad_norm == 2 and param[places].tolist() == [0.5] * 4
    assert sum(int((part != 1).sum()) for part in param.split(2**28)) == 4


def test_running_out_of_device_memory_raises_the_framework_s_error(real_gpu):
    param = torch.empty(int(torch.cuda.mem_get_info()[0] * 0.6), dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        fs.AdamW(param[: len(param) // 4 * 4].view(torch.float32))
    del param
    torch.cuda.empty_cache()
