"""The CUDA library's host build (tests/cuda/emulator). Device memory is host memory there, and a stream runs
only when waited for. emulated_cupy and emulated_torch put it in the real one's place."""

import ctypes
import fcntl
import functools
import subprocess
from pathlib import Path

from fusestep.kernels.library import ffi

ROOT = Path(__file__).parents[2]
_Operation = ctypes.CFUNCTYPE(None)


@functools.cache
def library_path():
    """Built where `make test-c` builds it."""
    build, target = ROOT / "build/test-c", "tests/cuda/libfusestep_cuda_emulated.so"
    options = ["-Dtests=true", "-Demulate_cuda=true", "-Dcuda=disabled"]
    build.parent.mkdir(exist_ok=True)
    with open(build.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # against pytest's other workers
        setup = [] if (build / target).exists() else [["meson", "setup", "--reconfigure", build, *options]]
        for command in (*setup, ["ninja", "-C", build, target]):
            done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
    return str(build / target)


@functools.cache
def library():
    return ffi.dlopen(library_path())


@functools.cache
def controls():
    """The functions of controls.h."""
    found, pointer = ctypes.CDLL(library_path()), ctypes.c_void_p
    for name in ("wait", "begin_capture", "end_capture", "destroy_graph"):
        getattr(found, f"emulator_{name}").argtypes = [pointer]
    found.emulator_queue.argtypes, found.emulator_replay.argtypes = (
        [_Operation, pointer],
        [pointer, pointer],
    )
    found.emulator_end_capture.restype = pointer
    return found


def queue(operation, stream):
    """Keep what this returns for as long as the operation may run."""
    controls().emulator_queue(callback := _Operation(operation), stream)
    return callback


def launches():
    return controls().emulator_calls(b"cudaLaunchKernel")
