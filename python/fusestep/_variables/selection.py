"""Private: the patterns that say which variables get weight decay."""

import re
from collections.abc import Iterable
from typing import Any

from . import values


def patterns(name: str, value: Any) -> tuple[str, ...] | None:
    if value is None:
        return None
    is_many = isinstance(value, Iterable) and not isinstance(value, str)
    listed = tuple(values.as_list(name, value)) if is_many else (value,)
    for pattern in listed:
        if not isinstance(pattern, str):
            raise TypeError(f"{name} must hold strings, not {type(pattern).__name__}")
        if not pattern:
            raise ValueError(
                f"{name} holds an empty pattern, which would match every variable; pass an empty list to "
                'match none, or "." to match all'
            )
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"{pattern!r} in {name} is not a regular expression: {error}") from None
    return listed


def _finds(pattern: str, name: str) -> bool:
    """TensorFlow's names end in ":0", and ours do not, so a pattern with a colon is tried on both."""
    has_colon = ":" in re.sub(r"\(\?[-a-zA-Z]*:", "", pattern)  # a group's "(?:" is not one
    return bool(re.search(pattern, name) or (has_colon and re.search(pattern, f"{name}:0")))


def matches(listed: tuple[str, ...] | None, name: str) -> bool:
    return any(_finds(pattern, name) for pattern in listed or ())
