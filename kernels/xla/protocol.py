"""Private: what the XLA primitives ask of a path (the C library, jnp or Pallas).

Each request is a pytree. Its JAX arrays are the operands; every other leaf (a Python number, a flag) is
static, and a static float keeps all 64 bits. The front end has checked every scalar that it could
see, and `ranges` says what becomes of the rest.
A path sees one device's arrays, or leaves partitioning to the compiler: it never calls a collective.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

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
# Binning elements by magnitude, at 1 / BIN_EDGE and BIN_EDGE, keeps every float32 in range. An infinity or a
# NaN shows in some bin. NONFINITE is positive if any element was not finite once multiplied, else zero.
SMALL, MEDIUM, LARGE, NONFINITE = range(4)
MEASURE_COLUMNS = 4
BIN_SCALE = 2.0**84
BIN_EDGE = 2.0**40


def widest(tensors: tuple[jax.Array, ...]) -> np.dtype[np.floating]:
    """The dtype of the measures and the norm of these tensors."""
    return np.dtype(np.float64 if any(tensor.dtype == np.float64 for tensor in tensors) else np.float32)


class Leaf(NamedTuple):
    """A parameter and its state, in the dtypes of fusestep_adamw_args. A step writes all of them in place."""

    param: jax.Array
    m: jax.Array
    v: jax.Array
    v_max: jax.Array | None = None  # turns AMSGrad on
    master: jax.Array | None = None  # int16 low halves for bfloat16, float32 for float16
    # Beside 8-bit moments: uint8, one for each block in C order, in any shape.
    m_scales: jax.Array | None = None
    v_scales: jax.Array | None = None
    v_max_scales: jax.Array | None = None

    @property
    def is_packed(self) -> bool:
        """Whether the step works on the bits of a parameter or a moment that is narrower than float32."""
        return min(self.param.dtype.itemsize, self.m.dtype.itemsize) < 4

    @property
    def slots(self) -> tuple[jax.Array, ...]:
        return (self.m, self.v) if self.v_max is None else (self.m, self.v, self.v_max)

    @property
    def scales(self) -> tuple[jax.Array | None, ...]:
        return (self.m_scales, self.v_scales, self.v_max_scales)[: len(self.slots)]

    @classmethod
    def of(cls, param: jax.Array, slots: Sequence[Any], scales: Sequence[Any], master: Any) -> "Leaf":
        m, v, v_max = [*slots, None][:3]
        return cls._make([param, m, v, v_max, master, *scales, None][:8])


class TracedLeaf(NamedTuple):
    """A `Leaf` of a traced rule, with the slots that its program keeps."""

    param: jax.Array
    slots: tuple[jax.Array, ...]
    scales: tuple[jax.Array | None, ...]
    master: jax.Array | None

    @property
    def is_packed(self) -> bool:
        return any(x.dtype.itemsize < 4 for x in (self.param, *self.slots))

    @classmethod
    def of(cls, param: jax.Array, slots: Sequence[Any], scales: Sequence[Any], master: Any) -> "TracedLeaf":
        return cls(param, tuple(slots), tuple(scales), master)


AnyLeaf: TypeAlias = Leaf | TracedLeaf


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


class Noise(NamedTuple):
    """What compact formats round with."""

    seed_low: int | jax.Array  # 32 bits each: static, or 0-d uint32
    seed_high: int | jax.Array
    # Where each leaf's shard starts in the whole tensor: static, or 0-d uint32. None is 0 for all.
    offsets: tuple[int | jax.Array, ...] | None = None
    # Each leaf's place among the parameters. None is its index in the step.
    positions: tuple[int, ...] | None = None


class XlaStep(NamedTuple):
    """One step: AdamW's, as docs/numerics.md defines it, or in jnp alone a traced rule's."""

    leaves: tuple[Any, ...]  # at least one; each a `Leaf`, or each a `TracedLeaf`
    grads: tuple[jax.Array, ...]  # any float dtype, but float64 only for a float64 parameter
    groups: tuple[Any, ...]  # each a `XlaGroup`, or each a `XlaTracedGroup`
    group_of: tuple[int, ...]  # each leaf's index in `groups`
    steps: jax.Array  # taken so far by all leaves: 0-d int32 or int64, which stops at its largest value
    clipping: XlaClipping = XlaClipping()
    skip_nonfinite: bool = False
    grad_multiplier: Scalar = 1.0
    skip: Flag = False  # the caller's own verdict
    # At most one of these two, which save measuring.
    known_norm: Scalar | None = None  # as in fusestep_adamw_args
    measures: jax.Array | None = None  # of `measuring`, summed over shards; a global norm may use any rows
    noise: Noise | None = None  # allows compact formats, which each leaf's dtypes then select
    # Whether the outcome holds what to add to each parameter, in place of the parameter. This is for the jnp
    # back end, and for leaves that are not `is_packed`.
    gives_changes: bool = False

    @property
    def needs_measures(self) -> bool:
        return (self.skip_nonfinite or self.clipping.max_norm is not None) and self.known_norm is None

    @property
    def needs_jnp(self) -> bool:
        """Whether no kernel in C, CUDA or Pallas can do the update."""
        return self.gives_changes or isinstance(self.groups[0], XlaTracedGroup)

    @property
    def measuring(self) -> "Measuring":
        return Measuring(self.grads, self.grad_multiplier, self.clipping.value)


class Outcome(NamedTuple):
    """What a step gives."""

    leaves: tuple[Any, ...]
    steps: jax.Array
    grad_norm: jax.Array  # 0-d, in the parameters' `widest` dtype; meaningless without a clip by norm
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


class Path(Protocol):
    """One way to run the three kernels. Its methods are traced."""

    def update(self, step: XlaStep) -> Outcome:
        """Measures the gradients itself if `step.needs_measures` and `step.measures` is None."""

    def norm(self, measuring: Measuring) -> jax.Array:
        """The measures, in the tensors' `widest` dtype."""

    def accumulate(self, accumulation: XlaAccumulation) -> Accumulated: ...
