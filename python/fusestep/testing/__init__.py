"""A kit for testing optimizer kernels: strategies, a float64 reference, comparisons and derived bounds."""

from typing import TYPE_CHECKING, Any

from .. import _extras
from ._adamw import adamw_bounds, adamw_reference
from ._bounds import Arithmetic, Bounded, exact
from ._check import check_adamw, check_rule
from ._check_cast import check_cast
from ._check_clip import check_clip
from ._compare import assert_same_bits, assert_within, assert_within_ulps, ulp_distance
from ._layouts import Layout, assert_guards_intact, place
from ._rule_bounds import rule_bounds

if TYPE_CHECKING:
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
    "check_cast",
    "check_clip",
    "check_rule",
    "exact",
    "hyperparameters",
    "layouts",
    "place",
    "rule_bounds",
    "shapes",
    "tensors",
    "ulp_distance",
]


def __getattr__(name: str) -> Any:
    """Imports the strategies at their first use, since nothing else in the kit needs Hypothesis."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with _extras.needed_by(f"{__name__}.{name}", extra="testing"):
        from . import _strategies
    return getattr(_strategies, name)


def __dir__() -> list[str]:
    return __all__
