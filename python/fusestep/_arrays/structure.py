"""Private: arguments that are one value, an iterable or a flat dict, and how their entries line up."""

import itertools
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) or hasattr(value, "__dlpack__")


def _is_collection(value: object) -> bool:
    # A variable iterates over copies of its rows, and writing to those in place would do nothing.
    is_one_thing = is_array(value) or isinstance(value, str | bytes) or hasattr(value, "read_value")
    return isinstance(value, Iterable) and not is_one_thing


def is_one_value(value: object) -> bool:
    """Whether a hyper-parameter is for all tensors. An array with an axis is one number for each."""
    return isinstance(value, numbers.Number) or not (_is_collection(value) or getattr(value, "ndim", 0) > 0)


def _some(keys: Iterable[object]) -> str:
    shown = sorted(map(repr, keys))
    return ", ".join(shown[:3]) + (f" and {len(shown) - 3} more" if len(shown) > 3 else "")


def describe_key_mismatch(expected: Iterable[object], found: Iterable[object]) -> str:
    missing, extra = set(expected).difference(found), set(found).difference(expected)
    return " and ".join(
        f"{verb} {_some(keys)}" for verb, keys in (("lacks", missing), ("has the unknown", extra)) if keys
    )


class Structure(NamedTuple):
    """The form of the argument `name`, which the other arguments of a call follow."""

    name: str
    length: int
    keys: tuple[str, ...] | None = None
    single: bool = False

    def label(self, name: str, index: int) -> str:
        """How a user would write this entry of the argument `name`."""
        if self.single:
            return name
        return f"{name}[{index if self.keys is None else self.keys[index]!r}]"

    def entry_names(self) -> Sequence[str]:
        return [str(index) for index in range(self.length)] if self.keys is None else self.keys

    def pack(self, entries: Sequence[Any]) -> Any:
        if self.single:
            return entries[0]
        return list(entries) if self.keys is None else dict(zip(self.keys, entries, strict=True))

    def match(self, name: str, value: Any) -> tuple[Any, ...]:
        """The entries of `value`, in this structure's order."""
        if self.keys is not None:
            if not isinstance(value, Mapping):
                raise TypeError(f"{name} must be a dict, as {self.name} is, not {type(value).__name__}")
            if len(value) != self.length or not all(map(value.__contains__, self.keys)):
                raise ValueError(
                    f"{name} must have the keys of {self.name}, but {describe_key_mismatch(self.keys, value)}"
                )
            return tuple(map(value.__getitem__, self.keys))
        if isinstance(value, Mapping):
            raise TypeError(f"{name} is a dict, but {self.name} is not")
        if value is None and not self.single:
            raise TypeError(f"{name} must have an entry for each of {self.name}, not be None")
        # One entry too many is enough to refuse an endless iterator.
        limit = None if isinstance(value, Sized) else self.length + 1
        entries = _entries(name, value, limit)
        if len(entries) != self.length:
            refuse_used_up(name, value, entries)
            count = f"more than {self.length}" if len(entries) == limit else len(entries)
            raise ValueError(f"{name} has {count} entries, but {self.name} has {self.length}")
        return entries


def refuse_used_up(name: str, value: object, entries: Sized) -> None:
    """An iterator that gave no `entries` was most likely read before, and the call would do nothing."""
    if not entries and isinstance(value, Iterator):
        raise ValueError(f"{name} is an empty iterator (has it been used up?); pass a list")


def _entries(name: str, value: Any, limit: int | None = None) -> tuple[Any, ...]:
    if type(value) is list or type(value) is tuple:
        return tuple(value)
    # The views of a dict count as sets, but have its order.
    if isinstance(value, set | frozenset):
        raise TypeError(f"{name} is a set, which has no order; use a list or a dict")
    return tuple(itertools.islice(value, limit)) if _is_collection(value) else (value,)


def flatten(name: str, value: Any) -> tuple[Structure, tuple[Any, ...]]:
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str):
                raise TypeError(f"{name} must have string keys, not {key!r}")
        keys = tuple(sorted(value))
        return Structure(name, len(keys), keys), tuple(map(value.__getitem__, keys))
    entries = _entries(name, value)
    refuse_used_up(name, value, entries)
    return Structure(name, len(entries), single=not _is_collection(value)), entries
