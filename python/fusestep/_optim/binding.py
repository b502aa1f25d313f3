"""Private: an optimizer's hold on its parameters."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import _arrays
from .._arrays.errors import read_only
from .._arrays.reader import UNCHANGED, visit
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


def _is_part_of_more(array: Any) -> bool:
    base = array.base
    while isinstance(base, np.ndarray) and base.nbytes <= array.nbytes:
        base = base.base
    return isinstance(base, np.ndarray)


class Binding:
    """Keeps the parameters alive, and looks at them afresh for each use, so that no pointer is ever stale."""

    def __init__(self, params: Any) -> None:
        self.structure, arrays = flatten("params", params)
        if not arrays:
            raise ValueError("params is empty")
        self._container = self.structure.pack(arrays) if isinstance(params, Iterator) else params
        self._expected = self.structure._replace(name="the optimizer")
        self.column = _arrays.read_entries("params", self.structure, arrays)
        self.device = self.column.tensors.device
        self.descriptors = list(map(self.column.descriptor, range(len(arrays))))

    def refuse_read_only(self) -> None:
        for index, descriptor in enumerate(self.descriptors):
            if descriptor.read_only:
                raise read_only(self.column.label(index))

    def current(self) -> _arrays.Column:
        """Returns the bound column, or a new one after a harmless change. Any other change raises."""
        bound = self.column
        if bound.structure.keys is None and visit((bound,), (self._container,), False, None) == UNCHANGED:
            return bound
        advice = "since the optimizer was made; change parameters in place, or make a new optimizer"
        try:
            arrays = self._expected.match("params", self._container)
            if not bound.differing_rows(arrays):
                return bound
            column = _arrays.read_entries("params", self.structure, arrays)
        except (TypeError, ValueError) as error:
            raise ValueError(f"params changed {advice} ({error})") from error
        for index, before in enumerate(self.descriptors):
            if (now := column.tensors[index]) != before and (change := _what_changed(before, now)):
                raise ValueError(f"{column.label(index)} {change} {advice}")
        return column

    def to_pickle(self) -> Any:
        """The caller's own container where that can be pickled, so that a copy of both stays linked."""
        column = self.current()
        for index, array in enumerate(column.arrays):
            if not isinstance(array, np.ndarray):
                raise TypeError(
                    f"{column.label(index)} is a {type(array).__name__}, and only an optimizer over NumPy "
                    "arrays can be pickled or copied; use state_dict() or save()"
                )
            if _is_part_of_more(array):
                raise TypeError(
                    f"{column.label(index)} is a view of a larger array, which its copy would no longer "
                    "update, so the optimizer cannot be pickled or copied; use state_dict() or save()"
                )
        is_ordinary = isinstance(self._container, list | tuple | dict | np.ndarray)
        return self._container if is_ordinary else self.structure.pack(column.arrays)
