"""Private: the scalar side of a traced rule in jnp.

A rule's scalars cannot be rearranged as AdamW's are, so float64 is switched on for them alone.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from ...tracing.graph import array_operations
from .. import exact
from ..protocol import XlaTracedGroup
from .formula import TracedCoefficients


def coefficients(group: XlaTracedGroup, t: Array, skips: Array, dtype: Any) -> TracedCoefficients:
    """`t` counts from 1."""
    structure: Any
    leaves, structure = jax.tree.flatten((t, group.lr, *group.values))
    # A Python float stays out of the arguments below, where JAX would round it to float32.
    numbers = [leaf if type(leaf) is float else None for leaf in leaves]
    program = group.program

    @jax.custom_jvp
    def worked_out(*arrays: Array) -> list[Array]:
        remaining = iter(arrays)
        inputs = structure.unflatten([next(remaining) if number is None else number for number in numbers])
        with jax.enable_x64(True):
            step, lr, *values = (jnp.asarray(exact.whole(x), jnp.float64) for x in inputs)
            return [
                jnp.asarray(x, dtype)
                for x in program.scalars(array_operations(jnp, jnp.float64), step, lr, values)
            ]

    def with_tangents(
        arrays: tuple[Array, ...], tangents: tuple[Any, ...]
    ) -> tuple[list[Array], list[Array]]:
        """Reverse mode runs later, where float64 is off again. So only rounded slopes meet the tangents."""
        results = worked_out(*arrays)
        changes = [jnp.zeros_like(result) for result in results]
        for k, tangent in enumerate(tangents):
            if isinstance(tangent, SymbolicZero):
                continue

            def of_one(x: Array, k: int = k) -> Any:
                return worked_out.fun(*arrays[:k], x, *arrays[k + 1 :])

            _, slopes = jax.jvp(of_one, (arrays[k],), (jnp.ones_like(arrays[k]),))
            changes = [
                total + slope * tangent.astype(dtype) for total, slope in zip(changes, slopes, strict=True)
            ]
        return results, changes

    worked_out.defjvp(with_tangents, symbolic_zeros=True)
    values = worked_out(*(leaf for leaf, number in zip(leaves, numbers, strict=True) if number is None))
    return TracedCoefficients(program, tuple(values), *[(~skips).astype(dtype)] * 2)
