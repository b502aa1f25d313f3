"""Private: what the engine asks of a back end."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from .tables import Array, Measures, Rows, Tally, Tensors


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


class Workspace:
    """Scratch memory that a back end grows as it needs. Keep one to save allocating it again."""

    def __init__(self) -> None:
        self.memory: Array = np.empty(0, np.uint8)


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
    workspace: Workspace
    clipping: Clipping
    skip_nonfinite: bool = False
    cast_out: Tensors | None = None
    zero_grads: bool = False
    grad_multiplier: float = 1.0
    known_norm: float | None = None
    skip: bool = False
    # Given when `grads` are accumulated sums, whose measures it already holds.
    tally: Tally | None = None
    # Runs between measure and decide, and may change the measures in place: an all-reduce goes here.
    reduce: Callable[[Measures], None] | None = None


class Backend(Protocol):
    """Every method either does all of its work or raises `Refusal` having done none."""

    def check(self, step: Step) -> None: ...

    def step(self, step: Step) -> None: ...

    def norm(self, tensors: Tensors, measures: Measures | None) -> float: ...

    def accumulate(
        self,
        sums: Tensors,
        grads: Tensors,
        scale: float,
        overwrite: bool,
        tally: Tally | None,
        workspace: Workspace,
    ) -> float: ...

    def clip(self, tensors: Tensors, clipping: Clipping) -> float: ...

    def cast(
        self,
        sources: Tensors,
        targets: Tensors,
        source_masters: Tensors | None,
        target_masters: Tensors | None,
    ) -> None: ...
