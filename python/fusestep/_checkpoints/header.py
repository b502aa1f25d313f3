"""Private: the header of a safetensors file. A ValueError says what is wrong with one.

The safetensors library is not used. It maps files, so one that shrinks kills the process; it aborts when
memory runs out; and it needs all the tensors in C order at once.
"""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

# A file starts with its header's length, in this many bytes, little-endian.
LENGTH_BYTES = 8
# The safetensors library reads no longer header.
MAX_BYTES = 100_000_000
_MAX_AXES = 64
_METADATA = "__metadata__"

DTYPES: dict[str, np.dtype[Any]] = {"BOOL": np.dtype(bool)} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}")
    for kind, sizes in (("f", (2, 4, 8)), ("i", (1, 2, 4, 8)), ("u", (1, 2, 4, 8)))
    for size in sizes
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Extent(NamedTuple):
    """An entry's form, and where its bytes start, counted from the end of the header."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    start: int

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape) * self.dtype.itemsize


def longest_for(names: Iterable[str]) -> int:
    """More bytes than the header for parameters of these names can need, whatever their shapes."""
    return min(2**20 + sum(4096 + 64 * len(name) for name in names), MAX_BYTES)


def malformed(detail: str) -> ValueError:
    return ValueError(f"it is truncated, or not a safetensors file ({detail})")


def encode(metadata: Mapping[str, str], extents: Mapping[str, Extent]) -> bytes:
    """The length and the header, padded so that the data after it are aligned."""
    fields: dict[str, Any] = {_METADATA: metadata}
    for key, extent in extents.items():
        if len(extent.shape) > _MAX_AXES:
            raise ValueError(f"its {key!r} would have more than {_MAX_AXES} axes")
        fields[key] = {
            "dtype": _DTYPE_NAMES[extent.dtype],
            "shape": extent.shape,
            "data_offsets": (extent.start, extent.end),
        }
    try:
        text = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()
    except UnicodeEncodeError:
        raise ValueError("a name holds a lone surrogate, which UTF-8 cannot store") from None
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_BYTES:
        raise ValueError(f"its header would take {len(text):,} bytes, and the limit is {MAX_BYTES:,}")
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def _is_text(value: object) -> bool:
    """JSON can spell a lone surrogate, which is no text."""
    return isinstance(value, str) and value.encode(errors="replace").decode() == value


def _are_sizes(values: object) -> bool:
    return isinstance(values, list) and all(type(value) is int and 0 <= value < 2**63 for value in values)


def decode(text: bytes) -> tuple[dict[str, str], dict[str, Any]]:
    """The metadata, and the fields for `find_extents`."""
    try:
        fields = json.loads(text.decode())
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
        raise malformed("its header is not JSON") from None
    metadata = fields.pop(_METADATA, {}) if isinstance(fields, dict) else None
    if not isinstance(metadata, dict) or not all(map(_is_text, [*fields, *metadata, *metadata.values()])):
        raise malformed("its header does not list entries and text metadata")
    return metadata, fields


def _extent(key: str, field: Any, dtypes: frozenset[str]) -> Extent:
    match field:
        case {"dtype": str(dtype), "shape": shape, "data_offsets": [start, end], **unknown} if (
            not unknown and _are_sizes(shape) and len(shape) <= _MAX_AXES and _are_sizes([start, end])
        ):
            if dtype not in dtypes:
                raise ValueError(f"its {key!r} has the dtype {dtype!r}, which no entry may")
            if (extent := Extent(DTYPES[dtype], tuple(shape), start)).end == end:
                return extent
    raise malformed(f"its {key!r} has an impossible shape or place")


def find_extents(fields: Mapping[str, Any], dtypes: frozenset[str], data_bytes: int) -> dict[str, Extent]:
    """The entries must have one of `dtypes`, and fill the file's data with no gap or overlap."""
    extents = {key: _extent(key, field, dtypes) for key, field in fields.items()}
    filled = 0
    for start, end in sorted((extent.start, extent.end) for extent in extents.values()):
        if start != filled:
            raise malformed("its entries overlap, or leave a gap")
        filled = end
    if filled != data_bytes:
        raise malformed(f"its entries take {filled:,} bytes, and it has {data_bytes:,}")
    return extents
