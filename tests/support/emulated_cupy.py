"""A stand-in for CuPy, over the emulated CUDA library."""

import contextlib
import functools
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from fusestep.kernels.native import cuda

from . import emulated_cuda
from .emulated_cuda import controls


def _new_module():
    """As much of CuPy as fusestep and its tests use. Its module has `waits`, which counts them."""
    kept, streams, ordinals = [], [], [0]  # memory and callbacks must outlive what is queued

    def queue(operation):
        kept.append(emulated_cuda.queue(operation, current[-1].ptr))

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
            assert (values.dtype, values.shape) == (self.dtype, self.shape)
            queue(functools.partial(np.copyto, self._memory, values.copy()))

        def get(self, out=None, blocking=True):
            out = np.empty(self.shape, self.dtype) if out is None else out
            assert (out.dtype, out.shape) == (self.dtype, self.shape)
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
def installed():
    """Yields the stand-in."""
    cupy = _new_module()
    # mock.patch.dict would also forget whatever is imported meanwhile.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda, "_library", emulated_cuda.library)
        patch.setitem(sys.modules, "cupy", cupy)
        patch.setitem(sys.modules, "cupyx", SimpleNamespace(empty_pinned=np.empty))
        try:
            yield cupy
        finally:
            cupy.cuda.Device().synchronize()
