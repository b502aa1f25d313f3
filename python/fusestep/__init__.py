"""Fused optimizer kernels: unscale, clip, accumulate, AdamW and cast in the fewest passes over memory."""

from . import rules as rules
from ._engine.diagnostics import get_include, get_library_dir, get_num_threads, info, set_num_threads
from ._engine.results import StepResult
from ._optim.classes import AdamW, Optimizer
from ._optim.functions import (
    accumulate,
    cast,
    clip_by_global_norm_,
    clip_by_norm_,
    clip_by_value_,
    gather,
    global_norm,
)
from ._optim.updates import adamw_update, update
from ._variables.accumulator import GradientAccumulator
from ._variables.adam import AdamWeightDecay
from ._variables.autocast import AutoCastVariable, create_autocast_variable, enable_auto_cast_variables
from ._variables.enums import VariableAggregation, VariableSynchronization
from ._variables.factory import create_optimizer
from ._variables.gradients import (
    all_reduce_sum_gradients,
    filter_empty_gradients,
    make_global_gradient_clipnorm_fn,
    make_gradient_clipnorm_fn,
    make_gradient_clipvalue_fn,
)
from ._variables.schedules import PolynomialDecay, WarmUp
from ._variables.slices import IndexedSlices
from ._variables.variable import Variable
from .kernels.devices import DeviceScalar

__all__ = [
    "AdamW",
    "AdamWeightDecay",
    "AutoCastVariable",
    "DeviceScalar",
    "GradientAccumulator",
    "IndexedSlices",
    "Optimizer",
    "PolynomialDecay",
    "StepResult",
    "Variable",
    "VariableAggregation",
    "VariableSynchronization",
    "WarmUp",
    "accumulate",
    "adamw_update",
    "all_reduce_sum_gradients",
    "cast",
    "clip_by_global_norm_",
    "clip_by_norm_",
    "clip_by_value_",
    "create_autocast_variable",
    "create_optimizer",
    "enable_auto_cast_variables",
    "filter_empty_gradients",
    "gather",
    "get_include",
    "get_library_dir",
    "get_num_threads",
    "global_norm",
    "info",
    "make_global_gradient_clipnorm_fn",
    "make_gradient_clipnorm_fn",
    "make_gradient_clipvalue_fn",
    "set_num_threads",
    "update",
]


def __getattr__(name: str) -> object:
    # So that these work after a bare `import fusestep`, which must not load their frameworks.
    if name in ("distribute", "jax", "numba", "testing", "torch"):
        return getattr(__import__(f"fusestep.{name}"), name)
    raise AttributeError(f"module 'fusestep' has no attribute {name!r}")
