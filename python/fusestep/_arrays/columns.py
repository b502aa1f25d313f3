"""Private: one tensor argument of a call, read into the descriptors that the C library takes."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..kernels.devices import Device
from ..kernels.tables import ABSENT, TENSOR, Descriptor, Tensors
from . import cupy_arrays, dlpack, numpy_arrays, reader, torch_tensors
from .errors import missing, mixed_devices
from .sparse import is_sparse
from .structure import Structure, flatten
from .torch_device import TorchDevice

MAX_AXES = 64
# A row's descriptor, and the room for its shape and strides, in descriptors.
_RECORDS_A_ROW = 1 - (-16 * reader.ROOM_FOR_AXES // TENSOR.itemsize)


@dataclass(slots=True, eq=False)
class Column:
    """One tensor argument. The native reader sets `arrays`, `dtypes` and `from_torch`."""

    name: str
    structure: Structure
    tensors: Tensors
    # What the native reader needs: see column_memory in csrc/hosts/python/reader.c.
    memory: tuple[int, int, int, bool, bool]
    arrays: tuple[Any, ...] = ()
    # The bits 1 << dtype of the rows, with that of ABSENT if an entry is None.
    dtypes: int = 1 << ABSENT
    # How many of the arrays are PyTorch's, whose version counters a write must advance.
    from_torch: int = 0
    # Tensors that wrap the arrays, row for row, and have version counters of their own.
    wrappers: tuple[Any, ...] = ()
    # False for an optimizer's own state, which no autograd graph can have saved.
    has_versions: bool = True
    # DLPack capsules and the like, which keep the arrays' memory alive.
    exports: list[object] = field(default_factory=list)

    def label(self, index: int) -> str:
        return self.structure.label(self.name, index)

    def descriptor(self, row: int) -> Descriptor:
        """The descriptor of a row that must have an array."""
        if (descriptor := self.tensors[row]) is None:
            raise missing(self.label(row))
        return descriptor

    def shape(self, row: int) -> tuple[int, ...] | None:
        """The row's shape. Getting its whole descriptor takes several times as long."""
        tensor = self.tensors.pointer[row]
        return None if tensor.dtype == ABSENT else tuple(tensor.shape[0 : tensor.ndim])

    def present_rows(self) -> list[int] | None:
        """A mask of the rows that have an array, or None if all do."""
        return self.tensors.rows["dtype"].tolist() if self.dtypes & 1 << ABSENT else None

    def versioned(self, rows: list[int] | None = None) -> Sequence[Any]:
        """The PyTorch tensors that a write to the rows in the mask `rows`, or to all, changes."""
        if not self.from_torch:
            return ()
        arrays = self.arrays + self.wrappers
        if rows is not None:
            arrays = tuple(itertools.compress(arrays, rows * 2 if self.wrappers else rows))
        return arrays if self.from_torch == len(self.arrays) else torch_tensors.tensors_among(arrays)

    def release(self) -> None:
        """Lets the arrays be freed. The descriptors stay, only to be compared with the next arrays."""
        self.arrays = ()
        self.exports.clear()

    def hold(self, arrays: tuple[Any, ...]) -> None:
        """Sets what the native reader would have, for `arrays` that the descriptors describe."""
        self.arrays, self.from_torch = arrays, len(torch_tensors.tensors_among(arrays))
        self.dtypes = sum(1 << dtype for dtype in set(self.tensors.rows["dtype"].tolist()))

    def differing_rows(self, arrays: tuple[Any, ...]) -> list[int]:
        """The rows that do not describe their entry of `arrays`. If there is none, the column holds those."""
        unsettled: list[int] = []
        reader.visit((self,), (arrays,), False, unsettled)
        differing = [row for row in unsettled if not self._describes(row, arrays[row])]
        if unsettled and not differing:
            self.hold(arrays)
        return differing

    def _describes(self, row: int, array: Any) -> bool:
        try:
            return _describe(array, "", []) == self.tensors[row] and device_of(array) == self.tensors.device
        except (TypeError, ValueError):
            return False


