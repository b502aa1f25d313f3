"""Private: what the engine asks of a back end."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from .devices import Twins
from .tables import Array, Measures, Rows, Tally, Tensors

# A float, or beside tensors on a GPU a DeviceScalar. Any spares code for the CPU from telling them apart.
Scalar = float | Any


class Status(enum.IntEnum):
    """The values of fusestep_status."""

    BAD_STRUCT = 1
    UNKNOWN_FIELD = 2
    BAD_VALUE = 3
    MISSING_TENSOR = 4
    BAD_DTYPE = 5
    BAD_LAYOUT = 6
    SHAPE_MISMATCH = 7
    READ_ONLY = 8
    OVERLAP = 9
    MAY_OVERLAP = 10
    SMALL_WORKSPACE = 11
    BAD_PHASE = 12
    UNSUPPORTED_ISA = 13
    BAD_ENVIRONMENT = 14
    THREADS_FAILED = 15
    BAD_INDEX = 16
    DEVICE_FAILED = 17
    NO_DEVICE = 18
    SMALL_STACK = 19
    # Private: see csrc/runtime/kernel_table.h.
    MISSING_KERNEL = 64


# In the order of fusestep_scatter_op.
SCATTER_OPS = ("update", "add", "sub", "mul", "div", "min", "max")


@dataclass
class Refusal(Exception):
    """A call that was turned down with nothing written. Fields are named as in fusestep.h."""

    status: Status
    field: str
    index: int
    other_field: str
    other_index: int
    dtypes: int


class Clipping(NamedTuple):
    """Thresholds, of which at most one is of a norm. None is off."""

    value: float | None = None
    tensor_norm: float | None = None
    global_norm: float | None = None

    @property
    def max_norm(self) -> float | None:
        return self.tensor_norm if self.global_norm is None else self.global_norm


class Threads(NamedTuple):
    """Whose threads a call runs on: these fields of fusestep_context, with addresses as integers."""

    num_threads: int = 0
    parallel_for: int = 0
    pool: int = 0


class Context:
    """What calls run with. A back end grows the scratch memory as it needs, so keep one to reuse that."""

    def __init__(self) -> None:
        self.workspace: Array = np.empty(0, np.uint8)
        self.threads = Threads()
        # For steps on a GPU: where their result, counts and tally are kept.
        self.twins: Twins | None = None


@dataclass(slots=True)
class Step:
    """One AdamW step. The fields mean what they do in fusestep_adamw_args."""

    params: Tensors
    grads: Tensors | None
    m: Tensors
    v: Tensors
    v_max: Tensors | None
    masters: Tensors | None
    rows: Rows
    result: Array
    clipping: Clipping
    skip_nonfinite: bool = False
    cast_out: Tensors | None = None
    zero_grads: bool = False
    # FUSESTEP_COMPACT. Each row's dtypes then say which formats it has.
    compact: bool = False
    m_scales: Tensors | None = None
    v_scales: Tensors | None = None
    v_max_scales: Tensors | None = None
    grad_multiplier: Scalar = 1.0
    known_norm: Scalar | None = None
    skip: bool | Any = False
    # By row, for the gradients that are sparse: dense, sorted int64 arrays.
    grad_indices: Mapping[int, Array] | None = None
    # Given when `grads` are accumulated sums, whose measures it already holds.
    tally: Tally | None = None
    # Runs between measure and decide, and may change the measures in place: an all-reduce goes here.
    # Returning true skips the step.
    reduce: Callable[[Measures], bool | None] | None = None

    @property
    def is_measured(self) -> bool:
        """Accumulation measures the sums as stored, which is not what a clip by value leaves."""
        return self.tally is not None and self.clipping.value is None

    def measures_to_reduce(self) -> Measures:
        """For `reduce` to change, while any tally stays as it is."""
        measures = Measures(len(self.params))
        if self.tally is not None:
            measures.sum_squares[:], measures.largest[:] = self.tally.sum_squares, self.tally.largest
        return measures


class Backend(Protocol):
    """Every method either does all of its work or raises `Refusal` having done none."""

    def check(self, context: Context, step: Step) -> None: ...

    def step(self, context: Context, step: Step) -> None: ...

    def norm(self, context: Context, tensors: Tensors, measures: Measures | None) -> float: ...

    def accumulate(
        self,
        context: Context,
        sums: Tensors,
        grads: Tensors,
        scale: float,
        overwrite: bool,
        tally: Tally | None,
    ) -> float: ...

    def clip(self, context: Context, tensors: Tensors, clipping: Clipping) -> float: ...

    def scale(self, context: Context, tensors: Tensors, factor: float) -> None: ...

    def cast(
        self,
        context: Context,
        sources: Tensors,
        targets: Tensors,
        source_masters: Tensors | None,
        target_masters: Tensors | None,
        source_scales: Tensors | None = None,
        target_scales: Tensors | None = None,
    ) -> None: ...

    def gather(self, context: Context, source: Tensors, indices: Array, target: Tensors) -> None:
        """The columns have one row, here and in `scatter`, and `indices` is a dense int64 vector."""

    def scatter(
        self, context: Context, target: Tensors, indices: Array, updates: Tensors, op: str
    ) -> None: ...
