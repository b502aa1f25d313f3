"""Private module: one step of any rule in float64, and how far a correct kernel may be from it.

The bounds come from walking the rule's trace with an `Arithmetic`, scalars included, since a kernel may hold
those in its own dtype. A kernel may also arrange the same mathematics in another usual way, so the walk is
more lenient than the formula as written needs:

- Each operation counts as two roundings. That admits reciprocals, and constants that are folded elsewhere.
- Where the rule takes 1 - beta, a kernel may hold that in place of beta, as a lerp does. So beta is known
  only to within two roundings of 1.
- An underflow may come before a multiplication by a rate as small as u, or after it. So an underflow costs
  the smallest normal number over u.
- Another order may overflow sooner, so nothing is promised for an input whose square is near overflow.

A comparison or a sign whose operands lie within their errors of each other may tip either way, and the bound
then covers both outcomes. Exact zeros stay exact, so that the sign of an idle element is certain.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._engine import options as _options
from ..kernels.reference import DType, arithmetic_dtype, round_to
from ..kernels.tables import Array
from ..kernels.tracing.graph import COMPARISONS, FLOAT64_OPERATIONS, constant
from ..kernels.tracing.program import Operations, Program
from ..rules._rule import Rule, checked_rule
from ._bounds import LIBRARY_ROUNDINGS, Arithmetic, Bounded, roundoff, stored_as
from ._floats import checked_arrays, limits, wide

# Dividing a square by a bias correction of 2^-24 must not overflow either.
_ROOM_ABOVE_INPUTS = 2.0**12


class _Value(NamedTuple):
    """The signs are those that the kernel's value is known to have, even if its error is larger than it."""

    bounded: Bounded
    not_negative: Any
    not_positive: Any

    @property
    def is_zero(self) -> Any:
        return (self.bounded.value == 0) & (self.bounded.error == 0)


def _value(value: Any, error: Any, not_negative: Any = False, not_positive: Any = False) -> _Value:
    error = np.where(np.isnan(error), np.inf, error)
    reach = 2 * error  # an error is itself rounded, so a value that only just exceeds it proves no sign
    return _Value(Bounded(value, error), not_negative | (value >= reach), not_positive | (value <= -reach))


def _negative(a: _Value) -> _Value:
    return _Value(Bounded(-a.bounded.value, a.bounded.error), a.not_positive, a.not_negative)


