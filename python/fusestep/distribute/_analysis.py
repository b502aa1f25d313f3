"""Private: what the jaxpr of a run says about how it may go wrong."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax.numpy as jnp

from ._collectives import AXIS
from ._dataflow import equations, follow, union

_COLLECTIVES = ("all_", "pmax", "pmin", "ppermute", "psum", "reduce_scatter")
# Whatever these are given, they give every replica the same.
_AGREEING = ("psum", "pmax", "pmin", "all_gather")
# These may give the replicas different results from the same operands. A GPU scatters in no fixed order.
_DIFFERING = ("axis_index", "all_to_all", "reduce_scatter", "ppermute", "precv", "scatter", "rng_uniform")
_SUMMING = ("reduce_", "dot_general", "conv_", "cum")


def _calls_python(name: str) -> bool:
    return "callback" in name or name == "debug_print"


class Survey:
    """The primitives of a jaxpr that bear on how it is launched."""

    def __init__(self, jaxpr: Any) -> None:
        found = [(equation, equation.primitive.name, may_skip) for equation, may_skip in equations(jaxpr)]
        if any(may_skip and name.startswith(_COLLECTIVES) for _, name, may_skip in found):
            raise RuntimeError(
                "an aggregated write, apply_gradients or an all-reduce is inside a lax.cond or while_loop, "
                "where a replica that skipped it would leave the others waiting; every replica must reach it"
            )
        names = {name for _, name, _ in found}
        self.has_checks = "check" in names
        self.has_callbacks = any("callback" in name for name in names)
        self.has_outside_effects = "ffi_call" in names or any(map(_calls_python, names))
        # An executable holds these functions and formats, of which the lowered text says nothing.
        self.python_calls = tuple(tuple(x.params.items()) for x, name, _ in found if _calls_python(name))


def may_differ(jaxpr: Any, differing_inputs: Iterable[Any]) -> set[Any]:
    """The variables of the jaxpr, references among them, that the replicas may not agree on at its end."""

    def transfer(equation: Any, operands: Sequence[int]) -> int:
        name, params = equation.primitive.name, equation.params
        if params.get("axis_index_groups") is not None or name.startswith(_DIFFERING) or _calls_python(name):
            return 1
        # Under jax.vmap, a reduction may be over the mapped axis alone, which is then a number.
        axes = params.get("axes", params.get("axis_name")) if name in _AGREEING else ()
        spans_replicas = AXIS in (axes if isinstance(axes, tuple) else (axes,))
        return 0 if spans_replicas else union(operands)

    marks = dict.fromkeys(differing_inputs, 1)
    follow(jaxpr, marks, transfer)
    return {variable for variable, mark in marks.items() if mark}


def checks_are_cheap(jaxpr: Any, inputs: Iterable[Any]) -> bool:
    """Whether the checks look only at scalars and integers, such as a count, a rate or indices."""
    is_cheap = True

    def transfer(equation: Any, operands: Sequence[int]) -> int:
        nonlocal is_cheap
        is_cheap &= not (equation.primitive.name == "check" and any(operands))
        return union(operands)

    large = (x for x in inputs if x.aval.size > 1 and jnp.issubdtype(x.aval.dtype, jnp.inexact))
    follow(jaxpr, dict.fromkeys(large, 1), transfer)
    return is_cheap


def is_rounded_into(jaxpr: Any, ref: Any, read_dtypes: Collection[Any]) -> bool:
    """Whether `ref` is assigned a value that comes from its own rounded elements, and not its stored ones."""
    stored, rounded, is_it = 1, 2, 4  # only the reference itself has the third bit
    found = False

    def transfer(equation: Any, operands: Sequence[int]) -> int:
        nonlocal found
        name, mark = equation.primitive.name, union(operands) & ~is_it
        if name == "swap":
            found |= bool(operands[0] & is_it) and operands[1] == rounded
            return 0
        if name.startswith(_SUMMING) or not any(_is_float(result) for result in equation.outvars):
            return 0  # a new quantity, such as a gradient
        is_cast = name == "convert_element_type" and equation.params["new_dtype"] in read_dtypes
        return rounded if is_cast and mark else mark

    follow(jaxpr, {ref: stored | is_it}, transfer)
    return found


def _is_float(variable: Any) -> bool:
    return hasattr(variable.aval, "dtype") and jnp.issubdtype(variable.aval.dtype, jnp.floating)
