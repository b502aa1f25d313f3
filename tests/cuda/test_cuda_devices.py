"""What a call asks of the host and the device, and what goes wrong with them."""

import os
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import fusestep as fs
from fusestep._arrays import torch_tensors
from fusestep.kernels.native import cuda
from support import emulated_cuda, gpus


def test_launches_do_not_grow_with_the_number_of_tensors(emulated):
    def launches(count):
        opt = fs.AdamW([emulated.ones(64) for _ in range(count)], clip_global_norm=1.0)
        before = emulated_cuda.launches()
        opt.step([emulated.ones(64)] * count)
        return emulated_cuda.launches() - before

    assert launches(1) == launches(30) == 4


def test_the_gradients_of_a_step_are_read_natively(torch_gpu):
    opt, grads = fs.AdamW([torch_gpu.ones(3), torch_gpu.ones(2)]), [torch_gpu.ones(3), torch_gpu.ones(2)]
    with mock.patch.object(torch_tensors, "describe", side_effect=AssertionError("read in Python")):
        opt.step(grads)
    assert opt.steps == 1


def test_the_state_claims_no_memory_of_the_host_s(emulated):
    def writable_bytes():
        return 1024 * int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    # Each moment is too large for malloc to take it from what it already has.
    param = emulated.ones(9 << 20)
    before = writable_bytes()
    opt = fs.AdamW(param)
    # The emulated device's own copy is one of the host's.
    assert round((writable_bytes() - before) / opt.state_nbytes) <= 1


def test_a_call_runs_on_its_arrays_device_and_refuses_another_s(emulated):
    with emulated.cupy.cuda.Device(1):
        second = emulated.ones(4)
    norm = fs.global_norm(second)
    assert float(norm) == 2 and emulated_cuda.controls().emulator_launch_ordinal() == 1
    with pytest.raises(ValueError, match=r"grads is on cuda:1 \(CuPy\), but sums is on cuda:0"):
        fs.accumulate(emulated.ones(4), second)
    with pytest.raises(ValueError, match="scale is on cuda:1"):
        fs.accumulate(emulated.ones(4), emulated.ones(4), scale=norm)


def test_a_failed_launch_and_a_lack_of_memory_are_named(emulated):
    param = emulated.ones(4)
    opt = fs.AdamW(param)
    emulated_cuda.controls().emulator_fail(b"cudaLaunchKernel")
    with pytest.raises(RuntimeError, match="cudaLaunchKernel failed with CUDA error"):
        opt.step(emulated.ones(4))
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
            fs.global_norm(gpu.ones(4))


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
    torch.cuda.empty_cache()
    # With its two moments it needs more than the device has.
    param = torch.empty(int(0.4 * torch.cuda.mem_get_info()[1]) // 4, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        fs.AdamW(param)
    del param
    torch.cuda.empty_cache()
