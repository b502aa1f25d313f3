"""Private: the update kernel of a traced rule."""

import operator
from collections.abc import Sequence

from ...rules import Slots
from ...tables import INT8, UINT8
from ...tracing.program import Operations, Program
from ..vectors import compact, formulas
from ..vectors.vector import Vector
from .frames import Frame
from .update import Update


def _operations(frame: Frame) -> Operations:
    """Those of tracing/graph.py. LLVM folds a truth that is made a number and then tested again."""
    zero, one = frame.constant(0.0), frame.constant(1.0)
    return {
        "constant": frame.constant,
        "add": operator.add,
        "subtract": operator.sub,
        "multiply": operator.mul,
        "divide": operator.truediv,
        "negative": operator.neg,
        "sqrt": lambda x: x.apply("sqrt"),
        "absolute": abs,
        "sign": lambda x: x.unless(x.equals(0.0), zero).unless(x > 0.0, one).unless(x < 0.0, -one),
        "minimum": lambda a, b: b.unless((a < b) | a.is_nan(), a),
        "maximum": lambda a, b: b.unless((a > b) | a.is_nan(), a),
        "less": lambda a, b: zero.unless(a < b, one),
        "less_equal": lambda a, b: zero.unless((a < b) | a.equals(b), one),
        "equal": lambda a, b: zero.unless(a.equals(b), one),
        "not_equal": lambda a, b: one.unless(a.equals(b), zero),
        "where": lambda condition, a, b: a.unless(condition.equals(0.0), b),
    }


def _to_store(slots: Slots, state: Sequence[Vector], coded: bool) -> list[Vector]:
    """Flushes as AdamW's kernels do. That also clears the sign of a zero, which unsigned codes lack."""
    kinds = [slot.kind for slot in slots]
    state = [
        x if kind == "exact" or (coded and kind == "signed") else formulas.flush(x)
        for kind, x in zip(kinds, state, strict=True)
    ]
    return compact.without_outliers(kinds, state) if coded else state


def traced(
    frame: Frame, program: Program, is_compact: int, param: int, grad: int, master: int, *dtypes: int
) -> None:
    """`dtypes` are those of the slots."""
    update = Update(frame, bool(is_compact), param, grad, master, dtypes)
    coefficients = [frame.splat(update.coefficients[n]) for n in range(len(program.coefficients))]
    kept = {k: update.slots[k] for k, result in enumerate(program.results[1:]) if result is not None}
    operations, coded = _operations(frame), INT8 in dtypes or UINT8 in dtypes
    with update.each_vector() as (i, g, noise):
        old = [kept[k].load(i) if k in kept else None for k in range(len(program.slots))]
        p, *new = program.elements(operations, coefficients, update.weights.load(i), g, old)
        state = [new[k] for k in kept]
        if coded:
            # A rule may make anything of the padding's zeros, such as 0 / 0, which must not set the scale.
            is_element = update.is_element(i)
            state = [x.like(0.0).unless(is_element, x) for x in state]
        for slot, x in zip(kept.values(), _to_store(program.kept_slots, state, coded), strict=True):
            slot.store(i, x, noise)
        update.weights.store(i, p, noise)
