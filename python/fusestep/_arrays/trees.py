"""Private: arguments that are nested dicts, lists, tuples and named tuples."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

MAX_DEPTH = 64


def is_branch(value: object) -> bool:
    """SciPy's DOK matrix is a dict, but has a shape, and so is a leaf."""
    return isinstance(value, list | tuple | Mapping) and not hasattr(type(value), "shape")


def _some(keys: Iterable[object]) -> str:
    shown = sorted(map(repr, keys))
    return ", ".join(shown[:3]) + (f" and {len(shown) - 3} more" if len(shown) > 3 else "")


def describe_key_mismatch(expected: Iterable[object], found: Iterable[object]) -> str:
    missing, extra = set(expected).difference(found), set(found).difference(expected)
    return " and ".join(
        f"{verb} {_some(keys)}" for verb, keys in (("lacks", missing), ("has the unknown", extra)) if keys
    )


def values_by_key(label: str, value: Any, keys: tuple[Any, ...], like: str) -> tuple[Any, ...]:
    """The values of a dict that must have the same keys as the argument `like`."""
    if not isinstance(value, Mapping):
        raise TypeError(f"{label} must be a dict, as {like} is, not {type(value).__name__}")
    if len(value) != len(keys) or not all(map(value.__contains__, keys)):
        raise ValueError(f"{label} must have the keys of {like}, but {describe_key_mismatch(keys, value)}")
    return tuple(map(value.__getitem__, keys))


class Branch(NamedTuple):
    """One container. `kind` is dict, list, tuple or a named tuple's class. A child of None is a leaf."""

    kind: type
    keys: tuple[Hashable, ...]
    children: tuple["Branch | None", ...]

    def _step_to(self, key: Hashable) -> str:
        return f"[{key!r}]" if self.kind in (dict, list, tuple) else f".{key}"

    def paths(self) -> Iterator[tuple[str, str]]:
        """For each leaf, its name in a checkpoint, and how a user would write the way to it."""
        for key, child in zip(self.keys, self.children, strict=True):
            if child is None:
                yield str(key), self._step_to(key)
            else:
                yield from ((f"{key}.{name}", self._step_to(key) + way) for name, way in child.paths())

    def pack(self, leaves: Iterator[Any]) -> Any:
        values = [next(leaves) if child is None else child.pack(leaves) for child in self.children]
        if self.kind is dict:
            return dict(zip(self.keys, values, strict=True))
        return self.kind(values) if self.kind in (list, tuple) else self.kind(*values)

    def _values(self, label: str, value: Any, like: str) -> tuple[Any, ...]:
        if self.kind is dict:
            return values_by_key(label, value, self.keys, like)
        if not isinstance(value, list | tuple):
            raise TypeError(f"{label} must be a list or a tuple, as {like} is, not {type(value).__name__}")
        if len(value) != len(self.keys):
            raise ValueError(f"{label} has {len(value)} entries, but {like} has {len(self.keys)}")
        if self.kind not in (list, tuple) and getattr(value, "_fields", self.keys) != self.keys:
            raise ValueError(f"{label} has the fields {value._fields}, but {like} has {self.keys}")  # type: ignore[union-attr]
        return tuple(value)

    def leaves(self, label: str, value: Any, like: str, spreads: bool) -> Iterator[Any]:
        """None stands for every leaf under it. With `spreads`, so does any other value but a container."""
        for key, child, entry in zip(self.keys, self.children, self._values(label, value, like), strict=True):
            if child is None:
                yield entry
            elif entry is None or (spreads and not is_branch(entry)):
                yield from (entry for _ in child.paths())
            else:
                step = self._step_to(key)
                yield from child.leaves(label + step, entry, like + step, spreads)


def branch_of(name: str, value: Any, leaves: list[Any], depth: int = 1) -> Branch:
    """Appends the leaves of `value` to `leaves`, with a dict's in the order of their keys."""
    if depth > MAX_DEPTH:
        raise ValueError(f"{name} is nested more than {MAX_DEPTH} deep (does it contain itself?)")
    keys: tuple[Any, ...]
    if isinstance(value, Mapping):
        if odd := [key for key in value if not isinstance(key, str) and type(key) is not int]:
            raise TypeError(f"the dicts in {name} must have string or integer keys, not {odd[0]!r}")
        kind: type = dict
        keys = tuple(sorted(value, key=lambda key: (isinstance(key, str), key)))
        value = [value[key] for key in keys]
    elif hasattr(value, "_fields"):
        kind, keys = type(value), value._fields
    else:
        kind, keys = tuple if isinstance(value, tuple) else list, tuple(range(len(value)))
    children: list[Branch | None] = []
    for entry in value:
        if is_branch(entry):
            children.append(branch_of(name, entry, leaves, depth + 1))
        else:
            children.append(None)
            leaves.append(entry)
    return Branch(kind, keys, tuple(children))
