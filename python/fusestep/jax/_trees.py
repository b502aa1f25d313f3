"""Private: matches pytrees with the parameters at trace time, and names the leaf that does not fit."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays.numpy_arrays import is_masked
from ..kernels.xla.primitives import varying_axes
from . import _placement

FLOATS = tuple(map(np.dtype, (jnp.float32, jnp.float64, jnp.float16, jnp.bfloat16)))


class Kind(NamedTuple):
    """What an array that goes with a parameter may be."""

    shape: tuple[int, ...]
    dtypes: tuple[np.dtype[Any], ...]


def as_array(label: str, value: Any, dtypes: Sequence[np.dtype[Any]], *, abstract: bool = False) -> Any:
    """`abstract` also lets a `jax.ShapeDtypeStruct` pass."""
    is_abstract = abstract and isinstance(value, jax.ShapeDtypeStruct)
    if is_masked(value) or not (
        is_abstract or isinstance(value, jax.Array | np.ndarray | np.generic | float)
    ):
        raise TypeError(f"{label} must be an array, not {type(value).__name__}")
    dtype = jax.dtypes.canonicalize_dtype(getattr(value, "dtype", float), allow_extended_dtype=True)
    if dtype not in dtypes:
        raise TypeError(f"{label} must be {' or '.join(map(str, dtypes))}, not {dtype}")
    return value.update(dtype=dtype) if is_abstract else jnp.asarray(value)


def by_label(tree: Any) -> dict[str, Any]:
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _check_placement(label: str, array: Any, param_label: str, param: Any) -> None:
    """A tensor may be cut to its parameter's shards, but is never gathered."""
    spec, param_spec = array.sharding.spec, param.sharding.spec
    if spec.unreduced or not _placement.can_be_cut(spec, to=param_spec):
        raise ValueError(
            f"{label} is sharded as {spec}, but {param_label} as {param_spec}; reshard one of them"
        )
    if extra := varying_axes(array) - varying_axes(param):
        raise ValueError(
            f"{label} varies along the mesh axes {sorted(map(str, extra))}, but {param_label} does not; "
            "reduce it first, with jax.lax.pmean or psum"
        )


def _fitting(label: str, entry: Any, kind: Kind, param_label: str, param: jax.Array) -> jax.Array:
    array: jax.Array = as_array(label, entry, kind.dtypes)
    if array.shape != kind.shape:
        raise ValueError(f"{label} has shape {array.shape}, but {param_label} needs {kind.shape}")
    _check_placement(label, jax.typeof(array), param_label, jax.typeof(param))
    return array


class Parameters:
    """The leaves of `params` that train, against which other trees are read.

    A leaf is frozen if each of the trees `unless_none_in` has None in its place, or in that of a subtree
    around it. A frozen leaf may be anything, and is passed through.
    """

    def __init__(self, params: Any, unless_none_in: Sequence[Any] = (), *, abstract: bool = False) -> None:
        self._tree = params
        self._structure: Any = jax.tree.structure(params)
        leaves = by_label(params)
        self._all_labels = list(leaves)
        self._frozen = set.intersection(*map(self.none_in, unless_none_in)) if unless_none_in else set()
        self.positions = tuple(i for i, label in enumerate(leaves) if label not in self._frozen)
        self.labels = [label for label in leaves if label not in self._frozen]
        self.arrays = tuple(
            as_array(f"params{label}", leaves[label], FLOATS, abstract=abstract) for label in self.labels
        )

    def _in_each_place(self, tree: Any) -> list[Any]:
        """What `tree` has for every leaf of `params`, frozen or not."""

        def spread(entry: Any, part: Any) -> Any:
            return jax.tree.map(lambda _: None, part) if entry is None else entry

        filled = jax.tree.map(spread, tree, self._tree, is_leaf=lambda entry: entry is None)
        return list(self._structure.flatten_up_to(filled))

    def none_in(self, tree: Any) -> set[str]:
        """The labels of the leaves that `tree` has None for. If `tree` does not fit, `match` will say how."""
        try:
            entries = self._in_each_place(tree)
        except (TypeError, ValueError):
            return set()
        return {label for label, entry in zip(self._all_labels, entries, strict=True) if entry is None}

    def pack(self, leaves: Sequence[Any]) -> Any:
        """A tree like `params`, with None for each frozen leaf."""
        entries = dict(zip(self.labels, leaves, strict=True))
        return self._structure.unflatten(map(entries.get, self._all_labels))

    def replace_in(self, tree: Any, leaves: Sequence[Any]) -> Any:
        """`tree`, which has been matched, with `leaves` in place of its arrays for the leaves that train."""
        if not self._frozen:
            return self._structure.unflatten(leaves)
        entries = dict(zip(self.labels, leaves, strict=True))
        return jax.tree.map_with_path(lambda path, old: entries.get(jax.tree_util.keystr(path), old), tree)

    def cut_like(self, moments: Any) -> None:
        """Over Explicit axes, cuts each parameter to the shards of its moment, if those are finer."""
        found = by_label(moments)
        self.arrays = tuple(
            _placement.cut_like(param, found.get(label))
            for label, param in zip(self.labels, self.arrays, strict=True)
        )

    def match(
        self, name: str, tree: Any, kind_of: Callable[[jax.Array], Kind | None], *, optional: bool = False
    ) -> Any:
        """For each parameter an array of its kind, or None if it has no kind. `optional` allows None too."""
        kinds, found = list(map(kind_of, self.arrays)), by_label(tree)
        expected = list(itertools.compress(self.labels, kinds))
        absent = self.none_in(tree) if optional else set()
        if missing := [label for label in expected if label not in found and label not in absent]:
            raise ValueError(f"{name} has no array for params{missing[0]}")
        allowed = self._frozen.union(expected)
        if extra := [label for label in found if label not in allowed]:
            raise ValueError(f"{name}{extra[0]} has no parameter that needs it")
        try:
            self._in_each_place(tree)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} is not structured like params: {error}") from None
        return tuple(
            _fitting(name + label, found[label], kind, f"params{label}", param)
            if kind and label in found
            else None
            for label, kind, param in zip(self.labels, kinds, self.arrays, strict=True)
        )

    def chosen_by(self, mask: Any) -> list[bool]:
        """`mask` is as in optax: a tree of booleans, a prefix of one, or a function of the parameters."""
        if mask is None:
            return [True] * len(self.arrays)
        # A model can be callable and a tree of booleans at once.
        if callable(mask) and all(map(callable, jax.tree.leaves(mask))):
            # As in `init`, it is not shown the leaves that are no arrays, such as a model's activations.
            shown = (
                x if label not in self._frozen or isinstance(x, jax.Array | np.ndarray) else None
                for label, x in by_label(self._tree).items()
            )
            mask = mask(self._structure.unflatten(shown))
        try:
            spread = jax.tree.broadcast(mask, self._tree, is_leaf=lambda entry: entry is None)
            entries = self._structure.flatten_up_to(spread)
        except (TypeError, ValueError) as error:
            raise ValueError(f"mask is not structured like params, or a prefix of them: {error}") from None
        entries = [entries[position] for position in self.positions]
        for label, entry in zip(self.labels, entries, strict=True):
            is_flag = getattr(entry, "shape", None) == () and entry.dtype == bool
            if not isinstance(entry, bool) and (isinstance(entry, jax.core.Tracer) or not is_flag):
                raise TypeError(f"mask{label} must be True or False, not {entry!r}")
        return list(map(bool, entries))
