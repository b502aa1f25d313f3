"""Puts the CUDA library's host build (tests/cuda/emulator) in the real one's place, with stand-ins for the
frameworks' side of it. Device memory is then host memory, and a stream runs only when waited for."""

import contextlib
import ctypes
import functools
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

from fusestep._arrays import batch, torch_api, torch_tensors
from fusestep._arrays.torch_device import TorchDevice
from fusestep.kernels import cuda
from fusestep.kernels.library import ffi

ROOT = Path(__file__).parents[2]
_Operation = ctypes.CFUNCTYPE(None)


@functools.cache
def library_path():
    """Built where `make test-c` builds it."""
    build, target = ROOT / "build/test-c", "tests/cuda/libfusestep_cuda_emulated.so"
    setup = [
        "meson",
        "setup",
        "--reconfigure",
        build,
        "-Dtests=true",
        "-Demulate_cuda=true",
        "-Dcuda=disabled",
    ]
    for command in (
        [["ninja", "-C", build, target]]
        if (build / target).exists()
        else [setup, ["ninja", "-C", build, target]]
    ):
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    return str(build / target)


@functools.cache
def controls():
    """The functions of controls.h."""
    library, pointer = ctypes.CDLL(library_path()), ctypes.c_void_p
    for name in ("wait", "begin_capture", "end_capture", "destroy_graph"):
        getattr(library, f"emulator_{name}").argtypes = [pointer]
    library.emulator_queue.argtypes, library.emulator_replay.argtypes = (
        [_Operation, pointer],
        [pointer, pointer],
    )
    library.emulator_end_capture.restype = pointer
    return library


@functools.cache
def _library():
    return ffi.dlopen(library_path())


def fake_cupy():
    """As much of CuPy as fusestep and its tests use. Its module has `waits`, which counts them."""
    kept, streams, ordinals = [], [], [0]  # memory and callbacks must outlive what is queued

    def queue(operation):
        kept.append(callback := _Operation(operation))
        controls().emulator_queue(callback, current[-1].ptr)

    class Stream:
        def __init__(self, non_blocking=False):
            self.ptr, self._capturing = len(streams), False
            streams.append(self)

        def __enter__(self):
            current.append(self)
            return self

        def __exit__(self, *_):
            current.pop()

        def synchronize(self):
            assert not self._capturing, "waiting would have ruined the capture"
            module.waits += 1
            controls().emulator_wait(self.ptr)

        def is_capturing(self):
            return self._capturing

        def begin_capture(self):
            self._capturing = True
            controls().emulator_begin_capture(self.ptr)

        def end_capture(self):
            self._capturing, graph = False, controls().emulator_end_capture(self.ptr)
            return SimpleNamespace(launch=lambda: controls().emulator_replay(graph, current[-1].ptr))

        def record(self):
            event = SimpleNamespace(done=False, synchronize=lambda: event.done or self.synchronize())
            queue(lambda: setattr(event, "done", True))
            return event

    current = [Stream()]

    class Device:
        def __init__(self, ordinal=0):
            self.id = ordinal

        def __enter__(self):
            ordinals.append(self.id)

        def __exit__(self, *_):
            ordinals.pop()

        def synchronize(self):
            for stream in streams:
                stream.synchronize()

    class ndarray:
        def __init__(self, memory, device=None):
            kept.append(memory)
            self._memory, self.device = memory, device or Device(ordinals[-1])
            self.data = SimpleNamespace(ptr=memory.ctypes.data)
            self.shape, self.strides, self.dtype, self.ndim = (
                memory.shape,
                memory.strides,
                memory.dtype,
                memory.ndim,
            )

        def __dlpack__(self, **_):
            raise AssertionError("an export would make streams wait for each other")

        def __len__(self):
            return len(self._memory)

        def __getitem__(self, index):
            return ndarray(self._memory[index], self.device)

        def reshape(self, *shape):
            return ndarray(self._memory.reshape(*shape), self.device)

        @property
        def T(self):
            return ndarray(self._memory.T, self.device)

        def fill(self, value):
            queue(lambda: self._memory.fill(value))

        def astype(self, dtype):
            out = empty(self.shape, dtype)
            queue(lambda: np.copyto(out._memory, self._memory, "unsafe"))
            return out

        def __mul__(self, other):
            out = empty(self.shape, self.dtype)
            queue(lambda: np.multiply(self._memory, other._memory, out=out._memory))
            return out

        def set(self, values):
            queue(functools.partial(np.copyto, self._memory, values.copy()))

        def get(self, out=None, blocking=True):
            out = np.empty(self.shape, self.dtype) if out is None else out
            queue(lambda: np.copyto(out, self._memory))
            if blocking:
                current[-1].synchronize()
            return out

        def item(self):
            return self.get().item()

    def empty(shape, dtype):
        memory = np.empty(shape, dtype)
        memory.reshape(-1).view(np.uint8).fill(0xFF)
        return ndarray(memory)

    runtime = SimpleNamespace(is_hip=False)
    gpu = SimpleNamespace(
        Device=Device, Stream=Stream, get_current_stream=lambda: current[-1], runtime=runtime
    )
    module = SimpleNamespace(
        ndarray=ndarray, empty=empty, asarray=lambda x: ndarray(np.array(x)), cuda=gpu, waits=0
    )
    return module


@contextlib.contextmanager
def with_cupy():
    """Yields the stand-in for CuPy."""
    cupy = fake_cupy()
    with mock.patch.object(cuda, "_library", _library), contextlib.ExitStack() as stack:
        # patch.dict would also forget whatever is imported meanwhile.
        for name, module in (("cupy", cupy), ("cupyx", SimpleNamespace(empty_pinned=np.empty))):
            stack.callback(
                *(
                    (sys.modules.__setitem__, name, sys.modules[name])
                    if name in sys.modules
                    else (sys.modules.pop, name)
                )
            )
            sys.modules[name] = module
        stack.callback(cupy.cuda.Device().synchronize)
        yield cupy


class _Eager:
    """The library, running each call at once, as PyTorch's CPU operations around it do."""

    def __getattr__(self, name):
        def call(*arguments):
            status = found(*arguments)
            controls().emulator_wait(None)
            return status

        return call if callable(found := getattr(_library(), name)) else found


@contextlib.contextmanager
def with_torch():
    """Makes fusestep take PyTorch's CPU tensors for CUDA ones, in the batch reader too."""
    import torch

    def device_of(value):
        return TorchDevice(0) if isinstance(value, torch.Tensor) and value.is_cpu else None

    def find(torch, kind=None, index=None, find=torch_api.find):
        return find(torch) if kind else find(torch, "cuda", 0)

    stream = SimpleNamespace(cuda_stream=0, record_event=lambda: SimpleNamespace(query=lambda: True))
    with (
        mock.patch.object(cuda, "_library", _Eager),
        mock.patch.object(TorchDevice, "kind", "cpu"),
        mock.patch.object(torch_tensors, "device_of", device_of),
        mock.patch.object(torch_api, "find", find),
        mock.patch.object(batch, "_known_objects", functools.cache(batch._known_objects.__wrapped__)),
        mock.patch.multiple(
            torch.cuda,
            current_stream=lambda _=None: stream,
            device=contextlib.nullcontext,
            is_current_stream_capturing=lambda: False,
            synchronize=lambda _=None: None,
        ),
    ):
        yield