class _Walk(Arithmetic):
    """The operations of tracing/graph.py on `_Value`s."""

    def __init__(self, dtype: DType) -> None:
        super().__init__(dtype, flush_subnormals=True)
        self._relative *= 2
        self._underflow /= roundoff(dtype)

    def read(self, a: _Value) -> Bounded:
        return self._read(a.bounded)

    def scalar(self, x: float, *, complemented: bool = False) -> _Value:
        number = np.float64(x)
        error = (
            0.0 if wide(round_to(wide(number), self.dtype)) == x else self.convert(Bounded(number, 0)).error
        )
        return _value(number, np.maximum(error, self._relative * complemented), x >= 0, x < 0)

    def _sum(self, a: _Value, b: _Value) -> _Value:
        value, error = self.add(a.bounded, b.bounded)
        error = np.where(a.is_zero & b.is_zero, 0, error)
        return _value(value, error, a.not_negative & b.not_negative, a.not_positive & b.not_positive)

    def _product(self, a: _Value, b: _Value, *, divides: bool = False) -> _Value:
        value, error = (self.divide if divides else self.multiply)(a.bounded, b.bounded)
        stays_zero = (a.is_zero | b.is_zero) & (value == 0) & np.isfinite(error)
        alike = a is b or (a.not_negative & b.not_negative) | (a.not_positive & b.not_positive)
        unlike = (a.not_negative & b.not_positive) | (a.not_positive & b.not_negative)
        return _value(value, np.where(stays_zero, 0, error), alike, unlike)

    def _root(self, a: _Value) -> _Value:
        value, error = self.sqrt(a.bounded)
        return _value(value, np.select([a.is_zero, a.not_negative], [0, error], np.inf), True)

    def _sign(self, a: _Value) -> _Value:
        value, error = self.read(a)
        tips = (abs(value) <= error) & (error > 0)
        reach = np.where(tips, np.where(a.not_negative | a.not_positive, 1.0, 2.0), 0)
        return _value(
            np.sign(value), np.where(np.isinf(error), np.inf, reach), a.not_negative, a.not_positive
        )

    def _tips(self, a: _Value, b: _Value) -> Any:
        """Where the kernel may find the two in another order."""
        (x, x_error), (y, y_error) = self.read(a), self.read(b)
        error = x_error + y_error
        return np.isinf(error) | ((abs(x - y) <= error) & (error > 0))

    def _comparison(self, op: str, a: _Value, b: _Value) -> _Value:
        return _value(FLOAT64_OPERATIONS[op](a.bounded.value, b.bounded.value), 1.0 * self._tips(a, b), True)

    def _maximum(self, a: _Value, b: _Value) -> _Value:
        (x, x_error), (y, y_error) = self.read(a), self.read(b)
        error = np.where(self._tips(a, b), np.maximum(x_error, y_error), np.where(x > y, x_error, y_error))
        return _value(
            np.maximum(x, y), error, a.not_negative | b.not_negative, a.not_positive & b.not_positive
        )

    def _choice(self, condition: _Value, a: _Value, b: _Value) -> _Value:
        holds, tips = condition.bounded.value != 0, condition.bounded.error >= 0.5
        value, error = (np.where(holds, x, y) for x, y in zip(a.bounded, b.bounded, strict=True))
        other, other_error = (np.where(holds, y, x) for x, y in zip(a.bounded, b.bounded, strict=True))
        gap = abs(value - other) * (1 + self._relative)  # a kernel that tips would be exactly on the bound
        signs = (np.where(tips, x & y, np.where(holds, x, y)) for x, y in zip(a[1:], b[1:], strict=True))
        return _value(value, np.where(tips, np.maximum(error, gap + other_error), error), *signs)

    def _monotonic(self, function: Callable[..., Any], *operands: _Value) -> _Value:
        """A function of scalars that is monotonic in each, so that its extremes are at their ends."""
        ends = []
        for (value, error), not_negative, _ in operands:
            reach = error + self._relative * abs(value)  # a power may be taken by repeated multiplication
            ends.append([max(value - reach, 0) if not_negative else value - reach, value + reach])
        value = function(*(operand.bounded.value for operand in operands))
        if (
            function is np.power and operands[0].bounded.value < 0
        ):  # then the exponent is whole, or all is NaN
            ends[1] = [operands[1].bounded.value]
        error = np.max(abs(function(*np.meshgrid(*ends)) - value))
        rounded = self.convert(self.loosen(Bounded(value, error), LIBRARY_ROUNDINGS))
        return _value(*rounded, function is np.exp or (function is np.power and operands[0].not_negative))

    def on_elements(self) -> Operations:
        return {
            "constant": self.scalar,
            "add": self._sum,
            "subtract": lambda a, b: self._sum(a, _negative(b)),
            "multiply": self._product,
            "divide": functools.partial(self._product, divides=True),
            "negative": _negative,
            "sqrt": self._root,
            "absolute": lambda a: _value(abs(a.bounded.value), a.bounded.error, True),
            "sign": self._sign,
            "where": self._choice,
            "maximum": self._maximum,
            "minimum": lambda a, b: _negative(self._maximum(_negative(a), _negative(b))),
            **{op: functools.partial(self._comparison, op) for op in COMPARISONS},
        }

    def on_scalars(self) -> Operations:
        """A condition on scalars, such as `step % 2 == 1`, is the host's to decide, and does not tip."""

        def decided(op: str, *operands: _Value) -> _Value:
            return self.scalar(FLOAT64_OPERATIONS[op](*(x.bounded.value for x in operands)))

        return {
            **self.on_elements(),
            **{
                op: functools.partial(decided, op)
                for op in (*COMPARISONS, "sign", "remainder", "floor_divide")
            },
            **{op: functools.partial(self._monotonic, getattr(np, op)) for op in ("exp", "log", "power")},
        }


