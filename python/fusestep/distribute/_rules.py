"""Private: the one table that says what each read and write of a distributed variable does."""

import enum
from typing import TYPE_CHECKING

from .._variables.enums import VariableAggregation
from .._variables.writes import Write

if TYPE_CHECKING:
    from ._variables import DistributedVariable


class Rule(enum.Enum):
    OWN = enum.auto()  # the replica's own copy; across replicas, the first
    JOIN = enum.auto()  # aggregates the replicas' arguments for a write to all, or the copies for a read
    EVERY = enum.auto()  # the same write to every copy
    SPLIT = enum.auto()  # every copy gets its share of the value
    REFUSED = enum.auto()  # NotImplementedError
    INVALID = enum.auto()  # ValueError


class Rows(enum.Enum):
    """What a variable's class selects."""

    ON_WRITE = "mirrored"
    ON_READ = "synchronized on read"
    TPU_MIRRORED = "mirrored under a TPUStrategy without use_var_policy"
    TPU_ON_WRITE = "mirrored under a TPUStrategy"


OWN, JOIN, EVERY, SPLIT, REFUSED, INVALID = Rule
ON_WRITE, ON_READ, TPU_MIRRORED, TPU_ON_WRITE = Rows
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
    (rows, context, aggregation, operation): rule
    for rows, context, aggregations, rules in _TABLE
    for aggregation in aggregations
    for operations, rule in zip(_COLUMNS, rules, strict=True)
    for operation in operations
}


def _operation(write: Write | None) -> str:
    if write is None:
        return "read"
    if write.coordinates is not None:
        return f"scatter_{write.op}"
    return "assign" if write.op == "update" else f"assign_{write.op}"


def rule_for(variable: "DistributedVariable", context: bool, write: Write | None = None) -> Rule:
    """For a write, or else a read. It raises if the table forbids that."""
    rows, operation = variable._rows, _operation(write)
    rule = _CELLS[rows, context, variable.aggregation, operation]
    if rule is REFUSED or rule is INVALID:
        raise (NotImplementedError if rule is REFUSED else ValueError)(
            f"{variable._label} is {rows.value}, with the aggregation {str(variable.aggregation)!r}, which "
            f"allows no {operation} {'inside' if context == REPLICA else 'outside'} run()"
        )
    return rule
