"""Private: the one table that says what each read and write of a distributed variable does."""

import enum

from .._variables.enums import VariableAggregation
from .._variables.replicas import Write


class Access(enum.Enum):
    """What a read or a write does."""

    OWN = enum.auto()  # the replica's own copy; across replicas, the first
    JOIN = enum.auto()  # aggregates the replicas' arguments for a write to all, or the copies for a read
    EVERY = enum.auto()  # the same write to every copy
    SPLIT = enum.auto()  # every copy gets its share of the value
    REFUSED = enum.auto()  # NotImplementedError
    INVALID = enum.auto()  # ValueError


class ReplicaMode(enum.Enum):
    """Which rows of the table a variable follows."""

    ON_WRITE = "mirrored"
    ON_READ = "synchronized on read"
    TPU_MIRRORED = "mirrored under a TPUStrategy without use_var_policy"
    TPU_ON_WRITE = "mirrored under a TPUStrategy"


OWN, JOIN, EVERY, SPLIT, REFUSED, INVALID = Access
ON_WRITE, ON_READ, TPU_MIRRORED, TPU_ON_WRITE = ReplicaMode
NONE, SUM, MEAN, FIRST = ANY = tuple(VariableAggregation)
REPLICA, CROSS = True, False

_COLUMNS = (
    ("read",),
    ("assign",),
    ("assign_add", "assign_sub"),
    ("scatter_add", "scatter_sub"),
    ("scatter_mul", "scatter_div"),
    ("scatter_update", "scatter_min", "scatter_max"),
)
# fmt: off
_TABLE = (
    #                                                             assign_  scatter_ scatter_ scatter_update,
    #                                            read     assign   add, sub add, sub mul, div min, max
    (ON_WRITE,     REPLICA, [NONE],             (OWN,     OWN,     OWN,     OWN,     OWN,     OWN)),
    (ON_WRITE,     REPLICA, [SUM],              (OWN,     JOIN,    JOIN,    JOIN,    JOIN,    REFUSED)),
    (ON_WRITE,     REPLICA, [MEAN],             (OWN,     JOIN,    JOIN,    JOIN,    REFUSED, REFUSED)),
    (ON_WRITE,     REPLICA, [FIRST],            (OWN,     JOIN,    JOIN,    JOIN,    JOIN,    JOIN)),
    (ON_WRITE,     CROSS,   [NONE, FIRST],      (OWN,     EVERY,   EVERY,   EVERY,   EVERY,   EVERY)),
    (ON_WRITE,     CROSS,   [SUM, MEAN],        (OWN,     EVERY,   EVERY,   EVERY,   EVERY,   REFUSED)),

    (ON_READ,      REPLICA, ANY,                (OWN,     OWN,     OWN,     REFUSED, REFUSED, REFUSED)),
    (ON_READ,      CROSS,   [NONE],             (INVALID, INVALID, INVALID, REFUSED, REFUSED, REFUSED)),
    (ON_READ,      CROSS,   [SUM],              (JOIN,    SPLIT,   INVALID, REFUSED, REFUSED, REFUSED)),
    (ON_READ,      CROSS,   [MEAN, FIRST],      (JOIN,    EVERY,   EVERY,   REFUSED, REFUSED, REFUSED)),

    (TPU_MIRRORED, REPLICA, [NONE],             (OWN,     OWN,     OWN,     REFUSED, REFUSED, REFUSED)),
    (TPU_MIRRORED, REPLICA, [SUM, MEAN, FIRST], (OWN,     JOIN,    JOIN,    REFUSED, REFUSED, REFUSED)),
    (TPU_MIRRORED, CROSS,   ANY,                (OWN,     EVERY,   EVERY,   REFUSED, REFUSED, REFUSED)),

    (TPU_ON_WRITE, REPLICA, [NONE],             (OWN,     OWN,     OWN,     OWN,     OWN,     OWN)),
    (TPU_ON_WRITE, REPLICA, [SUM, MEAN, FIRST], (OWN,     JOIN,    JOIN,    REFUSED, REFUSED, REFUSED)),
    (TPU_ON_WRITE, CROSS,   ANY,                (OWN,     EVERY,   EVERY,   EVERY,   EVERY,   EVERY)),
)
# fmt: on
_CELLS = {
    (mode, context, aggregation, operation): access
    for mode, context, aggregations, accesses in _TABLE
    for aggregation in aggregations
    for operations, access in zip(_COLUMNS, accesses, strict=True)
    for operation in operations
}


def _operation(write: Write | None) -> str:
    if write is None:
        return "read"
    if write.coordinates is not None:
        return f"scatter_{write.op}"
    return "assign" if write.op == "update" else f"assign_{write.op}"


def look_up(
    label: str, mode: ReplicaMode, aggregation: VariableAggregation, context: bool, write: Write | None
) -> Access:
    """What a write does, or without one a read. Raises if the table forbids that access."""
    operation = _operation(write)
    access = _CELLS[mode, context, aggregation, operation]
    if access is REFUSED or access is INVALID:
        raise (NotImplementedError if access is REFUSED else ValueError)(
            f"{label} is {mode.value}, with the aggregation {str(aggregation)!r}, which allows no "
            f"{operation} {'inside' if context == REPLICA else 'outside'} run()"
        )
    return access
