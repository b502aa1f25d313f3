"""Private: the step on Keras's JAX back end, where it is traced, and its results are assigned."""

from typing import Any

import jax.numpy as jnp

from .._engine import options as _options
from ..jax import _scalars
from ..kernels.xla import operations, ranges
from ..kernels.xla.protocol import Leaf, Noise, XlaClipping, XlaGroup, XlaStep
from ._request import Request


def _field(column: str) -> str:
    return {"params": "param", "masters": "master"}.get(column, column)


def step(request: Request) -> Any:
    """Returns whether the step was skipped."""
    leaves = tuple(Leaf(**{_field(key): x.value for key, x in row.items()}) for row in request.rows)
    base, options, arithmetic = request.group, request.options, ranges.arithmetic(leaves)
    rate = _scalars.operand("learning_rate", request.learning_rate, _options.scheduled, arithmetic)
    decay = _scalars.real("weight_decay", request.weight_decay, _options.scheduled)
    _options.check_precision(
        base.eps,
        _scalars.known(decay, otherwise=0),
        float64=arithmetic == jnp.float64,
        eight_bit=leaves[0].m_scales is not None,
        eps_name="epsilon",
    )
    group = XlaGroup(rate, base.beta1, base.beta2, base.eps, decay, keras_eps=True)
    noise = Noise(base.seed % 2**32, base.seed >> 32, positions=tuple(request.positions))
    unchecked = XlaStep(
        leaves,
        tuple(request.grads),
        (group, group._replace(weight_decay=0.0)),
        tuple(0 if decays else 1 for decays in request.decays),
        request.steps,
        XlaClipping(*options.clipping),
        options.skip_nonfinite,
        noise=noise if options.compact else None,
    )
    outcome = operations.update(ranges.guarded(unchecked, raises=True))
    for row, leaf in zip(request.rows, outcome.leaves, strict=True):
        for column, variable in row.items():
            variable.assign(getattr(leaf, _field(column)))
    return outcome.skipped
