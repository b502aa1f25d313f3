"""Calls in a CUDA context that is not the device's primary one, on the real driver."""

import subprocess
import sys

import pytest

from support import gpus

# In a process of its own, since frameworks do not expect their memory's context to be destroyed.
PROGRAM = """
import ctypes
from fusestep.kernels.library import ffi
from fusestep.kernels.native import cuda

driver, library = ctypes.CDLL("libcuda.so.1"), cuda.load()
kept = []

def call(name, *arguments):
    assert getattr(driver, name)(*arguments) == 0, name

def made(name, *arguments):
    call(name, ctypes.byref(handle := ctypes.c_void_p()), *arguments)
    return handle

def struct(name, **fields):
    kept.append(new := ffi.new(f"{name} *", {"size": ffi.sizeof(name), **fields}))
    return new

for attempt in range(3):
    context, stream = made("cuCtxCreate_v2", 0, 0), made("cuStreamCreate", 1)
    memory = made("cuMemAlloc_v2", ctypes.c_size_t(1 << 20))
    call("cuMemsetD32_v2", memory, 0x3F800000, ctypes.c_size_t(16))  # ones
    call("cuCtxSynchronize")
    call("cuCtxSetCurrent", None)

    start, shape = ffi.cast("char *", memory.value), ffi.new("int64_t *", 16)
    tensor = struct("fusestep_tensor", dtype=library.FUSESTEP_FLOAT32, data=start, shape=shape, ndim=1)
    device = struct("fusestep_device", workspace=start + 256, workspace_bytes=1 << 19)
    device.stream = ffi.cast("void *", stream.value)
    size = library.fusestep_workspace_bytes(tensor, 1, tensor.size)
    workspace = ffi.new("double[]", size // 8 + 1)
    settings = struct("fusestep_context", device=device, workspace=workspace, workspace_bytes=size)
    args = struct("fusestep_norm_args", count=1, stride=tensor.size, tensors=tensor)
    args.norm = ffi.cast("double *", start + 128)
    assert library.fusestep_norm(args, settings) == 0

    assert made("cuCtxGetCurrent").value is None, "the thread was left in a context"
    call("cuCtxSetCurrent", context)
    call("cuStreamSynchronize", stream)
    norm, source = ctypes.c_double(), ctypes.c_void_p(memory.value + 128)
    call("cuMemcpyDtoH_v2", ctypes.byref(norm), source, ctypes.c_size_t(8))
    assert norm.value == 4
    call("cuCtxDestroy_v2", context)

call("cuDevicePrimaryCtxGetState", 0, ctypes.byref(ctypes.c_uint()), ctypes.byref(active := ctypes.c_int()))
assert not active.value, "the primary context was started"
"""


@pytest.mark.parametrize("program", [pytest.param(PROGRAM, id="gpu-driver", marks=gpus.needs_gpu)])
def test_calls_follow_their_stream_s_context_outlive_it_and_start_no_other(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
