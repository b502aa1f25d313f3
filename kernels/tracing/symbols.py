"""Private: the stand-ins that a rule's function is called with, which record operations or refuse them."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from .graph import (
    COMPARISONS,
    FLOAT64_OPERATIONS,
    OPERATIONS,
    SCALAR_ONLY,
    Graph,
    Node,
    constant,
    evaluate,
    needed_for,
)

# Compile time grows with a loop's length, and a function that never ends must be stopped.
MAX_NODES = 2000
_ALLOWED = (
    "a rule may use + - * /, comparisons, ** with a whole exponent, and np.sqrt, abs, sign, minimum, "
    "maximum, clip and where; and on what depends on no element also %, //, np.exp, np.log and any power"
)


class UntraceableError(TypeError):
    """What a rule's function did that no loop can do. The message has the cure."""


class Recording(Graph):
    """A graph, with the outcome of each branch that the function took on its hyper-parameters."""

    def __init__(self, values: Sequence[float]) -> None:
        super().__init__()
        self.values = values
        self.branches: dict[int, float] = {}

    def symbol(self, node: Node, is_truth: bool = False) -> "Symbol":
        if len(self.nodes) >= MAX_NODES:
            raise UntraceableError(f"a rule may have at most {MAX_NODES} operations")
        return Symbol(self, self.add(node), is_truth)

    def lift(self, x: Any) -> "Symbol":
        if isinstance(x, Symbol):
            if x.recording is not self:
                raise UntraceableError("a value was kept from an earlier call; make it a state of the rule")
            return x
        x = x[()] if isinstance(x, np.ndarray) and x.ndim == 0 else x
        if not isinstance(x, numbers.Real | np.bool_):
            raise UntraceableError(
                f"a {type(x).__name__} cannot be part of the formula, which is of one element; use numbers, "
                "and keep any array as a state of the rule"
            )
        return self.symbol(constant(float(x)), isinstance(x, bool | np.bool_))

    def apply(self, op: str, *operands: Any) -> "Symbol":
        symbols = [self.lift(operand) for operand in operands]
        truths = [symbol.is_truth for symbol in symbols]
        if op in ("add", "subtract", "negative") and all(truths):
            raise UntraceableError(
                "NumPy does not add or subtract comparisons as numbers; write np.where(condition, 1.0, 0.0)"
            )
        if op in SCALAR_ONLY and any(symbol.is_element for symbol in symbols):
            raise UntraceableError(f"np.{op} cannot be applied to an element: {_ALLOWED}")
        keeps_truth = op in ("multiply", "minimum", "maximum", "absolute") and all(truths)
        is_truth = op in COMPARISONS or keeps_truth or (op == "where" and all(truths[1:]))
        return self.symbol(Node(op, tuple(symbol.index for symbol in symbols)), is_truth)

    def truth(self, x: Any) -> "Symbol":
        return symbol if (symbol := self.lift(x)).is_truth else self.apply("not_equal", symbol, 0)

    @np.errstate(all="ignore")
    def values_of(self, indices: Sequence[int], values: Sequence[float]) -> list[float]:
        """Nodes that depend only on hyper-parameters, worked out for these `values` of them."""
        operations = {**FLOAT64_OPERATIONS, "hyper": lambda number: np.float64(values[number])}
        found = evaluate(self.nodes, needed_for(self.nodes, indices), operations, {})
        return [float(found[index]) for index in indices]

    def peek(self, symbol: "Symbol") -> float:
        return self.values_of([symbol.index], self.values)[0]

    def settle(self, symbol: "Symbol") -> float:
        """The value of a symbol that Python needs as a number. The trace holds only for that value."""
        if symbol.is_element:
            raise UntraceableError(
                "Python cannot branch on an element, since one loop serves all of them; write "
                "np.where(condition, a, b), np.maximum or np.minimum, and join conditions with & and |"
            )
        if not symbol.is_known:
            raise UntraceableError(
                "Python cannot branch on step or lr, which change at every step; write "
                "np.where(condition, a, b), np.maximum or np.minimum"
            )
        return self.branches.setdefault(symbol.index, self.peek(symbol))

    def power(self, base: Any, exponent: Any) -> "Symbol":
        base, exponent = self.lift(base), self.lift(exponent)
        if not base.is_element and not exponent.is_element:
            return self.apply("power", base, exponent)
        if not exponent.is_known or not (whole := self.settle(exponent)).is_integer():
            raise UntraceableError(
                "a power of an element needs a whole exponent that is a number or a hyper-parameter; for a "
                "root, write np.sqrt"
            )
        product = self.filled(base, 1.0) if whole == 0 else self.copy(base)
        for bit in f"{abs(int(whole)):b}"[1:]:
            product = product * product * base if bit == "1" else product * product
        return product if whole >= 0 else 1 / product

    def copy(self, x: Any) -> "Symbol":
        symbol = self.lift(x)
        return Symbol(self, symbol.index, symbol.is_truth)

    def filled(self, like: Any, x: Any) -> "Symbol":
        """`x`, as an element if `like` is one. NumPy would give an array, which can be changed in place."""
        if self.lift(like).is_element and not self.lift(x).is_element:
            return self.apply("where", like, x, x)
        return self.lift(x)

    def clip(self, a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
        for op, limits in (("maximum", (a_min, min)), ("minimum", (a_max, max))):
            for limit in limits:
                a = a if limit is None else self.apply(op, a, limit)
        return self.copy(a)


# NumPy's functions that are written in terms of `OPERATIONS`.
_DERIVED: dict[str, Callable[..., Any]] = {
    "greater": lambda r, a, b: r.apply("less", b, a),
    "greater_equal": lambda r, a, b: r.apply("less_equal", b, a),
    "logical_and": lambda r, a, b: r.apply("where", r.truth(a), r.truth(b), False),
    "logical_or": lambda r, a, b: r.apply("where", r.truth(a), True, r.truth(b)),
    "logical_xor": lambda r, a, b: r.apply("not_equal", r.truth(a), r.truth(b)),
    "logical_not": lambda r, a: r.apply("where", r.truth(a), False, True),
    "where": lambda r, condition, a, b: r.apply("where", r.truth(condition), a, b),
    "square": lambda r, a: r.apply("multiply", a, a),
    "fabs": lambda r, a: r.apply("absolute", a),
    "positive": Recording.copy,
    "power": Recording.power,
    "clip": Recording.clip,
    "zeros_like": lambda r, a: r.filled(a, 0.0),
    "ones_like": lambda r, a: r.filled(a, 1.0),
}
_BITWISE = {"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor", "invert": "not"}


def _refusal(what: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise UntraceableError(f"{what} is not supported: {_ALLOWED}")

    return refuse


class Symbol(np.lib.mixins.NDArrayOperatorsMixin):
    """An element, or a scalar such as `lr`. Python's operators reach it as NumPy's functions."""

    def __init__(self, recording: Recording, index: int, is_truth: bool) -> None:
        self.recording, self.index, self.is_truth = recording, index, is_truth

    @property
    def is_element(self) -> bool:
        return self.recording.is_element(self.index)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance` and `np.isscalar` take the branch that they take on real arguments."""
        if self.is_element:
            return np.ndarray
        return int if self.recording.nodes[self.index].op == "step" else float

    @property
    def is_known(self) -> bool:
        """Whether it depends on nothing but hyper-parameters."""
        return self.recording.sources[self.index] <= {"hyper"}

    def _call(self, name: str, operands: Sequence[Any], keywords: dict[str, Any]) -> "Symbol":
        recording = self.recording
        if name in _BITWISE:
            if not all(recording.lift(operand).is_truth for operand in operands):
                raise UntraceableError(
                    "& | ^ and ~ join comparisons, each of which needs its own parentheses"
                )
            if name == "invert" and not self.is_element:
                raise UntraceableError("~ does not negate a Python bool; write np.logical_not")
            name = f"logical_{_BITWISE[name]}"
        if name not in _DERIVED and name not in OPERATIONS:
            _refusal(f"np.{name}")()
        if keywords and (name != "clip" or not keywords.keys() <= {"a_min", "a_max", "min", "max"}):
            _refusal(f"np.{name} with {', '.join(keywords)}=")()
        if name == "where" and len(operands) != 3:
            _refusal("np.where without two choices")()
        if name not in _DERIVED:
            return recording.apply(name, *operands)
        result: Symbol = _DERIVED[name](recording, *operands, **keywords)
        return result

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **keywords: Any) -> "Symbol":
        (out,) = keywords.pop("out", (None,))
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        result = self._call(name, operands, keywords)
        # `m *= beta` changes an array for all who hold it, and `lr *= 2` changes no float.
        if out is None or not self.recording.lift(out).is_element:
            return result
        out.index, out.is_truth = self.recording.filled(out, result).index, result.is_truth
        return self.recording.lift(out)

    def __array_function__(self, function: Any, _types: Any, operands: Any, keywords: Any) -> "Symbol":
        return self._call(function.__name__, operands, keywords)

    def __bool__(self) -> bool:
        return bool(self.recording.settle(self.recording.truth(self)))

    def __int__(self) -> int:
        return int(self.recording.settle(self))

    def __index__(self) -> int:
        if not (value := self.recording.settle(self)).is_integer():
            raise UntraceableError(f"{value} is used as a count, but is not a whole number")
        return int(value)

    def __format__(self, spec: str) -> str:
        """Lets the function name a hyper-parameter in an error."""
        return format(self.recording.peek(self), spec) if self.is_known else "<traced>"

    def __repr__(self) -> str:
        return format(self)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _refusal(f"the attribute .{name}")()

    __float__ = _refusal("float(), or a function of math,")
    __round__ = _refusal("round()")
    __array__ = _refusal("making an array")
    __getitem__ = __setitem__ = __iter__ = __len__ = _refusal("indexing or iterating over a number")
