"""A GPU, real or emulated, through PyTorch or CuPy: the few things that tests need of one."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch

from fusestep.testing._floats import BF16

from . import emulated_cupy, emulated_torch
from .backends import HAS_GPU
from .producers import as_torch

needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="there is no NVIDIA GPU")
# About half a second.
_BUSY_CYCLES = 10**9


@contextlib.contextmanager
def _still_busy_afterwards(stream):
    with torch.cuda.stream(stream):
        torch.cuda._sleep(_BUSY_CYCLES)
    busy = stream.record_event()
    yield
    assert not busy.query(), "something waited for the device"


class _Gpu:
    def ones(self, length):
        return self.put(np.ones(length, np.float32))


class TorchGpu(_Gpu):
    has_bfloat16 = True

    def __init__(self, emulated):
        self.emulated = emulated

    def put(self, x):
        return as_torch(np.array(x)).to("cpu" if self.emulated else "cuda")

    def get(self, tensor):
        torch.cuda.synchronize()
        host = tensor.detach().to("cpu", copy=True)
        return host.view(torch.int16).numpy().view(BF16) if host.dtype == torch.bfloat16 else host.numpy()

    def fill(self, tensor, value):
        tensor.fill_(value)

    @contextlib.contextmanager
    def never_waiting(self):
        if self.emulated:
            refuse = mock.Mock(side_effect=AssertionError("something waited for the device"))
            reads = dict.fromkeys(("item", "tolist", "__float__", "__bool__", "__int__"), refuse)
            with (
                mock.patch.multiple(torch.Tensor, **reads),
                mock.patch.object(torch.cuda, "synchronize", refuse),
            ):
                yield
        else:
            with _still_busy_afterwards(torch.cuda.current_stream()):
                yield

    def other_stream(self):
        torch.cuda.synchronize()
        return torch.cuda.stream(torch.cuda.Stream())

    def capture(self, work):
        """Returns what `work` did, and a function that replays it."""
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = work()
        return result, graph.replay


class CupyGpu(_Gpu):
    has_bfloat16 = False

    def __init__(self, cupy, emulated):
        self.cupy, self.emulated = cupy, emulated

    def put(self, x):
        return self.cupy.asarray(x)

    def get(self, array):
        self.cupy.cuda.Device().synchronize()
        return array.get()

    def fill(self, array, value):
        array.fill(value)

    @contextlib.contextmanager
    def never_waiting(self):
        if self.emulated:
            before = self.cupy.waits
            yield
            assert self.cupy.waits == before, "something waited for the device"
        else:
            pointer = self.cupy.cuda.get_current_stream().ptr
            with _still_busy_afterwards(
                torch.cuda.ExternalStream(pointer) if pointer else torch.cuda.default_stream()
            ):
                yield

    def other_stream(self):
        self.cupy.cuda.Device().synchronize()
        return self.cupy.cuda.Stream(non_blocking=True)

    def capture(self, work):
        with self.other_stream() as stream:
            stream.begin_capture()
            try:
                result = work()
            finally:
                graph = stream.end_capture()
        return result, graph.launch


@contextlib.contextmanager
def opened(name):
    if name == "emulated-cupy":
        with emulated_cupy.installed() as cupy:
            yield CupyGpu(cupy, emulated=True)
    elif name == "emulated-torch":
        with emulated_torch.installed():
            yield TorchGpu(emulated=True)
    elif name == "gpu-cupy":
        import cupy

        yield CupyGpu(cupy, emulated=False)
    else:
        yield TorchGpu(emulated=False)


def fixture(*names):
    @pytest.fixture(params=[pytest.param(name, marks=[needs_gpu] * name.startswith("gpu")) for name in names])
    def each(request):
        with opened(request.param) as gpu:
            yield gpu

    return each
