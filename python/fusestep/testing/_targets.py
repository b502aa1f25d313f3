"""Private module: the ways to run a kernel in the installed package, as `update`s for `check_adamw`."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .._optim.updates import adamw_update
from ..kernels import NATIVE
from ..kernels.library import load
from ..kernels.tables import Array
from ._layouts import ALIGNMENT
from ._trial import Function

_ISA_PREFIX = "FUSESTEP_ISA_"

# An upload copies flat memory to the GPU. It returns a view of the copy, and a function that fetches it.
Upload = Callable[[Array, int, Array], tuple[Any, Callable[[], Array]]]


class Target(NamedTuple):
    """A back end on the CPU, and for C its instruction set."""

    backend: str
    isa: str | None = None

    def __str__(self) -> str:
        return "-".join(filter(None, self))

    @contextlib.contextmanager
    def selected(self) -> Iterator[str]:
        """Yields the `backend` argument that reaches this target. The choice holds for the whole process."""
        before = NATIVE.isa
        if self.isa:
            NATIVE.isa = getattr(load(), _ISA_PREFIX + self.isa.upper())
        try:
            yield self.backend
        finally:
            NATIVE.isa = before

    def update(self, *arrays: Array, **options: Any) -> None:
        with self.selected() as backend:
            adamw_update(*arrays, **options, backend=backend)


def known_isas() -> list[str]:
    codes = {name: getattr(load(), name) for name in dir(load()) if name.startswith(_ISA_PREFIX)}
    # The code 0 leaves the choice to the library.
    return [
        name.removeprefix(_ISA_PREFIX).lower() for name in sorted(codes, key=codes.__getitem__) if codes[name]
    ]


def _through_cupy(memory: Array, first: int, like: Array) -> tuple[Any, Callable[[], Array]]:
    import cupy

    copy = cupy.asarray(memory)
    return cupy.lib.stride_tricks.as_strided(copy[first:], like.shape, like.strides), copy.get


def _through_torch(memory: Array, first: int, like: Array) -> tuple[Any, Callable[[], Array]]:
    import torch

    copy = torch.tensor(memory).cuda()
    strides = [stride // like.itemsize for stride in like.strides]
    return copy.as_strided(like.shape, strides, first), lambda: copy.cpu().numpy()


def _update_on_gpu(upload: Upload, *arrays: Array, **options: Any) -> None:
    """Copies whole buffers, so that the GPU meets the same strides, alignment and guards."""
    memories, copies = [], []
    for x in arrays:
        buffer: Any = x.base
        aligned = buffer[-buffer.ctypes.data % ALIGNMENT :]
        memories.append(memory := aligned[: aligned.size - aligned.size % x.itemsize].view(x.dtype))
        copies.append(upload(memory, (x.ctypes.data - memory.ctypes.data) // x.itemsize, x))
    adamw_update(*(view for view, _ in copies), **options, backend="c")
    for memory, (_, fetch) in zip(memories, copies, strict=True):
        memory[...] = fetch()


def gpu_updates() -> Iterator[tuple[str, Function | str]]:
    """For each array library, an update on the current GPU, or why there is none."""
    for name, upload in (("cupy", _through_cupy), ("torch", _through_torch)):
        try:
            library = importlib.import_module(name)
        except (ImportError, OSError) as error:
            yield name, f"{name} did not load ({error})"
            continue
        if name == "torch" and not library.cuda.is_available():
            yield name, "this PyTorch cannot use the GPU"
        else:
            yield name, functools.partial(_update_on_gpu, upload)
