"""Private: what the engine asks of a back end."""

import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from .devices import Twins
from .library import ffi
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


@dataclasses.dataclass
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
    """What one engine's calls run with: a fusestep_context, and the scratch memory that it points to."""

    __slots__ = ("coalescing", "fault", "hosted", "native", "plan", "planned", "scalar", "twins", "workspace")

    def __init__(self) -> None:
        self.fault = ffi.new("fusestep_fault *", [ffi.sizeof("fusestep_fault")])
        # Only the Numba back end uses the part of this struct that lies behind `native`.
        self.hosted = ffi.new("fs_hosted_context *")
        self.native = ffi.addressof(self.hosted, "context")
        self.native.size, self.native.fault = ffi.sizeof("fusestep_context"), self.fault
        self.scalar = ffi.new("double *")
        self.workspace: Array | None = None
        self.plan = ffi.NULL
        # The back end's struct for `coalesce`, which it fills in once.
        self.coalescing: Any = None
        # The step whose checks and plan are still in the workspace, and still true of its columns.
        self.planned: Step | None = None
        # For steps on a GPU: where their result and counts are kept.
        self.twins: Twins | None = None

    def use_workspace(self, workspace: Array) -> None:
        native, plan = self.native, ffi.cast("fs_plan *", ffi.from_buffer(workspace))
        # One statement with no call in it, which an interrupt cannot split.
        self.workspace, self.plan, native.workspace, native.workspace_bytes = (
            workspace,
            plan,
            plan,
            workspace.size,
        )

    def use_threads(self, threads: Threads) -> None:
        self.native.num_threads = threads.num_threads
        self.native.parallel_for = ffi.cast("fusestep_parallel_for", threads.parallel_for)
        self.native.pool = ffi.cast("void *", threads.pool)


class StepOptions(NamedTuple):
    """What a step does beside the update. With `compact`, each row's dtypes say which formats it has."""

    clipping: Clipping = Clipping()
    skip_nonfinite: bool = False
    zero_grads: bool = False
    compact: bool = False


# Runs between measure and decide, and may change the measures in place: an all-reduce goes here. Returning
# true skips the step.
Reduce = Callable[[Measures], bool | None]


@dataclasses.dataclass(slots=True, eq=False)
class Step:
    """A step over one table, which can run again and again. Fields are as in fusestep_adamw_args."""

    params: Tensors
    grads: Tensors
    # One column for each of the rule's slots, or None where no row has it.
    slots: tuple[Tensors | None, ...]
    scales: tuple[Tensors | None, ...]
    masters: Tensors | None
    cast_out: Tensors | None
    rows: Rows
    result: Array
    options: StepOptions
    # The tally is given when `grads` are accumulated sums, and already holds their measures.
    tally: Tally | None = None

    # The fields from here on may change from run to run.
    grad_multiplier: Scalar = 1.0
    known_norm: Scalar | None = None
    skip: bool | Any = False
    # By row, for the gradients that are sparse: dense, sorted int64 arrays.
    grad_indices: Mapping[int, Array] | None = None
    reduce: Reduce | None = None
    # What the back end has worked out from the fields that do not change.
    prepared: Any = dataclasses.field(default=None, init=False)
    _wants_norms: bool = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self._wants_norms = self.options.skip_nonfinite or self.options.clipping.max_norm is not None

    @property
    def needs_measures(self) -> bool:
        """Whether the step needs each gradient's norm."""
        return self._wants_norms and self.known_norm is None

    @property
    def is_measured(self) -> bool:
        """Accumulation measures the sums as stored, which is not what a clip by value leaves."""
        return self.tally is not None and self.options.clipping.value is None


class Backend(Protocol):
    """Every method either does all of its work or raises `Refusal` having done none."""

    def check(self, context: Context, step: Step) -> None: ...

    def step(self, context: Context, step: Step) -> bytes | None:
        """Returns each row's sum of squares as float64, before any `reduce`, if the step measures."""

    def norm(self, context: Context, tensors: Tensors, measures: Measures | None) -> float: ...

    def accumulate(
        self,
        context: Context,
        sums: Tensors,
        grads: Tensors,
        scale: float,
        overwrite: bool,
        tally: Tally | None,
        grad_indices: Mapping[int, Array] | None = None,
    ) -> float: ...

    def coalesce(
        self, context: Context, values: Tensors, indices: Array, sums: Tensors, keeps_repeats: bool
    ) -> Array:
        """Each column has one row. Returns the indices of the sums, which fill the start of `sums`."""

    def clip(self, context: Context, tensors: Tensors, clipping: Clipping) -> float: ...

    def scale(self, context: Context, tensors: Tensors, factor: float) -> None: ...

    def cast(self, context: Context, sources: Tensors, targets: Tensors, *companions: Tensors | None) -> None:
        """`companions` are none, or the sources' and the targets' masters and then their scales."""

    def gather(self, context: Context, source: Tensors, indices: Array, target: Tensors) -> None:
        """The columns have one row, here and in `scatter`, and `indices` is a dense int64 vector."""

    def scatter(
        self, context: Context, target: Tensors, indices: Array, updates: Tensors, op: str
    ) -> None: ...
