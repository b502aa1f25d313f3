"""Private: arguments that are one value, an iterable, a dict or a tree, and how their entries line up."""

import collections
import itertools
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np

from .sparse import is_sparse
from .trees import Branch, branch_of, is_branch, values_by_key


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) or hasattr(value, "__dlpack__")


def _is_collection(value: object) -> bool:
    # A variable iterates over copies of its rows, and writing to those in place would do nothing.
    is_one_thing = is_array(value) or isinstance(value, str | bytes) or hasattr(value, "read_value")
    return isinstance(value, Iterable) and not is_one_thing and not is_sparse(value)


def is_one_value(value: object) -> bool:
    """Whether a hyper-parameter is for all tensors. An array with an axis is one number for each."""
    if isinstance(value, numbers.Number):
        return True
    shape = getattr(value, "shape", None)
    return not _is_collection(value) if shape is None else not tuple(shape)


class Structure(NamedTuple):
    """The form of the argument `name`, which the other arguments of a call follow.

    `keys` are a flat dict's, or the names of a tree's leaves. `ways` then says how to write the way to each.
    """

    name: str
    length: int
    keys: tuple[str, ...] | None = None
    single: bool = False
    tree: Branch | None = None
    ways: tuple[str, ...] = ()

    def label(self, name: str, index: int) -> str:
        """How a user would write this entry of the argument `name`."""
        if self.tree is not None:
            return name + self.ways[index]
        return name if self.single else f"{name}[{index if self.keys is None else self.keys[index]!r}]"

    def entry_names(self) -> Sequence[str]:
        return [str(index) for index in range(self.length)] if self.keys is None else self.keys

    def pack(self, entries: Sequence[Any]) -> Any:
        if self.tree is not None:
            return self.tree.pack(iter(entries))
        if self.single:
            return entries[0]
        return list(entries) if self.keys is None else dict(zip(self.keys, entries, strict=True))

    def match(self, name: str, value: Any, *, spreads: bool = False) -> tuple[Any, ...]:
        """The entries of `value`, in this structure's order. `spreads` is as in `Branch.leaves`."""
        if self.tree is not None:
            if _is_collection(value) and not is_branch(value):
                value = _entries(name, value, len(self.tree.keys) + 1)
            return tuple(self.tree.leaves(name, value, self.name, spreads))
        if self.keys is not None:
            return values_by_key(name, value, self.keys, self.name)
        if isinstance(value, Mapping) and is_branch(value):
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


class NamedRows(Structure):
    """A front end's own list of tensors. Its `keys` only name them in errors, and values come as tuples."""

    def match(self, name: str, value: Any, *, spreads: bool = False) -> tuple[Any, ...]:
        return tuple(value)

    def pack(self, entries: Sequence[Any]) -> Any:
        return list(entries)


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


def _is_nested(entries: Iterable[Any]) -> bool:
    # One entry of each type is enough, and is quick to find among many.
    entries = tuple(entries)
    return any(map(is_branch, dict(zip(map(type, entries), entries, strict=True)).values()))


def _flatten_tree(name: str, value: Any) -> tuple[Structure, tuple[Any, ...]]:
    leaves: list[Any] = []
    tree = branch_of(name, value, leaves)
    keys, ways = tuple(zip(*tree.paths(), strict=True)) or ((), ())
    if len(set(keys)) < len(keys):
        key = collections.Counter(keys).most_common(1)[0][0]
        first, second, *_ = (name + way for its, way in zip(keys, ways, strict=True) if its == key)
        raise ValueError(f"{first} and {second} would both be saved under the name {key!r}; rename one")
    return Structure(name, len(leaves), keys, tree=tree, ways=ways), tuple(leaves)


def flatten(name: str, value: Any) -> tuple[Structure, tuple[Any, ...]]:
    if isinstance(value, Mapping) and is_branch(value):
        if _is_nested(value.values()):
            return _flatten_tree(name, value)
        for key in value:
            if not isinstance(key, str):
                raise TypeError(f"{name} must have string keys, not {key!r}")
        keys = tuple(sorted(value))
        return Structure(name, len(keys), keys), tuple(map(value.__getitem__, keys))
    if not _is_collection(value):
        return Structure(name, 1, single=True), (value,)
    entries = _entries(name, value)
    refuse_used_up(name, value, entries)
    if _is_nested(entries):
        return _flatten_tree(name, value if isinstance(value, tuple) else list(entries))
    return Structure(name, len(entries)), entries
