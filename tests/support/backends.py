"""The ways to run a kernel on this machine. A back end that is listed here gets every test."""

import contextlib
import glob
import os
from typing import NamedTuple

import fusestep as fs
from fusestep.testing._targets import Target


class CudaTarget(NamedTuple):
    """The C back end on a GPU of support.gpus."""

    gpu: str

    def __str__(self):
        return self.gpu

    @contextlib.contextmanager
    def selected(self):
        from . import gpus, mirrored_cuda

        with gpus.opened(self.gpu), mirrored_cuda.in_place_of_c():
            yield "c"


# By the device's files, so that a broken driver, build or framework fails and does not skip.
HAS_GPU = bool(glob.glob("/dev/nvidia[0-9]*"))
# The emulation takes minutes over all these tests, so by default only tests/cuda uses it.
CUDA = [CudaTarget("gpu-cupy")] * HAS_GPU
CUDA += [CudaTarget("emulated-cupy")] * ("FUSESTEP_TEST_EMULATED_CUDA" in os.environ)
INSTRUCTION_SETS = [Target("c", isa) for isa in fs.info()["supported_isas"]]
COMPILED = [*INSTRUCTION_SETS, Target("numba"), *CUDA]
# For tests of what the instruction sets share, such as a pool of threads.
COMPILED_NAMES = ["c", "numba"]
ALL = [*COMPILED, Target("reference")]


@contextlib.contextmanager
def threads(count):
    fs.set_num_threads(count)
    try:
        yield
    finally:
        fs.set_num_threads(None)
