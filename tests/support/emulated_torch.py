"""Stand-ins for torch.cuda over the emulated CUDA library, with CPU tensors taken for CUDA ones.

There is one stream, which runs its work at once, and another for captures.
"""

import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fusestep._arrays import reader, torch_tensors
from fusestep._arrays.torch_device import TorchDevice
from fusestep.kernels.native import cuda

from . import emulated_cuda
from .emulated_cuda import controls

_CAPTURING = 0x70
_stream = SimpleNamespace(cuda_stream=0, record_event=lambda: SimpleNamespace(query=lambda: True))


class _Eager:
    """The library, running each call at once, as PyTorch's CPU operations around it do."""

    def __getattr__(self, name):
        def call(*arguments):
            status = found(*arguments)
            controls().emulator_wait(None)
            return status

        return call if callable(found := getattr(emulated_cuda.library(), name)) else found


class _Graph(TorchDispatchMode):
    """While it is entered, PyTorch's operations join the library's launches in the emulator's graph."""

    def __init__(self):
        super().__init__()
        self._kept = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        run = functools.partial(func, *args, **kwargs or {})
        if func.namespace != "aten" or func.is_view:
            return run()
        writes = func._schema.is_mutable
        result = args[0] if writes else run()
        assert isinstance(result, torch.Tensor), f"{func} waits, which would have ruined the capture"
        self._kept.append(emulated_cuda.queue(run if writes else lambda: result.copy_(run()), _CAPTURING))
        return result

    @contextlib.contextmanager
    def capturing(self):
        controls().emulator_begin_capture(_CAPTURING)
        try:
            with mock.patch.object(_stream, "cuda_stream", _CAPTURING), self:
                yield
        finally:
            self._handle = controls().emulator_end_capture(_CAPTURING)

    @torch.inference_mode()
    def replay(self):
        controls().emulator_replay(self._handle, None)
        controls().emulator_wait(None)


class CudaMeansCpu(TorchFunctionMode):
    """For code that says device="cuda"."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if kwargs and kwargs.get("device") == "cuda":
            kwargs = {**kwargs, "device": "cpu"}
        return func(*args, **kwargs or {})


def _device_of(value):
    return TorchDevice(0) if isinstance(value, torch.Tensor) and value.is_cpu else None


@contextlib.contextmanager
def _devices_swapped_in_the_reader():
    reader.meet_new_libraries()
    api = reader.known.torch
    api.host_type, api.gpu_type = api.gpu_type, api.host_type
    try:
        yield
    finally:
        api.host_type, api.gpu_type = api.gpu_type, api.host_type


def _synchronize(_=None):
    assert _stream.cuda_stream != _CAPTURING, "waiting would have ruined the capture"


@contextlib.contextmanager
def installed():
    with (
        mock.patch.object(cuda, "_library", _Eager),
        mock.patch.object(TorchDevice, "kind", "cpu"),
        mock.patch.object(torch_tensors, "device_of", _device_of),
        _devices_swapped_in_the_reader(),
        mock.patch.multiple(
            torch.cuda,
            current_stream=lambda _=None: _stream,
            device=contextlib.nullcontext,
            is_current_stream_capturing=lambda: _stream.cuda_stream == _CAPTURING,
            synchronize=_synchronize,
            CUDAGraph=_Graph,
            graph=_Graph.capturing,
        ),
    ):
        yield
