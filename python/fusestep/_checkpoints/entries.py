"""Private: the entries of a saved state, as both optimizers read them. A ValueError says what is wrong."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._arrays.numpy_arrays import is_masked
from ..kernels.tables import Array


class Format(NamedTuple):
    """Whose checkpoint a file is, the version to write, and the dtypes that its entries may have."""

    name: str
    version: int
    # As safetensors names them.
    dtypes: frozenset[str]

    def check_version(self, version: int) -> None:
        if version > self.version:
            raise ValueError(
                f"it has format version {version}, newer than this fusestep's {self.version}; "
                "upgrade fusestep"
            )
        if version < 1:
            raise ValueError(f"it has format version {version}, which never existed")


class Unread(NamedTuple):
    """An entry still in its file. Its size is only the header's claim, so it is read once that fits."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    read: Callable[[], Array]


def _find(entries: Mapping[str, Any], key: str) -> Unread:
    entry = entries[key]
    if isinstance(entry, Unread):
        return entry
    if is_masked(entry):
        raise ValueError(f"its {key!r} is a masked array, whose mask would be ignored")
    try:
        array = np.asarray(entry)
    except (TypeError, ValueError, RuntimeError) as error:  # PyTorch raises the last
        raise ValueError(f"its {key!r} is not an array ({error})") from None
    return Unread(array.dtype, array.shape, lambda: array)


def read_array(entries: Mapping[str, Any], key: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    entry = _find(entries, key)
    if entry.shape != shape or entry.dtype != dtype:
        raise ValueError(
            f"its {key!r} is {entry.dtype} of shape {entry.shape}, but must be {dtype} of shape {shape}"
        )
    return entry.read()


def read_rising_indices(entries: Mapping[str, Any], key: str, limit: int) -> Array:
    """An int64 vector of distinct indices below `limit`, in order."""
    entry = _find(entries, key)
    if entry.dtype == np.int64 and len(entry.shape) == 1 and entry.shape[0] <= limit:
        indices = entry.read()
        if np.all(indices[1:] > indices[:-1]) and np.all((indices >= 0) & (indices < limit)):
            return indices
    raise ValueError(f"its {key!r} must be a vector of int64 indices that rise, from 0 to {limit - 1}")


def read_count(entries: Mapping[str, Any], key: str, limit: int = 2**63 - 1) -> int:
    """By default, one that an int64 can count on from."""
    entry = _find(entries, key)
    if entry.shape != () or entry.dtype.kind not in "iu" or not 0 <= (count := int(entry.read())) < limit:
        raise ValueError(f"its {key!r} is not a count")
    return count
