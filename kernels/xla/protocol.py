"""Private: what the XLA primitives ask of a path (the C library, jnp or Pallas).

Each request is a pytree. Its JAX arrays are the operands; every other leaf (a Python number, a flag) is
static, and a static float keeps all 64 bits. The front end has checked every scalar that it could
see, and `ranges` says what becomes of the rest.

A path has three traced functions: `update(XlaStep)`, `norm(Measuring)` and `accumulate(XlaAccumulation)`.
It sees one device's arrays, or leaves partitioning to the compiler: it never calls a collective.
"""

from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from ..tracing.program import Program

jax.tree_util.register_static(Program)

# Static, or a 0-d float32 or float64 array. See `exact` for one more form, which no path meets.
Scalar: TypeAlias = float | jax.Array
# Static, or a 0-d boolean array.
Flag: TypeAlias = bool | jax.Array

# Measures have a row for each tensor and these four columns, and shards' measures simply add up. Since
# float64 may be unavailable, a sum of squares is held in three bins, split among them in any way:
#     SMALL / BIN_SCALE**2 + MEDIUM + LARGE * BIN_SCALE**2
# That keeps the square of every float32 in range. An infinity or a NaN shows in some bin. NONFINITE is
# positive if any element was not finite once multiplied, else zero.
SMALL, MEDIUM, LARGE, NONFINITE = range(4)
MEASURE_COLUMNS = 4
BIN_SCALE = 2.0**84


def widest(tensors: tuple[jax.Array, ...]) -> np.dtype[np.floating]:
    """The dtype of the measures and the norm of these tensors."""
    return np.dtype(np.float64 if any(tensor.dtype == np.float64 for tensor in tensors) else np.float32)


class XlaLeaf(NamedTuple):
    """A parameter and its state, in the dtypes of fusestep_adamw_args. A step writes all of them in place."""

    param: jax.Array
    slots: tuple[jax.Array, ...]  # those that the rule keeps; for AdamW a third one turns AMSGrad on
    master: jax.Array | None  # int16 low halves for bfloat16, float32 for float16
    # Beside each 8-bit slot: uint8, one for each block in C order, in any shape. Any other slot has None.
    scales: tuple[jax.Array | None, ...]

    @property
    def is_packed(self) -> bool:
        """Whether the step works on the bits of a parameter or a slot that is narrower than float32."""
        return any(x.dtype.itemsize < 4 for x in (self.param, *self.slots))

    @property
    def has_scales(self) -> bool:
        return any(scales is not None for scales in self.scales)


def adamw_leaf(param: Any, m: Any, v: Any, v_max: Any = None, master: Any = None) -> XlaLeaf:
    """AdamW's leaf, without 8-bit moments."""
    slots = (m, v) if v_max is None else (m, v, v_max)
    return XlaLeaf(param, slots, master, (None,) * len(slots))


class XlaGroup(NamedTuple):
    """The hyper-parameters that some leaves share."""

    lr: Scalar
    beta1: Scalar
    beta2: Scalar
    eps: Scalar
    weight_decay: Scalar
    keras_eps: bool = False


class XlaTracedGroup(NamedTuple):
    """A `XlaGroup` of a traced rule. `values` are the numbers among its hyper-parameters."""

    lr: Scalar
    program: Program
    values: tuple[Scalar, ...]


class XlaClipping(NamedTuple):
    """Thresholds, of which at most one is of a norm. None is off, and infinity is allowed."""

    value: Scalar | None = None
    tensor_norm: Scalar | None = None
    global_norm: Scalar | None = None

    @property
    def max_norm(self) -> Scalar | None:
        return self.tensor_norm if self.global_norm is None else self.global_norm


Clipping = XlaClipping  # its name in pickles from 0.1.0


class Noise(NamedTuple):
    """What compact formats round with."""

    seed_low: int | jax.Array  # 32 bits each: static, or 0-d uint32
    seed_high: int | jax.Array
    positions: tuple[int, ...]  # each leaf's place among the parameters
    # Where each leaf's shard starts in the whole tensor: static, or 0-d uint32. None is 0 for all.
    offsets: tuple[int | jax.Array, ...] | None = None

    @staticmethod
    def of(seed: int | jax.Array, positions: tuple[int, ...]) -> "Noise":
        if isinstance(seed, int):
            return Noise(seed % 2**32, seed >> 32, positions)
        # In two shifts, since an int32 cannot be shifted by its whole width.
        return Noise(seed.astype(np.uint32), (seed >> 16 >> 16).astype(np.uint32), positions)


class XlaStep(NamedTuple):
    """One step: AdamW's, as docs/numerics.md defines it, or in jnp alone a traced rule's."""

    leaves: tuple[XlaLeaf, ...]  # at least one, and all with the same slots
    grads: tuple[jax.Array, ...]  # any float dtype, but float64 only for a float64 parameter
    groups: tuple[Any, ...]  # each a `XlaGroup`, or each a `XlaTracedGroup`
    group_of: tuple[int, ...]  # each leaf's index in `groups`
    steps: jax.Array  # taken so far by all leaves: 0-d int32 or int64, which stops at its largest value
    clipping: XlaClipping = XlaClipping()
    skip_nonfinite: bool = False
    grad_multiplier: Scalar = 1.0
    skip: Flag = False  # the caller's own verdict
    # Those of `measuring`, summed over shards, which save measuring. A global norm may use any rows.
    measures: jax.Array | None = None
    noise: Noise | None = None  # allows compact formats, which each leaf's dtypes then select
    # Whether the outcome holds what to add to each parameter, in place of the parameter. This is for the jnp
    # back end, and for leaves that are not `is_packed`.
    gives_changes: bool = False

    @property
    def needs_measures(self) -> bool:
        return self.skip_nonfinite or self.clipping.max_norm is not None

    @property
    def needs_jnp(self) -> bool:
        """Whether no kernel in C, CUDA or Pallas can do the update."""
        return self.gives_changes or isinstance(self.groups[0], XlaTracedGroup)

    @property
    def measuring(self) -> "Measuring":
        return Measuring(self.grads, self.grad_multiplier, self.clipping.value)


class Outcome(NamedTuple):
    """What a step gives."""

    leaves: tuple[XlaLeaf, ...]
    steps: jax.Array
    grad_norm: jax.Array  # 0-d, in the parameters' `widest` dtype; zero without a clip by norm
    skipped: jax.Array  # 0-d boolean


class Measuring(NamedTuple):
    """Squares are of the tensors as stored, or, with `clip_value`, of them multiplied and clamped."""

    tensors: tuple[jax.Array, ...]  # at least one
    multiplier: Scalar = 1.0
    clip_value: Scalar | None = None


class XlaAccumulation(NamedTuple):
    """sums += scale * grads, in place. Under `overwrite` the sums count as zero, whatever they hold."""

    sums: tuple[jax.Array, ...]  # float32 or float64; at least one
    grads: tuple[jax.Array, ...]
    scale: Scalar = 1.0
    overwrite: Flag = False


class Accumulated(NamedTuple):
    """What an accumulation gives."""

    sums: tuple[jax.Array, ...]
    measures: jax.Array  # of Measuring(sums)
