"""Private: the paths that need no C: measure, decide and apply in jnp, with or without Pallas kernels."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .. import exact
from ..measures import whole
from ..protocol import (
    Accumulated,
    Measuring,
    Outcome,
    XlaAccumulation,
    XlaLeaf,
    XlaStep,
    XlaTracedGroup,
    widest,
)
from . import compact, formula, scalars, squares, tiling, traced_scalars
from .formula import Coefficients, Scaling
from .squares import Gauge


@dataclass(frozen=True)
class PortablePath:
    """With `has_kernels`, Pallas takes the tensors that `tiling` accepts. It is imported at first use."""

    has_kernels: bool = False
    interpret: bool = False

    def run(self, kernel: str, request: XlaStep | Measuring | XlaAccumulation) -> Any:
        """The method of that name, for a request as the primitives pass it."""
        if isinstance(request, XlaStep) and request.measures is not None:
            request = request._replace(measures=whole(request.measures))
        return getattr(self, kernel)(exact.joined(request))

    def _read(self, tensor: Array, gauge: Gauge) -> Any:
        in_float32 = gauge.scaling.multiplier.dtype == jnp.float32
        if self.has_kernels and in_float32 and (plan := tiling.plan([tensor])):
            from . import pallas

            return pallas.read(tensor, gauge, tiling=plan, interpret=self.interpret)
        return _read_in_jnp(tensor, gauge)

    def _update_leaf(self, leaf: XlaLeaf, grad: Array, scaling: Scaling, c: Coefficients) -> Any:
        if self.has_kernels and (plan := tiling.plan([grad, *jax.tree.leaves(leaf)])):
            from . import pallas

            return pallas.update(leaf, grad, scaling, c, tiling=plan, interpret=self.interpret)
        return _update_in_jnp(leaf, grad, scaling, c)

    def norm(self, measuring: Measuring) -> Array:
        return self._measures(measuring, [widest((tensor,)) for tensor in measuring.tensors])

    def _measures(self, measuring: Measuring, dtypes: list[Any]) -> Array:
        tensors, multiplier, limit = measuring
        gauges = {
            dtype: Gauge.of(scalars.scaling(multiplier, limit, None, dtype))
            for dtype in dict.fromkeys(dtypes)
        }
        rows = tuple(self._read(x, gauges[dtype]) for x, dtype in zip(tensors, dtypes, strict=True))
        return squares.measures(jnp.concatenate(rows, dtype=widest(rows)).reshape(len(rows), -1))

    def update(self, step: XlaStep) -> Outcome:
        dtypes = [widest((leaf.param,)) for leaf in step.leaves]
        measures = step.measures
        if step.needs_measures and measures is None:
            measures = self._measures(step.measuring, dtypes)
        verdict = scalars.decide(step, measures)
        # The count stops at its largest value. A negative one, which nothing here can refuse, starts again.
        t = jnp.clip(step.steps, 0, jnp.iinfo(step.steps.dtype).max - 1) + 1

        @functools.cache
        def coefficients(group: int, dtype: Any) -> Any:
            settings = step.groups[group]
            if isinstance(settings, XlaTracedGroup):
                return traced_scalars.coefficients(settings, t, verdict.skips, dtype)
            return scalars.coefficients(settings, t, verdict.skips, dtype, step.gives_changes)

        @functools.cache
        def scalings(dtype: Any) -> Scaling:
            return scalars.scaling(step.grad_multiplier, step.clipping.value, verdict.factors, dtype)

        counters = None if step.noise is None else compact.first_counters(step.noise, t)

        def updated(row: int) -> Any:
            scaling = jax.tree.map(lambda x: x[row] if x.ndim else x, scalings(dtypes[row]))
            c = coefficients(step.group_of[row], dtypes[row])
            leaf, grad = step.leaves[row], step.grads[row]
            if step.gives_changes:
                return _change_in_jnp(leaf, grad, scaling, c)
            if counters is not None and compact.is_compact(leaf):
                return compact.update(leaf, grad, scaling, c, counters[row])
            return self._update_leaf(leaf, grad, scaling, c)

        leaves = tuple(map(updated, range(len(step.leaves))))
        return Outcome(leaves, jnp.where(verdict.skips, step.steps, t), verdict.grad_norm, verdict.skips)

    def accumulate(self, accumulation: XlaAccumulation) -> Accumulated:
        """Always in jnp, where XLA measures each sum in the pass that writes it."""
        sums, grads, scale, overwrite = accumulation
        sums = tuple(_add(total, grad, scale, overwrite) for total, grad in zip(sums, grads, strict=True))
        return Accumulated(sums, JNP.norm(Measuring(sums)))


def _add(total: Array, grad: Array, scale: Any, overwrite: Any) -> Array:
    term = grad.astype(total.dtype) * jnp.asarray(scale, total.dtype)
    return jnp.where(overwrite, term, total + term)


# Under jit, leaves of one shape are traced once.
_update_in_jnp = jax.jit(formula.update)
_change_in_jnp = jax.jit(formula.change)


@jax.jit
def _read_in_jnp(tensor: Array, gauge: Gauge) -> Array:
    return jnp.stack(squares.reading(tensor, gauge))


JNP = PortablePath()
PALLAS = PortablePath(has_kernels=True)
