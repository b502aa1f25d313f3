"""Private: turns arrays into descriptors. Only this package knows what kinds of array there are."""

import contextlib
import itertools
from typing import Any, NamedTuple

import numpy as np

from ..kernels.devices import Device
from ..kernels.tables import DTYPE_CODES, FLOATS, Array, Descriptor, Tensors
from . import batch, cupy_arrays, dlpack, numpy_arrays, torch_tensors
from .errors import mixed_devices
from .structure import Structure, flatten


class Column(NamedTuple):
    """One tensor argument, read."""

    name: str
    structure: Structure
    tensors: Tensors
    arrays: tuple[Any, ...]
    # How many of them are PyTorch's, whose version counters a write must advance.
    from_torch: int
    # Tensors that wrap the arrays, row for row, and have version counters of their own.
    wrappers: tuple[Any, ...] = ()

    def label(self, index: int) -> str:
        return self.structure.label(self.name, index)

    def mark_written(self, rows: Array | None = None) -> None:
        """`rows` is a mask, where not all were written."""
        if not self.from_torch:
            return
        for arrays in filter(None, (self.arrays, self.wrappers)):
            written = arrays if rows is None else tuple(itertools.compress(arrays, rows.tolist()))
            # The batch passes over subclasses. Advancing the others twice does no harm.
            if batch.advance_versions(written) < min(self.from_torch, len(written)):
                torch_tensors.advance_versions(torch_tensors.tensors_among(written))

    def describes(self, arrays: tuple[Any, ...]) -> bool:
        """Whether reading `arrays` would give the same descriptors. Quicker than doing so."""
        unread = batch.recheck(arrays, self.tensors)
        try:
            return unread is not None and all(
                (None if arrays[row] is None else _describe(arrays[row], "", [])) == self.tensors[row]
                for row in unread
            )
        except (TypeError, ValueError):
            return False


def device_of(value: object) -> Device | None:
    """None for all but the CUDA arrays that can be used."""
    return torch_tensors.device_of(value) or cupy_arrays.device_of(value)


def _describe(array: Any, label: str, owners: list[object]) -> Descriptor:
    if isinstance(array, np.ndarray | np.generic):
        return numpy_arrays.describe(array, label, owners)
    if torch_tensors.is_tensor(array):
        return torch_tensors.describe(array, label)
    if cupy_arrays.device_of(array):
        return cupy_arrays.describe(array, label)
    if hasattr(array, "__dlpack__"):
        return dlpack.describe(array, label, owners)
    hint = "; pass one array, or a flat list or dict of them, such as dict(model.named_parameters())"
    nested = isinstance(array, tuple | list | dict | str)
    raise TypeError(
        f"{label} must be a NumPy, PyTorch or DLPack array, not {type(array).__name__}{hint * nested}"
    )


def read_entries(name: str, structure: Structure, arrays: tuple[Any, ...]) -> Column:
    """Reads `arrays`, of which any may be None."""
    # A column is nearly always where its first array is, and is then read only once.
    first, device = 0, device_of(arrays[0]) if arrays else None
    tensors, unread, from_torch = batch.read(arrays, device)
    if unread and device is None:
        first = next((i for i in unread if device_of(arrays[i])), 0)
        if first:
            tensors, unread, from_torch = batch.read(arrays, device_of(arrays[first]))
    if unread:
        found = {i: _describe(arrays[i], structure.label(name, i), tensors.owners) for i in unread}
        for i in unread:
            # An empty array lies nowhere.
            if (
                tensors.device is not None
                and (device := device_of(arrays[i])) != tensors.device
                and 0 not in found[i].shape
            ):
                raise mixed_devices(
                    structure.label(name, i), device, structure.label(name, first), tensors.device
                )
        tensors.fill(found)
        from_torch = len(torch_tensors.tensors_among(arrays))
    return Column(name, structure, tensors, arrays, from_torch)


def read(name: str, value: Any, like: Structure | None = None) -> Column:
    if like is None:
        return read_entries(name, *flatten(name, value))
    return read_entries(name, like, like.match(name, value))


def read_optional(name: str, value: Any, like: Structure) -> Column | None:
    return None if value is None else read(name, value, like)


def read_present(name: str, value: Any) -> Column:
    """Reads an argument with empty tensors in place of None, which keeps the others' positions."""
    structure, arrays = flatten(name, value)
    nothing = np.empty(0, np.float32)
    return read_entries(name, structure, tuple([nothing if array is None else array for array in arrays]))


def float_dtype_code(dtype: Any) -> int:
    """Understands NumPy's and PyTorch's dtypes, and their names."""
    name = dtype
    if torch_tensors.is_dtype(dtype):
        name = str(dtype).removeprefix("torch.")
    # NumPy would take None for float64, and knows the name bfloat16 only once ml_dtypes is loaded.
    elif dtype is not None and not (isinstance(dtype, str) and dtype in DTYPE_CODES):
        with contextlib.suppress(TypeError, ValueError, SyntaxError):
            name = np.dtype(dtype).name if np.dtype(dtype).isnative else None
    if not isinstance(name, str) or DTYPE_CODES.get(name) not in FLOATS:
        raise TypeError(f"dtype must be float32, float64, float16 or bfloat16, not {dtype!r}")
    return DTYPE_CODES[name]
