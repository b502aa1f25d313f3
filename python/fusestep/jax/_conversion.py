"""Private: reads masters and moments out of a state, and makes a state from another format or from optax's.

A stored tree is matched with the parameters by its key paths alone, because one that was restored without a
template has lost its classes.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from .._slots.saved_values import check_loaded
from .._slots.schema import shardable_scales_shape
from ..kernels.rules import Slot
from ..kernels.xla.portable import compact
from ..kernels.xla.protocol import XlaLeaf, widest
from ..kernels.xla.ranges import is_traced
from ..kernels.xla.sharding.shards import partitioned
from . import _placement, _state
from ._state import State, StateLayout
from ._trees import FLOATS, Parameters, as_array

_RESIDUALS = np.dtype(np.int16), np.dtype(np.int8)
Path = tuple[str, ...]


def _spec(array: jax.Array) -> Any:
    return jax.typeof(array).sharding.spec


def _decoded(moment: Any, scales: Any) -> jax.Array:
    moment = jnp.asarray(moment)
    if scales is None:
        return jnp.array(moment, widest((moment,)))  # a copy, which outlives the state's donation
    decoded: jax.Array = partitioned(compact.decoded, (moment, jnp.asarray(scales)), _spec(moment))
    return decoded


def moments(layout: StateLayout, state: State) -> tuple[Any, ...]:
    trees = layout.trees(state)
    return tuple(jax.tree.map(_decoded, trees[name], trees[f"{name}_scales"]) for name, _ in layout.slots)


def master_weight(leaf: XlaLeaf) -> jax.Array:
    operands = jax.tree.leaves((leaf.param, leaf.master))
    weight: jax.Array = partitioned(compact.whole_weight, operands, _spec(leaf.param))
    return weight


def _by_path(tree: Any) -> dict[Path, Any]:
    """NNX stores the array of each variable under "value", which its parameters may or may not show."""
    found = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        names = [jax.tree_util.keystr((key,), simple=True) for key in path]
        while names[-1:] == ["value"]:
            names.pop()
        found[tuple(names)] = leaf
    return found


def _entries(name: str, tree: Any, params: Parameters) -> list[Any]:
    """What `tree` has for each parameter, or None."""
    found = _by_path(tree)
    entries = [found.pop(path, None) for path in _by_path(params.pack(params.labels))]
    if found:
        raise ValueError(f"{name} has an array at {'/'.join(next(iter(found)))!r}, where params have none")
    return entries


def _array(label: str, entry: Any, shape: tuple[int, ...], dtypes: tuple[np.dtype[Any], ...]) -> jax.Array:
    if entry is None:
        raise ValueError(f"{label} is missing")
    array: jax.Array = as_array(label, entry, dtypes)
    if array.shape != shape:
        raise ValueError(f"{label} has shape {array.shape}, but its parameter needs {shape}")
    return array


def _scalar(label: str, tree: Any) -> Any:
    leaves = jax.tree.leaves(tree)
    if len(leaves) != 1:
        raise ValueError(f"{label} must be one number")
    return leaves[0]


def _moment(
    slot: Slot, label: str, entry: Any, scales: Any, param: Any
) -> tuple[jax.Array, jax.Array | None]:
    name = slot.name
    if scales is None or slot.kind == "exact":
        return _array(f"state.{name}{label}", entry, param.shape, FLOATS), None
    return (
        _array(f"state.{name}{label}", entry, param.shape, (compact.CODES[slot.kind],)),
        _array(
            f"state.{name}_scales{label}", scales, shardable_scales_shape(param.shape), (np.dtype(np.uint8),)
        ),
    )


def _in_format(moment: jax.Array, scales: jax.Array | None, like: jax.Array, like_scales: Any) -> Any:
    """The moment and its scales, rounded to nearest into the format of `like`, and placed as that is."""
    moment = _placement.placed(moment, like)
    if moment.dtype == like.dtype:
        return jnp.copy(moment), None if scales is None else jnp.copy(_placement.placed(scales, like_scales))
    whole = _decoded(moment, scales)
    if like_scales is None:
        return _placement.placed(whole.astype(like.dtype), like), None
    encode = functools.partial(compact.encoded, dtype=like.dtype, scales_shape=like_scales.shape)
    encoded = partitioned(encode, (whole,), (_spec(like), _spec(like_scales)))
    return tuple(map(_placement.placed, encoded, (like, like_scales)))


def _master(label: str, entry: Any, param: Any, like: jax.Array | None) -> jax.Array | None:
    """Without a stored master, the parameter is the whole weight, and a master of zeros says so."""
    if entry is None:
        return like
    if param.dtype.itemsize > 2:
        raise ValueError(f"state.master{label} belongs to a 16-bit parameter, but this one is {param.dtype}")
    dtypes = _RESIDUALS if param.dtype == jnp.bfloat16 else (np.dtype(np.float32),)
    master = _array(f"state.master{label}", entry, param.shape, dtypes)
    return None if like is None else _placement.placed(compact.master_as(master, like.dtype), like)


def _fields(layout: StateLayout, state: Any) -> Mapping[str, Any]:
    """The fields of a state, or of what was restored from one without a template."""
    stored = state._asdict() if isinstance(state, State) else state if isinstance(state, Mapping) else {}
    if "count" not in stored or not ({"arrays"} if layout.rule else {"m", "m_8bit"}) & set(stored):
        raise TypeError(
            f"state must be one of fusestep.jax.{'optimizer' if layout.rule else 'adamw'}, or a dict of its "
            f"fields, not this {type(state).__name__}. tx.from_optax takes a state of optax's"
        )
    return stored


def _counter(name: str, fields: Mapping[str, Any]) -> jax.Array:
    return _state.counter(f"state.{name}", _scalar(f"state.{name}", fields.get(name)))


def _with_pending(new: State, fields: Mapping[str, Any], params: Parameters) -> State:
    """Takes over the sums of the micro-batches that have not been stepped with yet."""
    if not jax.tree.leaves(fields.get("sums")):
        return new
    pending = _counter("micro_batches", fields)
    if new.sums is None:
        if is_traced(pending):
            raise ValueError("call this outside jit, so that it can tell whether micro-batches would be lost")
        if pending:
            raise ValueError(
                f"the state holds {pending} micro-batches that would be lost: give this optimizer its "
                "accumulate_steps, or convert a state from the end of a step"
            )
        return new
    entries, likes = _entries("state.sums", fields["sums"], params), jax.tree.leaves(new.sums)
    sums = [
        _placement.placed(
            jnp.array(_array(f"state.sums{label}", entry, like.shape, FLOATS), like.dtype), like
        )
        for label, entry, like in zip(params.labels, entries, likes, strict=True)
    ]
    return new._replace(sums=params.pack(sums), micro_batches=_like(pending, new.micro_batches))


def _like(value: Any, like: jax.Array) -> jax.Array:
    return _placement.placed(jnp.array(value, like.dtype), like)


def converted(layout: StateLayout, state: Any, params: Parameters, new: State) -> State:
    """`new`, which is a first state for `params`, with the contents of `state`."""
    fields = _fields(layout, state)

    def by_parameter(trees: dict[str, Any]) -> list[dict[str, Any]]:
        columns = [_entries(f"state.{name}", tree, params) for name, tree in trees.items()]
        return [dict(zip(trees, row, strict=True)) for row in zip(*columns, strict=True)]

    leaves, stored, targets = [], by_parameter(layout.stored_trees(fields)), by_parameter(layout.trees(new))
    for label, param, old, like in zip(params.labels, params.arrays, stored, targets, strict=True):
        arrays = {"master": _master(label, old["master"], param, like["master"])}
        for slot in layout.slots:
            name, scales_name = slot.name, f"{slot.name}_scales"
            values, scales = _moment(slot, label, old[name], old[scales_name], param)
            if not is_traced(values) and values.is_fully_addressable:
                check_loaded(f"state.{name}{label}", slot, *jax.device_get((values, scales)))
            arrays[name], arrays[scales_name] = _in_format(values, scales, like[name], like[scales_name])
        leaves.append(layout.leaf(param, [arrays[name] for name in layout.fields]))
    count = _counter("count", fields)
    new = _state.holding(layout, params, new, leaves)._replace(count=_like(count, new.count))
    for name in "grad_norm", "skipped":
        if getattr(new, name) is not None and jax.tree.leaves(fields.get(name)):
            value: Any = _like(_scalar(f"state.{name}", fields[name]), getattr(new, name))
            new = new._replace(**{name: value})
    return _with_pending(new, fields, params)


def _parts(state: Any, cls: Any) -> list[dict[str, Any]]:
    """The fields of each instance of one of optax's classes, or of each dict that has the same fields."""

    def is_one(node: Any) -> bool:
        return isinstance(node, cls) or (isinstance(node, Mapping) and set(node) == set(cls._fields))

    found = filter(is_one, jax.tree.leaves(state, is_leaf=is_one))
    return [node._asdict() if isinstance(node, cls) else dict(node) for node in found]


