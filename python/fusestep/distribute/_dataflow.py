"""Private: follows marks through a jaxpr, to learn what each value may depend on.

A mark is a set of bits. The answer may name a dependence that does not exist, but never misses one.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Literal, jaxprs_in_params

# Given an equation and its operands' marks, the mark of its results and of any reference that it writes.
Transfer = Callable[[Any, Sequence[int]], int]

# These primitives call one jaxpr once, with their own operands and results.
_CALLS = ("jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call")


def union(marks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, marks, 0)


def equations(jaxpr: Any, conditional: bool = False) -> Iterator[tuple[Any, bool]]:
    """Every equation at any depth, and whether a replica may skip it."""
    for equation in jaxpr.eqns:
        yield equation, conditional
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner, conditional or equation.primitive.name in ("cond", "while"))


def _is_ref(atom: Any) -> bool:
    return isinstance(atom.aval, jax.ref.AbstractRef)


def follow(jaxpr: Any, marks: dict[Any, int], transfer: Transfer, control: int = 0) -> list[int]:
    """Returns the marks of the results, and leaves in `marks` what each reference holds at the end.

    Args:
        marks: By variable of the jaxpr. Any other input has no mark.
        control: The mark of whatever decides whether, and how often, this jaxpr runs.
    """

    def mark_of(atom: Any) -> int:
        return 0 if isinstance(atom, Literal) else marks.get(atom, 0)

    for equation in jaxpr.eqns:
        operands = [mark_of(atom) | control for atom in equation.invars]
        if inner := list(jaxprs_in_params(equation.params)):
            results = _follow_into(equation, inner, operands, transfer, control)
        else:
            results = [mark := transfer(equation, operands) | control] * len(equation.outvars)
            operands = [0 if equation.primitive.name == "get" else mark] * len(operands)
        marks.update(zip(equation.outvars, results, strict=True))
        for atom, mark in zip(equation.invars, operands, strict=True):
            if _is_ref(atom):
                marks[atom] = mark_of(atom) | mark
    return [mark_of(atom) | control for atom in jaxpr.outvars]


def _follow_into(
    equation: Any, inner: Sequence[Any], operands: list[int], transfer: Transfer, control: int
) -> list[int]:
    """Returns the marks of the results, and leaves in `operands` what each reference holds at the end."""
    name = equation.primitive.name
    if name in _CALLS and [len(jaxpr.invars) for jaxpr in inner] == [len(operands)]:
        marks = dict(zip(inner[0].invars, operands, strict=True))
        results = follow(inner[0], marks, transfer, control)
        operands[:] = (marks[variable] for variable in inner[0].invars)
        return results

    # In a loop, a conditional or an unknown primitive, any value may become any other, round after round.
    refs = [at for at, atom in enumerate(equation.invars) if _is_ref(atom)]
    of_values = transfer(equation, [0 if at in refs else x for at, x in enumerate(operands)]) | control
    before = None
    while before != (before := (of_values, list(operands))):
        for jaxpr in inner:
            inner_refs = list(filter(_is_ref, jaxpr.invars))
            if not (are_ours := len(inner_refs) == len(refs)) and inner_refs:
                of_values |= union(operands)
            marks = dict.fromkeys(jaxpr.invars, of_values)
            if are_ours:
                marks.update(zip(inner_refs, (operands[at] for at in refs), strict=True))
            # A scan runs equally often whatever its operands are.
            of_values |= union(follow(jaxpr, marks, transfer, control if name == "scan" else of_values))
            if are_ours:
                for at, variable in zip(refs, inner_refs, strict=True):
                    operands[at] |= marks[variable]
            elif inner_refs:
                of_values |= union(marks[variable] for variable in inner_refs)
                operands[:] = (mark | of_values for mark in operands)
    return [of_values] * len(equation.outvars)
