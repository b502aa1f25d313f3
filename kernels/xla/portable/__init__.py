"""Private: the paths that need no C: measure, decide and apply in jnp, over a choice of per-leaf kernels."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..protocol import (
    Accumulated,
    Leaf,
    Measuring,
    Outcome,
    Path,
    XlaAccumulation,
    XlaStep,
    XlaTracedGroup,
    widest,
)
from . import compact, formula, scalars, squares, tiling, traced_scalars
from .formula import Coefficients, Scaling
from .squares import Gauge


@dataclass(frozen=True)
class PortablePath:
    """A `Path`, given how to update one leaf and how to take one tensor's `squares.reading`."""

    update_leaf: Callable[[Leaf, Array, Scaling, Coefficients], Leaf]
    read_tensor: Callable[[Array, Gauge], Array]

    def norm(self, measuring: Measuring) -> Array:
        return self._measures(measuring, [widest((tensor,)) for tensor in measuring.tensors])

    def _measures(self, measuring: Measuring, dtypes: list[Any]) -> Array:
        tensors, multiplier, limit = measuring
        gauges = {
            dtype: Gauge.of(scalars.scaling(multiplier, limit, None, dtype))
            for dtype in dict.fromkeys(dtypes)
        }
        rows = tuple(self.read_tensor(x, gauges[dtype]) for x, dtype in zip(tensors, dtypes, strict=True))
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
            c = scalars.coefficients(settings, t, verdict.skips, dtype)
            if not step.gives_changes:
                return c
            return c._replace(
                shrink=jnp.asarray(settings.lr, dtype) * jnp.asarray(settings.weight_decay, dtype)
            )

        @functools.cache
        def scalings(dtype: Any) -> Scaling:
            return scalars.scaling(step.grad_multiplier, step.clipping.value, verdict.factors, dtype)

        counters = None if step.noise is None else compact.first_counters(step.noise, len(step.leaves), t)

        def updated(row: int) -> Leaf:
            scaling = jax.tree.map(lambda x: x[row] if x.ndim else x, scalings(dtypes[row]))
            c = coefficients(step.group_of[row], dtypes[row])
            leaf, grad = step.leaves[row], step.grads[row]
            if step.gives_changes:
                changed: Leaf = _change_in_jnp(leaf, grad, scaling, c)
                return changed
            if counters is None or not compact.is_compact(leaf):
                return self.update_leaf(leaf, grad, scaling, c)
            new: Leaf = compact.update(leaf, grad, scaling, c, counters[row])
            return new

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


def pallas_path(*, interpret: bool) -> Path:
    """Kernels for the leaves that `tiling` accepts, and jnp for the rest. Pallas is imported at first use."""

    def update_leaf(leaf: Leaf, grad: Array, scaling: Scaling, c: Coefficients) -> Leaf:
        from . import pallas

        plan = tiling.plan([grad, *jax.tree.leaves(leaf)])
        new: Leaf = (
            _update_in_jnp(leaf, grad, scaling, c)
            if plan is None
            else pallas.update(leaf, grad, scaling, c, tiling=plan, interpret=interpret)
        )
        return new

    def read_tensor(tensor: Array, gauge: Gauge) -> Array:
        from . import pallas

        plan = tiling.plan([tensor]) if gauge.scaling.multiplier.dtype == jnp.float32 else None
        row: Array = (
            _read_in_jnp(tensor, gauge)
            if plan is None
            else pallas.read(tensor, gauge, tiling=plan, interpret=interpret)
        )
        return row

    return PortablePath(update_leaf, read_tensor)


JNP: Path = PortablePath(_update_in_jnp, _read_in_jnp)
PALLAS = pallas_path(interpret=False)
