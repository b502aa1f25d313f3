"""Private: one trace of a rule, split into its work on elements and its work on scalars."""

import functools
import hashlib
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..library import constant as c_constant
from ..library import ffi
from ..rules import Slots
from .graph import FLOAT64_OPERATIONS, Graph, Node, constant, evaluate, needed_for

Operations = Mapping[str, Callable[..., Any]]

_MAX_COEFFICIENTS, _MAX_INSTRUCTIONS = c_constant("FS_MAX_COEFFICIENTS"), c_constant("FS_MAX_INSTRUCTIONS")
_lock = threading.Lock()
_programs: dict[object, "Program"] = {}
_programs_by_id: list["Program"] = []


class Program:
    """Equal traces share one program, from `program_of`, which lives as long as its machine code does.

    Attributes:
        slots: All the slots of the rule.
        results: The nodes of the new weight and of each new slot. A slot that is not kept has None.
        coefficients: The scalar nodes, other than constants, that the work on elements uses.
    """

    def __init__(self, slots: Slots, graph: Graph, results: tuple[int | None, ...], id: int) -> None:
        self.slots, self.nodes, self.results, self.id = slots, tuple(graph.nodes), results, id
        self.kept_slots = tuple(
            slot for slot, node in zip(slots, results[1:], strict=True) if node is not None
        )
        elements = [index for index in range(len(self.nodes)) if graph.is_element(index)]
        used = {*(i for index in elements for i in self.nodes[index].operands), *results} - {*elements, None}
        scalars = sorted(index for index in used if index is not None)
        self.coefficients = [index for index in scalars if self.nodes[index].op != "constant"]
        self.scalar_nodes = needed_for(self.nodes, self.coefficients)
        self.element_nodes = sorted({*elements, *scalars} - {*self.coefficients})
        if len(self.coefficients) > _MAX_COEFFICIENTS or len(self.scalar_nodes) > _MAX_INSTRUCTIONS:
            raise ValueError(
                f"it applies {len(self.coefficients)} different scalars to elements, and takes "
                f"{len(self.scalar_nodes)} operations to work them out, but the limits are "
                f"{_MAX_COEFFICIENTS} and {_MAX_INSTRUCTIONS}; combine scalars before they meet an element"
            )
        self.digest = hashlib.sha256(repr((slots, self.nodes, results)).encode()).hexdigest()[:16]

    def scalars(self, operations: Operations, step: Any, lr: Any, values: Sequence[Any]) -> list[Any]:
        """The coefficients, given the hyper-parameters' `values`."""
        leaves: Operations = {"step": lambda: step, "lr": lambda: lr, "hyper": values.__getitem__}
        found = evaluate(self.nodes, self.scalar_nodes, {**operations, **leaves}, {})
        return [found[index] for index in self.coefficients]

    def elements(
        self, operations: Operations, coefficients: Sequence[Any], p: Any, g: Any, state: Sequence[Any]
    ) -> list[Any]:
        """The new weight, and then each new slot or None. A result that uses no element is a scalar."""
        leaves: Operations = {"param": lambda: p, "grad": lambda: g, "slot": state.__getitem__}
        given = dict(zip(self.coefficients, coefficients, strict=True))
        found = evaluate(self.nodes, self.element_nodes, {**operations, **leaves}, given)
        return [None if index is None else found[index] for index in self.results]

    @np.errstate(all="ignore")
    def in_float64(
        self, p: Any, g: Any, state: Sequence[Any], step: int, lr: float, values: Sequence[float]
    ) -> list[Any]:
        """One step of float64 arrays, as `elements` gives it but with every result in their shape."""
        coefficients = self.scalars(FLOAT64_OPERATIONS, np.float64(step), np.float64(lr), values)
        results = self.elements(FLOAT64_OPERATIONS, coefficients, p, g, state)
        return [None if x is None else np.broadcast_to(x, np.shape(p)) for x in results]

    @functools.cached_property
    def address(self) -> int:
        """Of the work on scalars as an fs_program, which csrc/calls/traced.h describes."""
        place = {index: n for n, index in enumerate(self.scalar_nodes)}
        instructions = ffi.new("fs_instruction[]", len(place))
        for instruction, index in zip(instructions, self.scalar_nodes, strict=True):
            op, operands, literal = self.nodes[index]
            instruction.op = c_constant(f"FS_OP_{op.upper()}")
            instruction.operands = [place[operand] for operand in operands]
            instruction.literal = float.fromhex(literal) if op == "constant" else literal or 0
        outputs = [place[index] for index in self.coefficients]
        native = ffi.new("fs_program *", (self.id, len(place), len(outputs), instructions, outputs))
        # Of two threads that get here at once, both use the memory of the first.
        kept, _ = vars(self).setdefault("_native", (native, instructions))
        return int(ffi.cast("uintptr_t", kept))


def _rewritten(graph: Graph, results: Sequence[int | None]) -> tuple[Graph, tuple[int | None, ...]]:
    """Only the nodes that the results need, in the form that every back end runs.

    A slot that is not kept reads as zero. A division of an element by a scalar becomes a multiplication,
    which takes a fraction of the time.
    """
    new, moved = Graph(), dict[int, int]()
    for index in needed_for(graph.nodes, (result for result in results if result is not None)):
        node = graph.nodes[index]
        node = node._replace(operands=tuple(moved[operand] for operand in node.operands))
        if node.op == "slot" and results[1 + node.literal] is None:
            node = constant(0)
        elif (
            node.op == "divide" and new.is_element(node.operands[0]) and not new.is_element(node.operands[1])
        ):
            reciprocal = new.add(Node("divide", (new.add(constant(1)), node.operands[1])))
            node = Node("multiply", (node.operands[0], reciprocal))
        moved[index] = new.add(node)
    return new, tuple(None if result is None else moved[result] for result in results)


def program_of(slots: Slots, graph: Graph, results: Sequence[int | None]) -> Program:
    graph, results = _rewritten(graph, results)
    key = slots, tuple(graph.nodes), results
    with _lock:
        if key not in _programs:
            _programs_by_id.append(Program(slots, graph, results, len(_programs_by_id) + 1))
            _programs[key] = _programs_by_id[-1]
        return _programs[key]


def program_with_id(id: int) -> Program:
    return _programs_by_id[id - 1]
