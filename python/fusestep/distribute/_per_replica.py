"""Private module: values that differ from one replica to the next."""

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from .._variables import values
from .._variables.reads import read_if_variable
from .._variables.slices import IndexedSlices, one_row_each, unchecked_slices
from ._collectives import is_slices
from ._devices import Devices
from ._indexing import PADDING
from ._rules import SUM

jax.tree_util.register_pytree_node(
    IndexedSlices, lambda slices: ((slices.values, slices.indices), slices.dense_shape), unchecked_slices
)


class PerReplica:
    """An array on each replica. Pass it to the strategy's `run`, `reduce` or `local_results`."""

    __slots__ = ("__weakref__", "_devices", "_stacked")

    def __init__(self, _devices: Devices, _stacked: Any) -> None:
        self._devices, self._stacked = _devices, _stacked

    @property
    def shape(self) -> values.Shape:
        """The shape of one replica's array."""
        return tuple(self._stacked.shape[1:])

    @property
    def dtype(self) -> Any:
        """The dtype of every replica's array."""
        return self._stacked.dtype

    def _on(self, devices: Devices) -> Any:
        if devices is not self._devices and devices.mesh != self._devices.mesh:
            raise ValueError("this per-replica value belongs to a strategy with other devices")
        return self._stacked

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "a per-replica value is not one array; pass it in run()'s args, to reduce() or to local_results()"
        )

    def __bool__(self) -> NoReturn:
        self.__array__()

    def __repr__(self) -> str:
        return f"<PerReplica shape={self.shape} dtype={self.dtype} replicas={self._devices.count}>"


def _is_numbers(value: object) -> bool:
    """A list of Python numbers stands for an array, and not for a pytree."""
    return type(value) is list and all(
        type(x) in (bool, int, float, complex) or _is_numbers(x) for x in value
    )


def _is_leaf(value: object) -> bool:
    return is_slices(value) or (_is_numbers(value) and value != [])


def _is_key(value: object) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def _on_host(value: Any) -> Any:
    return values.on_host("a replica's value", values.as_array("a replica's value", read_if_variable(value)))


def _require_alike(what: str, found: Sequence[Any]) -> None:
    if any(each != found[0] for each in found):
        raise ValueError(f"the replicas' values must have the same {what}, but have {list(found)}")


def _stack(devices: Devices, shares: Sequence[Any]) -> PerReplica:
    if all(map(_is_key, shares)):
        data = _stack(devices, [jax.random.key_data(key) for key in shares])._stacked
        return PerReplica(devices, jax.random.wrap_key_data(data, impl=jax.random.key_impl(shares[0])))
    arrays = [_on_host(share) for share in shares]
    _require_alike("shape", [array.shape for array in arrays])
    if not all(map(values.is_python, shares)):
        _require_alike("dtype", [str(jax.dtypes.canonicalize_dtype(array.dtype)) for array in arrays])
    stacked = np.stack(arrays)
    stacked = values.convert("a replica's value", stacked, jax.dtypes.canonicalize_dtype(stacked.dtype), None)
    if len(stacked) < devices.count:
        stacked, local = np.zeros((devices.count, *stacked.shape[1:]), stacked.dtype), stacked
        stacked[list(devices.local)] = local
    return PerReplica(devices, *devices.place([stacked]))


def _stack_slices(devices: Devices, shares: Sequence[IndexedSlices]) -> IndexedSlices:
    _require_alike("dense_shape", [share.dense_shape for share in shares])
    length = max(share.indices.size for share in shares)
    if len(shares) < devices.count:
        # Another process may have the replica with the most rows.
        lengths = np.eye(devices.count, dtype=np.int32)[list(devices.local)] * length
        length = int(np.max(devices.reduce(SUM, _stack(devices, list(lengths))._stacked)))
    if len(shares) == devices.count and all(
        share.indices.shape == shares[0].indices.shape for share in shares
    ):
        parts = [(share.values, share.indices) for share in shares]
    else:
        parts = [_padded(share, length) for share in shares]
    return unchecked_slices(
        shares[0].dense_shape, (_stack(devices, part) for part in zip(*parts, strict=True))
    )


def _padded(slices: IndexedSlices, length: int) -> tuple[Any, Any]:
    rows, indices = _on_host(slices.values), _on_host(slices.indices)
    missing = length - indices.size
    if rows.ndim:
        rows = one_row_each(rows, indices)
        rows = np.concatenate([rows, np.zeros((missing, *rows.shape[1:]), rows.dtype)])
    signed = values.convert("an index", indices.reshape(-1), np.dtype(np.int64), None)
    return rows, np.concatenate([signed, np.full(missing, PADDING)])


def stack(devices: Devices, shares: Sequence[Any]) -> Any:
    """The pytree that all `shares` have, one for each replica or each local one, with per-replica leaves."""
    if len(shares) not in (devices.count, len(devices.local)):
        raise ValueError(f"there are {len(shares)} values for {len(devices.local)} replicas")
    leaves, structures = zip(*(jax.tree.flatten(share, _is_leaf) for share in shares), strict=True)
    _require_alike("structure", structures)

    def stacked(column: Sequence[Any]) -> Any:
        _require_alike("sparsity", ["sparse" if is_slices(leaf) else "dense" for leaf in column])
        return (_stack_slices if is_slices(column[0]) else _stack)(devices, column)

    return structures[0].unflatten(map(stacked, zip(*leaves, strict=True)))


def without_padding(tree: Any) -> Any:
    """`tree`, whose values are not traced, without the rows that pad its IndexedSlices."""

    def stripped(leaf: Any) -> Any:
        if not is_slices(leaf) or (real := np.asarray(leaf.indices, np.int64) != PADDING).all():
            return leaf
        return IndexedSlices(
            leaf.values[real] if leaf.values.ndim else leaf.values, leaf.indices[real], leaf.dense_shape
        )

    return jax.tree.map(stripped, tree, is_leaf=is_slices)
