"""Private: lends PyTorch's threads to the engine. See csrc/hosts/torch/threads.c."""

import ctypes
import functools
import os

import torch

from ..kernels.library import shared_library_path, why_unavailable
from ..kernels.protocol import Threads

_IMPORTED_IN = os.getpid()


@functools.cache
def _hook() -> tuple[int, ctypes.c_void_p]:
    """Our function's address, and the struct through which it finds PyTorch's."""
    try:
        ours = ctypes.CDLL(shared_library_path("fusestep_torch")).fusestep_on_torch_threads
        theirs = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    except (AttributeError, OSError) as error:
        raise RuntimeError(
            f"fusestep.torch needs PyTorch 2.10 or newer, and a whole install ({error})"
        ) from error
    return ctypes.cast(ours, ctypes.c_void_p).value or 0, ctypes.cast(theirs, ctypes.c_void_p)


def in_forked_child() -> bool:
    """PyTorch's OpenMP hangs there, and has no spinning threads to avoid."""
    return os.getpid() != _IMPORTED_IN


def current() -> Threads:
    count = torch.get_num_threads()
    # Where the C library does not load, neither will this one, and the Numba back end has its own pool.
    if in_forked_child() or why_unavailable():
        return Threads(count)
    function, pool = _hook()
    return Threads(count, function, ctypes.addressof(pool))
