"""Private: the step on Keras's JAX back end, where it is traced, and its results are assigned."""

from typing import Any

import jax

from .._engine import options as _options
from ..jax import _scalars
from ..jax._settings import AdamWSettings
from ..kernels.rules import ADAMW_SLOTS
from ..kernels.xla import operations, ranges
from ..kernels.xla.protocol import Noise, XlaClipping, XlaLeaf, XlaStep
from ._request import Request


def _leaf(row: dict[str, Any]) -> XlaLeaf:
    names = [slot.name for slot in ADAMW_SLOTS if slot.name in row]
    scales = tuple(row.get(f"{name}_scales") for name in names)
    return XlaLeaf(row["params"], tuple(row[name] for name in names), row.get("masters"), scales)


def step(request: Request) -> Any:
    """Returns whether the step was skipped."""
    leaves = tuple(_leaf({column: x.value for column, x in row.items()}) for row in request.rows)
    base, options, arithmetic = request.group, request.options, ranges.arithmetic(leaves)
    rate = _scalars.operand("learning_rate", request.learning_rate, _options.scheduled, arithmetic)
    decay = _scalars.real("weight_decay", request.weight_decay, _options.scheduled)
    settings = AdamWSettings(base.beta1, base.beta2, base.eps, decay, keras_eps=True)
    groups, demands = settings.groups(rate, request.steps, arithmetic, leaves[0].has_scales)
    unchecked = XlaStep(
        leaves,
        tuple(request.grads),
        groups,
        tuple(0 if decays else 1 for decays in request.decays),
        request.steps,
        XlaClipping(*options.clipping),
        options.skip_nonfinite,
        noise=Noise.of(base.seed, tuple(request.positions)) if options.compact else None,
    )
    outcome = operations.update(ranges.guarded(unchecked, raises=True, demands=demands))
    for row, leaf in zip(request.rows, outcome.leaves, strict=True):
        # By name, since under NNX a Keras variable is a pytree itself.
        columns = _leaf({column: column for column in row})
        for column, new in zip(jax.tree.leaves(columns), jax.tree.leaves(leaf), strict=True):
            row[column].assign(new)
    return outcome.skipped
