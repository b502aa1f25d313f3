"""Private: an optimizer's hold on its parameters."""

import operator
from collections.abc import Iterator
from typing import Any

from .. import _arrays
from .._arrays.errors import read_only
from .._arrays.structure import flatten
from ..kernels.tables import DTYPE_NAMES, Descriptor


def _what_changed(before: Descriptor, now: Descriptor | None) -> str | None:
    if now is None:
        return "was replaced by None"
    if now.dtype != before.dtype:
        return f"changed dtype from {DTYPE_NAMES[before.dtype]} to {DTYPE_NAMES[now.dtype]}"
    if now.shape != before.shape:
        return f"changed shape from {before.shape} to {now.shape}"
    if 0 in now.shape:
        return None
    if now.address != before.address:
        return "was replaced, moved or freed"
    # The stride of an axis of length one means nothing.
    if any(n > 1 and a != b for n, a, b in zip(now.shape, now.strides, before.strides, strict=True)):
        return "changed its strides"
    return None


class Binding:
    """Keeps the parameters alive, and looks at them afresh for each use, so that no pointer is ever stale."""

    def __init__(self, params: Any) -> None:
        self.structure, arrays = flatten("params", params)
        if not arrays:
            raise ValueError("params is empty")
        self._container = arrays if isinstance(params, Iterator) else params
        self._expected = self.structure._replace(name="the optimizer")
        self._bound = _arrays.read_entries("params", self.structure, arrays)
        self.device = self._bound.tensors.device
        self.descriptors: list[Descriptor] = []
        for index in range(len(arrays)):
            if (descriptor := self._bound.tensors[index]) is None:
                raise TypeError(f"{self._bound.label(index)} must be an array, not None")
            if descriptor.read_only:
                raise read_only(self._bound.label(index))
            self.descriptors.append(descriptor)

    def current(self) -> _arrays.Column:
        advice = "since the optimizer was made; change parameters in place, or make a new optimizer"
        try:
            arrays = self._expected.match("params", self._container)
            # Another object over the same memory is harmless, but may have a version counter of its own.
            if self._bound.describes(arrays) and all(map(operator.is_, arrays, self._bound.arrays)):
                return self._bound
            column = _arrays.read_entries("params", self.structure, arrays)
        except (TypeError, ValueError) as error:
            raise ValueError(f"params changed {advice} ({error})") from error
        for index, before in enumerate(self.descriptors):
            if (now := column.tensors[index]) != before and (change := _what_changed(before, now)):
                raise ValueError(f"{column.label(index)} {change} {advice}")
        return column
