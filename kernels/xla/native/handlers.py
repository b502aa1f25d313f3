"""Private: loads the handlers of csrc/hosts/xla and registers them with XLA."""

import ctypes
import functools
import os

import jax

from ...library import shared_library_path

KERNELS = ("update", "norm", "accumulate")
# The handler that raises an error, which only the CPU has.
REQUIRE = "fusestep_require"
_XLA_NAMES = {"cpu": "cpu", "cuda": "CUDA"}
_NEEDS = {"cpu": "jaxlib", "cuda": "jaxlib and the CUDA compiler"}
PLATFORMS = tuple(_XLA_NAMES)


def target(kernel: str) -> str:
    return f"fusestep_{kernel}"


def devices_of(platform: str) -> list[jax.Device]:
    """Empty where a program is only being exported for that platform."""
    try:
        return list(jax.devices(platform))
    except RuntimeError:
        return []


@functools.cache
def register(platform: str) -> None:
    """Call it when lowering, not on import: it starts JAX's back ends, which jax.distributed must precede."""
    path = shared_library_path(f"fusestep_xla_{platform}")
    if not os.path.exists(path):
        raise RuntimeError(
            f"this fusestep was built without its XLA handlers for {platform}: reinstall it with "
            f'{_NEEDS[platform]} available, or pass backend="jnp"'
        )
    # A running back end refuses a handler with an exception. One that starts later would fail to start.
    devices_of(platform)
    try:
        library = ctypes.CDLL(path)
        for name in (*KERNELS, "require") if platform == "cpu" else KERNELS:
            handler = jax.ffi.pycapsule(getattr(library, f"fusestep_xla_{name}"))
            jax.ffi.register_ffi_target(target(name), handler, platform=_XLA_NAMES[platform])
    except (OSError, RuntimeError) as error:
        raise RuntimeError(
            f"fusestep's XLA handlers for {platform} could not be registered with JAX {jax.__version__}: "
            f'rebuild fusestep against this jaxlib, or pass backend="jnp" ({error})'
        ) from error
