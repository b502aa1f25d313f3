"""Fused optimizer kernels: unscale, clip, accumulate, AdamW and cast in the fewest passes over memory."""

from ._engine import StepResult
from ._functions import (
    accumulate,
    adamw_update,
    cast,
    clip_by_global_norm_,
    clip_by_norm_,
    clip_by_value_,
    global_norm,
)
from ._optimizer import AdamW
from ._runtime import get_include, get_library_dir, get_num_threads, info, set_num_threads

__all__ = [
    "AdamW",
    "StepResult",
    "accumulate",
    "adamw_update",
    "cast",
    "clip_by_global_norm_",
    "clip_by_norm_",
    "clip_by_value_",
    "get_include",
    "get_library_dir",
    "get_num_threads",
    "global_norm",
    "info",
    "set_num_threads",
]


def __getattr__(name: str) -> object:
    # So that these work after a bare `import fusestep`, which must not load their frameworks.
    if name in ("distribute", "jax", "numba", "torch"):
        return getattr(__import__(f"fusestep.{name}"), name)
    raise AttributeError(f"module 'fusestep' has no attribute {name!r}")
