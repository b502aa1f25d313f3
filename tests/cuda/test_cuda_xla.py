"""XLA's CUDA handlers give the CPU's bits, and never skip a step for a traced scalar that is out of range."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest
import xla_steps

from fusestep.kernels.xla import assertions
from fusestep.kernels.xla.native import handlers
from support import emulated_cuda, gpus


def test_the_handlers_give_the_cpu_s_bits_over_the_emulator(tmp_path, monkeypatch):
    sources = [
        *(f"csrc/hosts/xla/{name}.c" for name in ("call", "handlers", "cuda")),
        "tests/cuda/xla_on_emulator.c",
    ]
    includes = ["-Icsrc", "-Icsrc/include", "-isystem", jax.ffi.include_dir()]
    # The emulator's path is not its name, so the loader has to be told where it is.
    library = [path := emulated_cuda.library_path(), f"-Wl,-rpath,{Path(path).parent}"]
    command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", *includes, *sources, *library]
    subprocess.run([*command, "-o", tmp_path / "handlers.so"], cwd=emulated_cuda.ROOT, check=True)
    built = ctypes.CDLL(tmp_path / "handlers.so")
    for kernel in handlers.KERNELS:
        jax.ffi.register_ffi_target(name := f"emulated_{kernel}", jax.ffi.pycapsule(built[name]))
    monkeypatch.setattr(handlers, "target", "emulated_{}".format)
    monkeypatch.setattr(handlers, "register", lambda platform: None)

    launches = emulated_cuda.launches()
    xla_steps.same_bits()
    assert emulated_cuda.launches() > launches and emulated_cuda.controls().emulator_launch_ordinal() == 1

    monkeypatch.setattr(assertions, "on_cpu", lambda *_: 0)  # which is what it lowers to for CUDA
    xla_steps.traced_ranges()


@gpus.needs_gpu
@pytest.mark.parametrize("check", ["same_bits", "traced_ranges", "traced_settings"], ids="gpu-jax-{}".format)
def test_on_a_gpu(check):
    """In a process of its own, as JAX is held to the CPU in this one."""
    settings = {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    subprocess.run([sys.executable, xla_steps.__file__, check], env=os.environ | settings, check=True)
