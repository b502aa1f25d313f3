"""Private: a request of `protocol` as a static `Call` and a flat list of operands, for JAX to transform."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax

from .protocol import Accumulated, Measuring, Outcome, XlaAccumulation, XlaStep

Request: TypeAlias = XlaStep | Measuring | XlaAccumulation
_KERNELS = {XlaStep: "update", Measuring: "norm", XlaAccumulation: "accumulate"}


def tensors_of(request: Request) -> tuple[tuple[Any, ...], tuple[jax.Array, ...]]:
    """What each leaf has written in place, and what it has read. They lead the operands, in this order."""
    if isinstance(request, XlaStep):
        return request.leaves, request.grads
    if isinstance(request, XlaAccumulation):
        return request.sums, request.grads
    return (), request.tensors


def measures_itself(request: Request) -> bool:
    return not isinstance(request, XlaStep) or (request.needs_measures and request.measures is None)


class Call(NamedTuple):
    """Everything about a request but its operands."""

    kernel: str
    structure: Any
    statics: tuple[Any, ...]  # for each of the structure's leaves; None stands for an operand
    leaf_of: tuple[int | None, ...]  # for each operand; None for those that all leaves share
    written: int  # this many operands lead the results too
    backend: str | None
    pooled: bool  # whether only the total of the measures' rows matters
    batch_rank: int = 0  # leading axes that vmap has added to every operand

    def request(self, operands: Sequence[Any]) -> Any:
        remaining = iter(operands)
        return self.structure.unflatten([next(remaining) if x is None else x for x in self.statics])

    @property
    def leaf_of_results(self) -> tuple[int | None, ...]:
        return self.leaf_of[: self.written] + (None,) * (3 if self.kernel == "update" else 1)

    def leaders(self, operands: Sequence[Any]) -> list[Any]:
        """Each leaf's first tensor: its parameter, if it has one."""
        first: dict[int | None, Any] = {}
        for operand, leaf in zip(operands, self.leaf_of, strict=True):
            first.setdefault(leaf, operand)
        return [operand for leaf, operand in first.items() if leaf is not None]

    def outcome(self, operands: Sequence[Any], results: Sequence[jax.Array]) -> Any:
        if self.kernel == "norm":
            return results[0]
        structure = jax.tree.structure(tensors_of(self.request(operands))[0])
        written = jax.tree.unflatten(structure, results[: self.written])
        return (Outcome if self.kernel == "update" else Accumulated)(written, *results[self.written :])

    def __repr__(self) -> str:
        return f"<{self.kernel} of {len(set(self.leaf_of) - {None})} leaves>"


def flatten(request: Request, backend: str | None, pooled: bool) -> tuple[Call, list[jax.Array]]:
    structure: Any
    entries, structure = jax.tree.flatten(request)
    statics = tuple(entry if type(entry) in (float, int, bool) else None for entry in entries)
    operands = [entry for entry, static in zip(entries, statics, strict=True) if static is None]
    written, read = tensors_of(request)
    owners = [index for index, columns in enumerate(written) for _ in jax.tree.leaves(columns)]
    shared = len(operands) - len(owners) - len(read)
    leaf_of = (*owners, *range(len(read)), *[None] * shared)
    return Call(_KERNELS[type(request)], structure, statics, leaf_of, len(owners), backend, pooled), operands
