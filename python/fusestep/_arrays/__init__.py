"""Private: turns arrays into descriptors. Only this package knows what kinds of array there are."""

from .columns import (
    Column,
    blank_column,
    device_of,
    read,
    read_entries,
    read_one,
    read_optional,
    read_present,
)
from .dtypes import float_dtype_code

__all__ = [
    "Column",
    "blank_column",
    "device_of",
    "float_dtype_code",
    "read",
    "read_entries",
    "read_one",
    "read_optional",
    "read_present",
]
