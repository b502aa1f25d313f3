"""Private module: how the copies of a variable are kept together."""

import enum
from typing import TypeVar

E = TypeVar("E", bound=enum.StrEnum)


class VariableSynchronization(enum.StrEnum):
    """When a distributed variable's copies are combined. Each member equals its lower-case name."""

    __module__ = "fusestep"  # what pickles name, so that this file may move
    AUTO = enum.auto()
    NONE = enum.auto()
    ON_WRITE = enum.auto()
    ON_READ = enum.auto()


class VariableAggregation(enum.StrEnum):
    """How a distributed variable's copies are combined. Each member equals its lower-case name."""

    __module__ = "fusestep"  # what pickles name, so that this file may move
    NONE = enum.auto()
    SUM = enum.auto()
    MEAN = enum.auto()
    ONLY_FIRST_REPLICA = enum.auto()


def member(name: str, value: object, default: E) -> E:
    kind = type(default)
    if value is None:
        return default
    if isinstance(value, kind) or (type(value) is str and value in list(kind)):
        return kind(value)
    raise ValueError(f"{name} must be a {kind.__name__} or one of {list(map(str, kind))}, not {value!r}")
