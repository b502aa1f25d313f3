"""Private: a traced formula, as a list of nodes in which each one follows its operands."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

ELEMENT_INPUTS = ("param", "grad", "slot")
COMPARISONS = ("less", "less_equal", "equal", "not_equal")
SCALAR_ONLY = ("exp", "log", "power", "remainder", "floor_divide")
OPERATIONS = (
    *("add", "subtract", "multiply", "divide", "negative", "sqrt", "absolute", "sign", "minimum", "maximum"),
    *COMPARISONS,
    "where",
    *SCALAR_ONLY,
)


class Node(NamedTuple):
    """One of `OPERATIONS`, which are named as in NumPy, or a leaf. Every value is a float; truth is 0 or 1.

    The leaves are `ELEMENT_INPUTS`, "step", "lr", "hyper" and "constant". `literal` is the number of a slot
    or of a hyper-parameter, or a constant in hexadecimal, which tells the two zeros apart.
    """

    op: str
    operands: tuple[int, ...] = ()
    literal: Any = None


def constant(value: float) -> Node:
    return Node("constant", literal=float(value).hex())


class Graph:
    """Nodes while they are collected. A node that is added twice is kept once."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        # For each node, the inputs that it depends on, by their `op`.
        self.sources: list[frozenset[str]] = []
        self._indices: dict[Node, int] = {}

    def add(self, node: Node) -> int:
        if node not in self._indices:
            self._indices[node] = len(self.nodes)
            self.nodes.append(node)
            own = () if node.operands or node.op == "constant" else (node.op,)
            self.sources.append(frozenset(own).union(*(self.sources[i] for i in node.operands)))
        return self._indices[node]

    def is_element(self, index: int) -> bool:
        return not self.sources[index].isdisjoint(ELEMENT_INPUTS)


def needed_for(nodes: Sequence[Node], results: Iterable[int]) -> list[int]:
    """The indices of `results` and of all that they depend on, in order."""
    needed = set(results)
    for index in reversed(range(len(nodes))):
        if index in needed:
            needed.update(nodes[index].operands)
    return sorted(needed)


def evaluate(
    nodes: Sequence[Node],
    indices: Iterable[int],
    operations: Mapping[str, Callable[..., Any]],
    values: dict[int, Any],
) -> dict[int, Any]:
    """Adds the nodes at `indices` to `values`. A leaf's entry in `operations` takes its number, if any."""
    for index in indices:
        op, operands, literal = nodes[index]
        if literal is None:
            values[index] = operations[op](*(values[operand] for operand in operands))
        else:
            values[index] = operations[op](float.fromhex(literal) if op == "constant" else literal)
    return values


def array_operations(xp: Any, dtype: Any) -> dict[str, Callable[..., Any]]:
    """The operations and the constants in NumPy or in jnp, which is `xp`."""

    def as_number(compare: Callable[..., Any]) -> Callable[..., Any]:
        return lambda a, b: compare(a, b).astype(dtype)

    return {
        **{op: getattr(xp, op) for op in OPERATIONS},
        **{op: as_number(getattr(xp, op)) for op in COMPARISONS},
        "where": lambda condition, a, b: xp.where(condition != 0, a, b),
        "constant": np.dtype(dtype).type,
    }


FLOAT64_OPERATIONS = array_operations(np, np.float64)
