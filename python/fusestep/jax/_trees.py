"""Private: matches pytrees with the parameters at trace time, and names the leaf that does not fit."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays.numpy_arrays import is_masked
from ..kernels.xla.primitives import varying_axes

FLOATS = tuple(map(np.dtype, (jnp.float32, jnp.float64, jnp.float16, jnp.bfloat16)))


class Kind(NamedTuple):
    """What an array that goes with a parameter may be."""

    shape: tuple[int, ...]
    dtypes: tuple[np.dtype[Any], ...]


def _array(label: str, value: Any, dtypes: Sequence[np.dtype[Any]]) -> jax.Array:
    if is_masked(value) or not isinstance(value, jax.Array | np.ndarray | np.generic | float):
        raise TypeError(f"{label} must be an array, not {type(value).__name__}")
    dtype = jax.dtypes.canonicalize_dtype(getattr(value, "dtype", float), allow_extended_dtype=True)
    if dtype not in dtypes:
        raise TypeError(f"{label} must be {' or '.join(map(str, dtypes))}, not {dtype}")
    return jnp.asarray(value)


def _labels(tree: Any) -> list[str]:
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def _check_placement(label: str, array: Any, param_label: str, param: Any) -> None:
    """A tensor may be cut to its parameter's shards, but is never gathered."""
    spec, param_spec = array.sharding.spec, param.sharding.spec
    if any(axes not in (None, param_axes) for axes, param_axes in zip(spec, param_spec, strict=False)) or (
        spec.unreduced
    ):
        raise ValueError(
            f"{label} is sharded as {spec}, but {param_label} as {param_spec}; reshard one of them"
        )
    if extra := varying_axes(array) - varying_axes(param):
        raise ValueError(
            f"{label} varies along the mesh axes {sorted(map(str, extra))}, but {param_label} does not; "
            "reduce it first, with jax.lax.pmean or psum"
        )


def _fitting(label: str, entry: Any, kind: Kind, param_label: str, param: jax.Array) -> jax.Array:
    array = _array(label, entry, kind.dtypes)
    if array.shape != kind.shape:
        raise ValueError(f"{label} has shape {array.shape}, but {param_label} needs {kind.shape}")
    _check_placement(label, jax.typeof(array), param_label, jax.typeof(param))
    return array


class Parameters:
    """The leaves of `params`, against which other trees are read."""

    def __init__(self, params: Any) -> None:
        self._tree = params
        self.labels = _labels(params)
        self._structure: Any
        leaves, self._structure = jax.tree.flatten(params)
        self.arrays = tuple(
            _array(f"params{label}", leaf, FLOATS) for label, leaf in zip(self.labels, leaves, strict=True)
        )

    def pack(self, leaves: Sequence[Any]) -> Any:
        return self._structure.unflatten(leaves)

    def _entries(self, name: str, tree: Any, expected: Sequence[str]) -> list[Any]:
        """What `tree` has in each parameter's place. `expected` are the places that may not be empty."""
        found = _labels(tree)
        present, allowed = set(found), set(expected)
        if missing := [label for label in expected if label not in present]:
            raise ValueError(f"{name} has no array for params{missing[0]}")
        if extra := [label for label in found if label not in allowed]:
            raise ValueError(f"{name}{extra[0]} has no parameter that needs it")
        try:
            return list(self._structure.flatten_up_to(tree))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} is not structured like params: {error}") from None

    def match(self, name: str, tree: Any, kind_of: Callable[[jax.Array], Kind | None]) -> Any:
        """For each parameter an array of its kind, or None if it has none."""
        kinds = list(map(kind_of, self.arrays))
        entries = self._entries(name, tree, list(itertools.compress(self.labels, kinds)))
        return tuple(
            kind and _fitting(name + label, entry, kind, f"params{label}", param)
            for label, entry, kind, param in zip(self.labels, entries, kinds, self.arrays, strict=True)
        )

    def chosen_by(self, mask: Any) -> list[bool]:
        """`mask` is as in optax: a tree of booleans, a prefix of one, or a function of the parameters."""
        if mask is None:
            return [True] * len(self.arrays)
        # A model can be callable and a tree of booleans at once.
        if callable(mask) and all(map(callable, jax.tree.leaves(mask))):
            mask = mask(self._tree)
        try:
            entries = self._structure.flatten_up_to(jax.tree.broadcast(mask, self._tree))
        except (TypeError, ValueError) as error:
            raise ValueError(f"mask is not structured like params, or a prefix of them: {error}") from None
        for label, entry in zip(self.labels, entries, strict=True):
            is_flag = getattr(entry, "shape", None) == () and entry.dtype == bool
            if not isinstance(entry, bool) and (isinstance(entry, jax.core.Tracer) or not is_flag):
                raise TypeError(f"mask{label} must be True or False, not {entry!r}")
        return list(map(bool, entries))
