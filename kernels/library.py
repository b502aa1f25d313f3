"""Private: finds and loads the C library."""

import functools
from importlib import resources
from typing import Any

from ._ffi import ffi as _generated

ffi: Any = _generated


def constant(name: str) -> int:
    """An enumerator of the C headers."""
    return int(ffi.integer_const(name))


def package_path(*parts: str) -> str:
    return str(resources.files("fusestep").joinpath(*parts))


def shared_library_path(name: str) -> str:
    return package_path("lib", f"lib{name}.so")


def damaged_install(error: OSError) -> str:
    return f"fusestep's install is damaged: its C library did not load. Reinstall the package ({error})"


@functools.cache
def load() -> Any:
    try:
        return ffi.dlopen(shared_library_path("fusestep"))
    except OSError as error:
        raise RuntimeError(damaged_install(error)) from None
