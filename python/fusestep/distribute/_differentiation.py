"""Private module: gradients with respect to variables."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .._variables import replicas
from .._variables.reads import read_if_variable
from .._variables.variable import check_trainable, distinct
from . import _devices
from ._trace import Trace, refuse_under_jax


def value_and_grad(loss_fn: Callable[[], Any], variables: Any) -> tuple[Any, Any]:
    """Calls `loss_fn()`, and returns its scalar with the gradients, structured like `variables`.

    Inside `run` they are this replica's own. They have the storage dtype, and are zero for a variable that
    the loss does not depend on. Outside `run` it works too, on any variables, one operation at a time.
    """
    leaves, structure = jax.tree.flatten(variables)
    unwrapped = distinct(leaves)
    for variable in unwrapped:
        check_trainable(variable)
        _devices.check_storable(variable._label, variable.dtype)
    current = replicas.current.trace
    if not isinstance(current, Trace):
        refuse_under_jax("value_and_grad of variables")
    trace = current if isinstance(current, Trace) else Trace()

    def loss_of(arrays: list[jax.Array]) -> Any:
        with trace.current(dict(zip(map(id, unwrapped), arrays, strict=True))):
            return read_if_variable(loss_fn())

    loss, grads = jax.value_and_grad(loss_of)([jnp.asarray(v._read(v.dtype)) for v in unwrapped])
    return loss, jax.tree.unflatten(structure, grads)
