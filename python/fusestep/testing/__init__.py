"""A kit for testing optimizer kernels: strategies, a float64 reference, comparisons and derived bounds."""

try:
    import hypothesis as _hypothesis  # noqa: F401
except ModuleNotFoundError as _error:
    if _error.name != "hypothesis":
        raise
    raise ModuleNotFoundError(
        "fusestep.testing needs Hypothesis: pip install 'fusestep[testing]'", name="hypothesis"
    ) from None

from ._adamw import adamw_bounds, adamw_reference
from ._bounds import Arithmetic, Bounded, exact
from ._check import check_adamw
from ._compare import assert_same_bits, assert_within, assert_within_ulps, ulp_distance
from ._layouts import Layout, assert_guards_intact, place
from ._strategies import awkward_floats, hyperparameters, layouts, shapes, tensors

__all__ = [
    "Arithmetic",
    "Bounded",
    "Layout",
    "adamw_bounds",
    "adamw_reference",
    "assert_guards_intact",
    "assert_same_bits",
    "assert_within",
    "assert_within_ulps",
    "awkward_floats",
    "check_adamw",
    "exact",
    "hyperparameters",
    "layouts",
    "place",
    "shapes",
    "tensors",
    "ulp_distance",
]