@functools.lru_cache(maxsize=64)
def _coefficients(
    program: Program, dtype: DType, step: int, lr: float, values: tuple[float, ...]
) -> list[_Value]:
    """They are cached, being most of the work on a small array."""
    walk, nodes = _Walk(dtype), program.nodes
    pairs = ([nodes[index] for index in node.operands] for node in nodes if node.op == "subtract")
    complemented = {b.literal for a, b in pairs if a == constant(1) and b.op == "hyper"}
    hyper = [walk.scalar(x, complemented=k in complemented) for k, x in enumerate(values)]
    return program.scalars(walk.on_scalars(), walk.scalar(step), walk.scalar(lr), hyper)


@np.errstate(all="ignore")
def bounded_rule(
    program: Program, values: tuple[float, ...], arrays: Sequence[Array], step: int, lr: float
) -> tuple[Bounded, ...]:
    """`rule_bounds` for p, g and the states that the program keeps, without its checks."""
    dtype = arithmetic_dtype(arrays[0].dtype)
    walk, inputs = _Walk(dtype), list(map(wide, arrays))
    p, g, *state = (_value(x, np.float64(0)) for x in inputs)
    kept = dict(zip(program.kept_slots, state, strict=True))
    coefficients = _coefficients(program, dtype, step, lr, values)
    results = program.elements(walk.on_elements(), coefficients, p, g, list(map(kept.get, program.slots)))

    moderate = [abs(x) < float(limits(dtype).max) ** 0.5 / _ROOM_ABOVE_INPUTS for x in inputs]
    others_are_moderate = np.all([moderate[0], *moderate[2:]], axis=0)

    def settled(result: _Value, may_be_skipped: bool) -> Bounded:
        value, error = (np.broadcast_to(x, inputs[0].shape) for x in walk.read(result))
        spoiled = np.isnan(inputs[1]) & np.isnan(value) & (not may_be_skipped)
        promised = others_are_moderate & (spoiled | (moderate[1] & np.isfinite(value)))
        return Bounded(value, np.where(promised, error, np.inf))

    new_p, *new_state = (result for result in results if result is not None)
    return stored_as(settled(new_p, lr == 0), arrays[0].dtype), *(settled(x, False) for x in new_state)


def rule_bounds(
    rule: Rule, p: ArrayLike, g: ArrayLike, *state: ArrayLike | None, step: int, lr: float, **hyper: Any
) -> tuple[Bounded, ...]:
    """The new `p` and states of a rule in float64, each with the error that a correct kernel may have.

    The kernel computes in the dtype of `p`, or in float32 if that has 16 bits. A state that the
    hyper-parameters make needless is left out of the result, and may be None or left out in the arguments.
    The error is infinite where the kernel may overflow or divide by zero, or an input is huge or not finite,
    except that a NaN gradient must give NaN where the rule's function does.
    """
    trace, values = checked_rule(rule, at_each_step=True)._trace(rule._hyper(hyper))
    slots, given = trace.program.kept_slots, [x for x in state if x is not None]
    if len(given) != len(slots):
        names = ", ".join(slot.name for slot in slots) or "none"
        raise TypeError(
            f"{rule.__name__} keeps {len(slots)} states here ({names}), but {len(given)} were given"
        )
    named = {"p": p, "g": g, **{slot.name: x for slot, x in zip(slots, given, strict=True)}}
    scalars = _options.integer("step", step, 1, 2**63 - 1), _options.non_negative("lr", lr)
    return bounded_rule(trace.program, values, checked_arrays(named), *scalars)
