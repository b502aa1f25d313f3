"""Private: an optimizer's state. Users' checkpoints hold it field by field, so its layout is fixed.

Pickles name this module, so it must not move.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._slots.bits import Bits
from .._slots.saved_values import check_loaded
from .._slots.schema import shardable_scales_shape, state_arrays
from ..kernels.rules import Slots, adamw_slots
from ..kernels.tables import DTYPE_CODES, numpy_dtype
from ..kernels.xla.protocol import XlaLeaf, widest
from ..kernels.xla.ranges import is_traced
from ..kernels.xla.sharding.shards import require_whole_blocks
from . import _placement
from ._trees import FLOATS, Kind, Parameters, by_label


class AdamWState(NamedTuple):
    """The state of `fusestep.jax.adamw`. Only the first three fields are public."""

    count: jax.Array  # type: ignore[assignment]  # steps taken, without the skipped ones
    grad_norm: jax.Array | None  # of the last step, before its clip; None without a clip by norm
    skipped: jax.Array  # whether the last call skipped a step
    # Trees like the parameters, with None in place of one that needs no such array.
    m: Any
    v: Any
    master: Any
    m_scales: Any
    v_scales: Any
    sums: Any  # None without accumulation
    micro_batches: jax.Array  # in the sums


# A library that restores by key path, as Orbax does, casts each stored array to its template's dtype, and
# would take codes for moments or one residual for another. So these formats have key paths of their own, and
# a template of another format fails to match. The fields and the order of the leaves are the same in all
# formats. Flax's serialization and Equinox go by those, and keep the dtypes, which tell the formats apart.
CODED_KEYS = {"m": "m_8bit", "v": "v_8bit"}
SHORT_MASTER_KEYS = {"master": "master_24bit"}


def _with_keys(renamed: dict[str, str]) -> Callable[[type[AdamWState]], type[AdamWState]]:
    keys = [jax.tree_util.GetAttrKey(renamed.get(field, field)) for field in AdamWState._fields]

    def register(cls: type[AdamWState]) -> type[AdamWState]:
        for field, key in renamed.items():
            setattr(cls, key, getattr(cls, field))
        jax.tree_util.register_pytree_with_keys(
            cls, lambda state: (list(zip(keys, state, strict=True)), None), lambda _, fields: cls(*fields)
        )
        return cls

    return register


@_with_keys(CODED_KEYS)
class CodedState(AdamWState):
    """With 8-bit moments."""


@_with_keys(SHORT_MASTER_KEYS)
class ShortMasterState(AdamWState):
    """With 24-bit masters."""


@_with_keys(CODED_KEYS | SHORT_MASTER_KEYS)
class CodedShortMasterState(AdamWState):
    """With 8-bit moments and 24-bit masters."""


class RuleState(NamedTuple):
    """The state of `fusestep.jax.optimizer`. Only the first three fields are public."""

    count: jax.Array  # type: ignore[assignment]
    grad_norm: jax.Array | None
    skipped: jax.Array
    # Under the rule's name, a dict of trees like the parameters. The keys name the rule and the formats, so
    # that a template of another rule or format fails to match.
    arrays: dict[str, dict[str, Any]]
    sums: Any
    micro_batches: jax.Array


State = AdamWState | RuleState


@dataclass(frozen=True)
class StateLayout:
    """Where a state holds its trees: one for each slot's values and scales, and one for the masters."""

    slots: Slots
    rule: str | None = None  # the name in a `RuleState`, or None for an `AdamWState`

    @property
    def fields(self) -> list[str]:
        return [
            *(slot.name for slot in self.slots),
            "master",
            *(f"{slot.name}_scales" for slot in self.slots),
        ]

    def stored_trees(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """The trees by field, from a dict of the fields of a state in any format. A missing tree is None."""
        if self.rule is not None and list(stored["arrays"]) != [self.rule]:
            raise ValueError(
                f"the state is of the rule {', '.join(stored['arrays'])}, but this optimizer's is {self.rule}"
            )
        keyed = stored if self.rule is None else stored["arrays"][self.rule]
        keys = {field: (field, f"{field}_8bit", f"{field}_24bit") for field in self.fields}
        return {field: next((keyed[key] for key in own if key in keyed), None) for field, own in keys.items()}

    def trees(self, state: Any) -> dict[str, Any]:
        if not isinstance(state, AdamWState if self.rule is None else RuleState):
            raise TypeError(
                f"state must come from this optimizer's init, not be a {type(state).__name__}. tx.from_optax "
                "takes a state of optax's, and tx.convert one that was restored without a template"
            )
        return self.stored_trees(state._asdict())

    def state(self, trees: Mapping[str, Any], like: State) -> State:
        """With the counts and sums of `like`. Its class or its keys tell which trees hold single bytes."""
        counts = {name: getattr(like, name) for name in RuleState._fields if name != "arrays"}
        narrow = {
            field: f"{field}_{24 if field == 'master' else 8}bit"
            for field, tree in trees.items()
            if not field.endswith("_scales") and any(x.dtype.itemsize == 1 for x in jax.tree.leaves(tree))
        }
        if self.rule is not None:
            return RuleState(**counts, arrays={self.rule: {narrow.get(x, x): trees[x] for x in trees}})
        classes = (AdamWState, ShortMasterState), (CodedState, CodedShortMasterState)
        return classes["m" in narrow]["master" in narrow](**counts, **trees)

    def leaf(self, param: jax.Array, arrays: Sequence[Any]) -> XlaLeaf:
        """`arrays` are in the order of `fields`."""
        count = len(self.slots)
        return XlaLeaf(param, tuple(arrays[:count]), arrays[count], tuple(arrays[count + 1 :]))

    def first_slot(self, state: Any) -> Any:
        """A tree with an array for each parameter that trains, or None if the rule keeps no state."""
        trees = self.trees(state)
        return trees[self.slots[0].name] if self.slots else None


ADAMW_LAYOUT = StateLayout(adamw_slots(amsgrad=False))


def sum_kind(param: jax.Array) -> Kind:
    return Kind(param.shape, (widest((param,)),))


def gradient_kind(param: jax.Array) -> Kind:
    return Kind(param.shape, tuple(dtype for dtype in FLOATS if dtype != np.float64 or param.dtype == dtype))


def _kind(layout: StateLayout, field: str, bits: Bits, param: jax.Array) -> Kind | None:
    """What `param` needs in one of the state's trees."""
    for array in state_arrays(layout.slots, DTYPE_CODES[param.dtype.name], bits):
        if field == ("master" if array.name == "residual" else array.name):
            shape = shardable_scales_shape(param.shape) if array.is_scales else param.shape
            return Kind(shape, (numpy_dtype(array.dtype),))
    return None


def _check_bits(params: Parameters, bits: Bits) -> None:
    for label, param in zip(params.labels, params.arrays, strict=True):
        bits.check(DTYPE_CODES[param.dtype.name], f"params{label}")
        if bits.moment == 8 and (shard := _placement.shard_shape(param)) != param.shape:
            require_whole_blocks(f"params{label}", shard)


def initial(
    layout: StateLayout, params: Parameters, bits: Bits, *, has_norm: bool, accumulates: bool
) -> State:
    def zeros(kind_of: Callable[[jax.Array], Kind | None]) -> Any:
        kinds = zip(params.arrays, map(kind_of, params.arrays), strict=True)
        return params.pack(
            [kind and _placement.zeros(param, kind.shape, *kind.dtypes) for param, kind in kinds]
        )

    _check_bits(params, bits)
    beside = functools.partial(_placement.beside, params.arrays)
    trees = {name: zeros(functools.partial(_kind, layout, name, bits)) for name in layout.fields}
    counts = RuleState(
        count=beside(np.int32(0)),
        grad_norm=beside(np.zeros((), widest(params.arrays))) if has_norm else None,
        skipped=beside(np.False_),
        arrays={},
        sums=zeros(sum_kind) if accumulates else None,
        micro_batches=beside(np.int32(0)),
    )
    return layout.state(trees, like=counts)


def counter(label: str, value: Any) -> jax.Array:
    count = jnp.asarray(value)
    if count.shape or count.dtype not in (np.int32, np.int64):
        raise TypeError(f"{label} must be an int32 scalar, not {count.dtype} of shape {count.shape}")
    if not is_traced(value) and int(value) < 0:
        raise ValueError(f"{label} must not be negative, not {int(value)}")
    return count


def _check_loaded(layout: StateLayout, trees: Mapping[str, Any]) -> None:
    """NumPy arrays have just been loaded. JAX's own arrays would have to be fetched at each step."""
    for slot in layout.slots:
        scales = by_label(trees[f"{slot.name}_scales"])
        for label, values in by_label(trees[slot.name]).items():
            if isinstance(values, np.ndarray) and isinstance(scales.get(label), np.ndarray | None):
                check_loaded(f"state.{slot.name}{label}", slot, values, scales.get(label))


def read(
    layout: StateLayout, params: Parameters, bits: Bits, state: State
) -> tuple[State, tuple[XlaLeaf, ...]]:
    """The state, which may have been loaded as NumPy arrays, and each parameter with its share of it."""
    _check_bits(params, bits)
    trees, columns = layout.trees(state), []
    for name, tree in trees.items():
        try:
            columns.append(params.match(f"state.{name}", tree, functools.partial(_kind, layout, name, bits)))
        except (TypeError, ValueError) as error:
            cure = "If the state has other master_bits or moment_bits, call tx.convert(state, params)"
            raise type(error)(f"{error}. {cure}") from None
    _check_loaded(layout, trees)
    counted = state._replace(
        count=counter("state.count", state.count),
        micro_batches=counter("state.micro_batches", state.micro_batches),
    )
    return counted, tuple(map(layout.leaf, params.arrays, zip(*columns, strict=True)))


def holding(layout: StateLayout, params: Parameters, state: State, leaves: Sequence[XlaLeaf]) -> State:
    rows = [(*leaf.slots, leaf.master, *leaf.scales) for leaf in leaves]
    trees = {
        name: params.replace_in(tree, [row[column] for row in rows])
        for column, (name, tree) in enumerate(layout.trees(state).items())
    }
    return layout.state(trees, like=state)