def device_of(value: object) -> Device | None:
    """The GPU of a PyTorch or CuPy array on CUDA, and None for any other value."""
    return torch_tensors.device_of(value) or cupy_arrays.device_of(value)


def _describe(array: Any, label: str, exports: list[object]) -> Descriptor:
    if isinstance(array, np.ndarray | np.generic):
        return numpy_arrays.describe(array, label, exports)
    if is_sparse(array):
        raise TypeError(f"{label} is sparse; only the gradients of a step, a norm or a sum may be")
    if torch_tensors.is_tensor(array):
        return torch_tensors.describe(array, label)
    if cupy_arrays.device_of(array):
        return cupy_arrays.describe(array, label)
    if hasattr(array, "__dlpack__"):
        return dlpack.describe(array, label, exports)
    hint = "; pass one array, or lists or dicts of them, such as dict(model.named_parameters())"
    is_collection = isinstance(array, tuple | list | dict | str)
    raise TypeError(
        f"{label} must be a NumPy, PyTorch or DLPack array, not {type(array).__name__}{hint * is_collection}"
    )


def blank_column(
    name: str, structure: Structure, device: Device | None = None, *, none_is_empty: bool = False
) -> Column:
    """A column with no arrays yet. With `none_is_empty`, None will be read as a tensor of no elements."""
    count = structure.length
    tensors = Tensors(np.zeros(_RECORDS_A_ROW * count, TENSOR)[:count], [], device)
    # The native reader knows no array that lies in CuPy's place.
    place = 0 if device is None else 1 + device.ordinal if isinstance(device, TorchDevice) else -1
    return Column(name, structure, tensors, (tensors.address, count, place, structure.single, none_is_empty))


def _read_in_python(column: Column, arrays: tuple[Any, ...], rows: list[int], first: int) -> None:
    """The array in row `first` gave the column its device."""
    found = {row: _describe(arrays[row], column.label(row), column.exports) for row in rows}
    for row, descriptor in found.items():
        if len(descriptor.shape) > MAX_AXES:
            raise ValueError(
                f"{column.label(row)} has {len(descriptor.shape)} axes, but at most {MAX_AXES} are supported"
            )
        # An empty array lies nowhere.
        if (device := device_of(arrays[row])) != column.tensors.device and 0 not in descriptor.shape:
            raise mixed_devices(column.label(row), device, column.label(first), column.tensors.device)
    column.tensors.fill(found)
    column.hold(arrays)


def read_entries(
    name: str, structure: Structure, arrays: tuple[Any, ...], *, none_is_empty: bool = False
) -> Column:
    """Reads `arrays`, of which any may be None."""
    reader.meet_new_libraries()

    def read_natively(device: Device | None) -> tuple[Column, list[int]]:
        column = blank_column(name, structure, device, none_is_empty=none_is_empty)
        unread: list[int] = []
        outcome = reader.visit((column,), (arrays,), True, unread)
        assert outcome != reader.GAVE_UP, "there is one entry for each row"
        return column, unread

    # A column is nearly always where its first array is, and is then read only once.
    first, device = 0, device_of(arrays[0]) if arrays else None
    column, unread = read_natively(device)
    if device is None and (first := next((row for row in unread if device_of(arrays[row])), 0)):
        column, unread = read_natively(device_of(arrays[first]))
    if unread:
        _read_in_python(column, arrays, unread, first)
    return column


def read(name: str, value: Any, like: Structure | None = None, *, none_is_empty: bool = False) -> Column:
    structure, arrays = flatten(name, value) if like is None else (like, like.match(name, value))
    return read_entries(name, structure, arrays, none_is_empty=none_is_empty)


def read_one(name: str, array: Any) -> Column:
    """Reads an argument that cannot be a collection."""
    return read_entries(name, Structure(name, 1, single=True), (array,))


def read_optional(name: str, value: Any, like: Structure) -> Column | None:
    return None if value is None else read(name, value, like)


def read_present(name: str, value: Any) -> Column:
    """Reads an argument with empty tensors in place of None, which keeps the others' positions."""
    return read(name, value, none_is_empty=True)
