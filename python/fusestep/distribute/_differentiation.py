"""Private module: gradients with respect to variables."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .._engine import options as _options
from .._variables import replicas
from .._variables.reads import read_if_variable
from .._variables.variable import check_trainable, distinct
from . import _devices
from ._trace import VariableTrace, refuse_under_jax


def value_and_grad(loss_fn: Callable[[], Any], variables: Any, *, has_aux: bool = False) -> tuple[Any, Any]:
    """Calls `loss_fn()`, and returns its scalar with the gradients, structured like `variables`.

    The gradients have the storage dtype, and are zero for a variable that the loss does not depend on. Inside
    `run` they are this replica's own. Outside `run`, any variables will do, and JAX runs op by op.

    Args:
        has_aux: `loss_fn` returns `(loss, aux)`, and the result is `((loss, aux), gradients)`, as in JAX.
    """
    has_aux = _options.flag("has_aux", has_aux)
    leaves, structure = jax.tree.flatten(variables)
    unwrapped = distinct(leaves)
    for variable in unwrapped:
        check_trainable(variable)
        _devices.check_storable(variable._label, variable.dtype)
    current = replicas.current.trace
    if not isinstance(current, VariableTrace):
        refuse_under_jax("value_and_grad of variables")
    trace = current if isinstance(current, VariableTrace) else VariableTrace()

    def loss_of(arrays: list[jax.Array]) -> Any:
        with trace.current({v._serial: array for v, array in zip(unwrapped, arrays, strict=True)}):
            return jax.tree.map(read_if_variable, loss_fn())

    arrays = [jnp.asarray(variable._read(variable.dtype)) for variable in unwrapped]
    value, grads = jax.value_and_grad(loss_of, has_aux=has_aux)(arrays)
    return value, jax.tree.unflatten(structure, grads)
