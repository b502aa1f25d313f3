"""A kit for testing optimizer kernels: strategies, a float64 reference, comparisons and derived bounds."""

from .. import _extras

with _extras.needed_by(__name__, extra="testing"):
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
