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
def _library() -> Any:
    """The library, or a string that says why there is none."""
    try:
        return ffi.dlopen(shared_library_path("fusestep"))
    except OSError as error:
        return damaged_install(error)


def why_unavailable() -> str | None:
    return library if isinstance(library := _library(), str) else None


def load() -> Any:
    if isinstance(library := _library(), str):
        raise RuntimeError(library)
    return library
