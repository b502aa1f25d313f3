"""Private: lends PyTorch's threads to the engine. See csrc/hosts/torch/threads.c."""

import ctypes
import functools
import os

import torch

from ..kernels.library import shared_library_path
from ..kernels.protocol import Threads

# Linux's PF_FORKNOEXEC, among the flags in /proc/self/stat.
_FORKED_WITHOUT_EXEC = 0x40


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


@functools.cache
def in_forked_child() -> bool:
    """PyTorch's OpenMP hangs in such a child, which also has no spinning threads for a step to avoid.

    The kernel is asked, because the fork may have come before this module was imported.
    """
    with open("/proc/self/stat", "rb") as status:
        # The flags are the seventh field after the program's name, which may hold any character.
        return bool(int(status.read().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)


os.register_at_fork(after_in_child=in_forked_child.cache_clear)


@functools.cache
def _threads(count: int, forked: bool) -> Threads:
    if forked:
        return Threads(count)
    function, pool = _hook()
    return Threads(count, function, ctypes.addressof(pool))


def current() -> Threads:
    return _threads(torch.get_num_threads(), in_forked_child())
