"""Private: a GradientAccumulator's state on replicas, each of which has its own sums and count."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from .._variables import replicas, values
from .._variables.accumulator import dense_shape
from .._variables.slices import IndexedSlices, densify
from .._variables.variable import Variable
from ..kernels.xla import operations
from ..kernels.xla.protocol import Accumulation
from . import _devices, _variables
from ._trace import RunTrace, running
from ._training import checked_gradient

if TYPE_CHECKING:
    from ._strategy import Strategy


class ReplicaSums:
    """Outside `run` a read shows the first replica's, and a write reaches all."""

    def __init__(self, strategy: "Strategy") -> None:
        self._strategy = strategy
        self._count = _variables.zeros(strategy, "accumulator/step", (), int, on_read=True)
        self._sums: list[Variable | None] = []

    def _in_use(self) -> list[bool]:
        return [total is not None for total in self._sums]

    def _all_sums(self) -> list[Variable | None]:
        """A later call may bring the first gradient for a position, which this trace would pass over."""
        replicas.watch(self, ReplicaSums._in_use)
        return self._sums

    def _sum_for(self, position: int, grad: Any) -> Variable | None:
        total = self._sums[position] if self._sums else None
        if grad is None:
            return total
        shape = dense_shape(f"gradients[{position}]", grad, None if total is None else total.shape)
        if total is not None:
            return total
        dtype = values.full_precision(grad.dtype)
        return _variables.zeros(self._strategy, f"accumulator/{position}", shape, dtype, on_read=True)

    def add(self, grads: Sequence[Any]) -> None:
        before, sums = self._sums, [self._sum_for(*entry) for entry in enumerate(grads)]
        terms = [(x, grad) for x, grad in zip(sums, grads, strict=True) if x is not None and grad is not None]
        if (trace := running()) is None:
            self._add_to_every_replica(terms)
        else:
            self._add_to_own(trace, terms)
            trace.on_failure(lambda: setattr(self, "_sums", before))
        self._sums = sums

    def _add_to_own(self, trace: RunTrace, terms: Sequence[tuple[Variable, Any]]) -> None:
        trace.check_writable(self._count)
        dense = []
        for total, grad in terms:
            term = checked_gradient(trace, total._label, grad, total.shape)
            # The kernel widens a dense gradient as it reads it.
            if term.coordinates is not None or term.stored.dtype.itemsize > total.dtype.itemsize:
                term = term._replace(stored=term.stored.astype(total.dtype))
            dense.append(term.dense())
        if terms:
            accumulation = Accumulation(tuple(trace.share(total) for total, _ in terms), tuple(dense))
            for (total, _), new in zip(
                terms, operations.accumulate(accumulation, replicas=True).sums, strict=True
            ):
                trace.store(total, new)
        self._count.assign_add(1)

    def _add_to_every_replica(self, terms: Sequence[tuple[Variable, Any]]) -> None:
        dense = [
            densify(total._label, grad, total.shape, total.dtype, None)
            if isinstance(grad, IndexedSlices)
            else values.on_host("a gradient", grad)
            for total, grad in terms
        ]
        with _devices.all_or_nothing():
            for (total, _), term in zip(terms, dense, strict=True):
                total.assign_add(term)
            self._count.assign_add(1)

    def read(self) -> list[Any]:
        with _devices.all_or_nothing():
            return [None if total is None else total.value() for total in self._all_sums()]

    def count(self) -> Any:
        return self._count.value()[()]

    def clear(self) -> None:
        trace = running()
        with _devices.all_or_nothing():
            for variable in (self._count, *self._all_sums()):
                if variable is not None:
                    variable.assign((np if trace is None else jnp).zeros(variable.shape, variable.dtype))