def from_optax(layout: StateLayout, optax_state: Any, params: Parameters, new: State) -> State:
    if layout.rule not in (None, "fusestep.rules.adam") or len(layout.slots) != 2:
        raise ValueError("from_optax takes Adam's state, so it is for adamw and adam, without amsgrad")
    adams = _parts(optax_state, optax.ScaleByAdamState)
    if len(adams) != 1:
        raise ValueError(
            f"optax_state must hold exactly one Adam, but holds {len(adams)}"
            + (": pass the part of it that belongs to this optimizer" if adams else "")
        )
    fields = {"count": adams[0]["count"], "m": adams[0]["mu"], "v": adams[0]["nu"]}
    if lacking := [
        x for x, m in zip(params.labels, _entries("mu", fields["m"], params), strict=True) if m is None
    ]:
        raise ValueError(
            f"optax_state has no moments for params{lacking[0]}. If optax did not train that leaf, pass "
            "params with None in its place, and give it None for a gradient"
        )
    for wrapper in _parts(optax_state, optax.MultiStepsState):
        pending = _scalar("mini_step", wrapper["mini_step"])
        # MultiSteps keeps the mean of the gradients so far.
        sums = jax.tree.map(
            lambda mean, count=pending: mean * jnp.asarray(count, mean.dtype), wrapper["acc_grads"]
        )
        fields |= {"sums": sums, "micro_batches": pending}
    return converted(layout, fields | {"arrays": {layout.rule: fields}}, params, new)
