"""Private: the state of `adamw`. Users' checkpoints hold it field by field, so its layout is fixed.

Pickles name this module, so it must not move.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._slots.bits import Bits
from .._slots.saved_values import check_loaded
from .._slots.schema import shardable_scales_shape, state_arrays
from ..kernels.rules import adamw_slots
from ..kernels.tables import DTYPE_CODES, numpy_dtype
from ..kernels.xla.protocol import Leaf, widest
from ..kernels.xla.ranges import is_traced
from ..kernels.xla.sharding.shards import require_whole_blocks
from . import _placement
from ._trees import FLOATS, Kind, Parameters, by_label

SLOTS = adamw_slots(amsgrad=False)
# The fields that hold the schema's arrays. A `Leaf` has the same names.
_TREES = ("m", "v", "master", "m_scales", "v_scales")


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


def _named_for_its_formats(state: AdamWState) -> AdamWState:
    coded, short = (
        any(x.dtype == np.int8 for x in jax.tree.leaves(tree)) for tree in (state.m, state.master)
    )
    return ((AdamWState, ShortMasterState), (CodedState, CodedShortMasterState))[coded][short](*state)


def sum_kind(param: jax.Array) -> Kind:
    return Kind(param.shape, (widest((param,)),))


def gradient_kind(param: jax.Array) -> Kind:
    return Kind(param.shape, tuple(dtype for dtype in FLOATS if dtype != np.float64 or param.dtype == dtype))


def _kind(field: str, bits: Bits, param: jax.Array) -> Kind | None:
    """What `param` needs in one of the state's `_TREES`."""
    for array in state_arrays(SLOTS, DTYPE_CODES[param.dtype.name], bits):
        if field == ("master" if array.column == "masters" else array.name):
            shape = shardable_scales_shape(param.shape) if array.is_scales else param.shape
            return Kind(shape, (numpy_dtype(array.dtype),))
    return None


def _check_bits(params: Parameters, bits: Bits) -> None:
    for label, param in zip(params.labels, params.arrays, strict=True):
        bits.check(DTYPE_CODES[param.dtype.name], f"params{label}")
        if bits.moment == 8 and (shard := _placement.shard_shape(param)) != param.shape:
            require_whole_blocks(f"params{label}", shard)


def initial(params: Parameters, bits: Bits, *, has_norm: bool, accumulates: bool) -> AdamWState:
    def zeros(kind_of: Callable[[jax.Array], Kind | None]) -> Any:
        kinds = zip(params.arrays, map(kind_of, params.arrays), strict=True)
        return params.pack(
            [kind and _placement.zeros(param, kind.shape, *kind.dtypes) for param, kind in kinds]
        )

    _check_bits(params, bits)
    beside = functools.partial(_placement.beside, params.arrays)
    state = AdamWState(
        count=beside(np.int32(0)),
        grad_norm=beside(np.zeros((), widest(params.arrays))) if has_norm else None,
        skipped=beside(np.False_),
        sums=zeros(sum_kind) if accumulates else None,
        micro_batches=beside(np.int32(0)),
        **{name: zeros(functools.partial(_kind, name, bits)) for name in _TREES},
    )
    return _named_for_its_formats(state)


def counter(label: str, value: Any) -> jax.Array:
    count = jnp.asarray(value)
    if count.shape or count.dtype not in (np.int32, np.int64):
        raise TypeError(f"{label} must be an int32 scalar, not {count.dtype} of shape {count.shape}")
    if not is_traced(value) and int(value) < 0:
        raise ValueError(f"{label} must not be negative, not {int(value)}")
    return count


def require_state(state: Any) -> AdamWState:
    if not isinstance(state, AdamWState):
        raise TypeError(
            f"state must come from this optimizer's init, not be a {type(state).__name__}. tx.from_optax "
            "takes a state of optax's, and tx.convert one that was restored without a template"
        )
    return state


def _check_loaded(state: AdamWState) -> None:
    """NumPy arrays have just been loaded. JAX's own arrays would have to be fetched at each step."""
    for slot in SLOTS:
        scales = by_label(getattr(state, f"{slot.name}_scales"))
        for label, values in by_label(getattr(state, slot.name)).items():
            if isinstance(values, np.ndarray) and isinstance(scales.get(label), np.ndarray | None):
                check_loaded(f"state.{slot.name}{label}", slot, values, scales.get(label))


def read(params: Parameters, bits: Bits, state: AdamWState) -> tuple[AdamWState, tuple[Leaf, ...]]:
    """The state, which may have been loaded as NumPy arrays, and each parameter with its share of it."""
    _check_bits(params, bits)
    matched = {}
    for name in _TREES:
        kind_of = functools.partial(_kind, name, bits)
        try:
            matched[name] = params.match(f"state.{name}", getattr(state, name), kind_of)
        except (TypeError, ValueError) as error:
            cure = "If the state has other master_bits or moment_bits, call tx.convert(state, params)"
            raise type(error)(f"{error}. {cure}") from None
    _check_loaded(state)
    counted = state._replace(
        count=counter("state.count", state.count),
        micro_batches=counter("state.micro_batches", state.micro_batches),
    )
    return counted, tuple(
        Leaf(param, **{name: column[index] for name, column in matched.items()})
        for index, param in enumerate(params.arrays)
    )


def holding(params: Parameters, state: AdamWState, leaves: Sequence[Leaf]) -> AdamWState:
    trees = {
        name: params.replace_in(getattr(state, name), [getattr(leaf, name) for leaf in leaves])
        for name in _TREES
    }
    return _named_for_its_formats(state._replace(**trees))
