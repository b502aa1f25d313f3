"""Private: which variables get weight decay."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple


def patterns(name: str, value: Any) -> tuple[str, ...] | None:
    if value is None:
        return None
    listed = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    for pattern in listed:
        if not isinstance(pattern, str):
            raise TypeError(f"{name} must hold strings, not {type(pattern).__name__}")
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"{pattern!r} in {name} is not a regular expression: {error}") from None
    return listed


def _matches(listed: tuple[str, ...] | None, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in listed or ())


class Selection(NamedTuple):
    """An include match selects, then an exclude match rejects, and whatever is left is selected."""

    weight_decay_rate: float
    include_in_weight_decay: tuple[str, ...] | None
    exclude_from_weight_decay: tuple[str, ...] | None

    def rate_for(self, name: str) -> float:
        rejected = _matches(self.exclude_from_weight_decay, name)
        return (
            0.0 if rejected and not _matches(self.include_in_weight_decay, name) else self.weight_decay_rate
        )

    def unmatched(self, names: list[str]) -> list[str]:
        """The lists and patterns that should have an effect but match none of `names`, in words."""

        def finds_any(listed: tuple[str, ...], suffix: str = "") -> bool:
            return any(_matches(listed, name + suffix) for name in names)

        found = []
        for field, listed in zip(self._fields[1:], self[1:], strict=True):
            if not (self.weight_decay_rate and listed):
                continue
            if not finds_any(listed):
                found.append(f"{field}={list(listed)}")
            elif ported := [p for p in listed if finds_any((p,), ":0") and not finds_any((p,))]:
                found.append(f"{ported} in {field}, as names have no ':0' here")
        return found

    def config(self) -> dict[str, Any]:
        return {key: list(x) if isinstance(x, tuple) else x for key, x in self._asdict().items()}
