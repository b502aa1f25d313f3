"""Private: the reader for any other DLPack producer. np.from_dlpack would refuse bfloat16."""

import ctypes
import functools
import itertools
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..kernels.tables import DTYPE_CODES, Descriptor
from .errors import unsupported_device, unsupported_dtype

_HOST_DEVICES = {1, 3, 11}  # plain, and pinned for CUDA or ROCm
_DEVICE_NAMES = {2: "cuda", 8: "metal", 10: "rocm", 13: "cuda"}
_KIND_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_READ_ONLY, _COPIED = 1, 2
# The arrays of these libraries must never change, which a capsule before DLPack 1.0 has no way to say.
_IMMUTABLE_LIBRARIES = ("jax", "jaxlib", "tensorflow", "pyarrow")

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("kind", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _LegacyTensor(ctypes.Structure):
    _fields_ = (("tensor", _Tensor), ("manager", ctypes.c_void_p), ("deleter", ctypes.c_void_p))


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def _check_device(label: str, device_type: int, device_id: int) -> None:
    if device_type not in _HOST_DEVICES:
        raise unsupported_device(
            label, f"{_DEVICE_NAMES.get(device_type, f'DLPack device {device_type}')}:{device_id}"
        )


def _export(array: Any) -> tuple[object, bool]:
    """A capsule, and whether it holds a copy. Without `copy=False` a producer may copy and not say so."""
    try:
        return array.__dlpack__(max_version=(1, 0), copy=False), False
    except BufferError:
        return array.__dlpack__(max_version=(1, 0)), True
    except TypeError:
        try:
            return array.__dlpack__(max_version=(1, 0)), False
        except TypeError:
            return array.__dlpack__(), False


@functools.cache
def _frees_immutable_memory(deleter: int | None) -> bool:
    """A capsule's deleter lies in the library that owns the memory, whatever object passed the capsule on."""
    found = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with the file's path
    if not ctypes.CDLL(None).dladdr(ctypes.c_void_p(deleter), found):
        return False
    folders = (getattr(sys.modules.get(name), "__path__", ()) for name in _IMMUTABLE_LIBRARIES)
    library = Path(os.fsdecode(found[0] or b"")).resolve()
    return any(library.is_relative_to(Path(folder).resolve()) for folder in itertools.chain(*folders))


def _ask(label: str, question: Callable[[], Any]) -> Any:
    try:
        return question()
    except Exception as error:
        raise ValueError(f"{label} cannot be exported through DLPack (was it deleted?): {error}") from error


def describe(array: Any, label: str, owners: list[object]) -> Descriptor:
    device = _ask(label, getattr(array, "__dlpack_device__", lambda: (1, 0)))
    _check_device(label, *map(int, device))
    capsule, copied = _ask(label, lambda: _export(array))
    # A capsule that nobody consumes frees its export when it dies.
    owners.append(capsule)

    name = _capsule_name(capsule) if type(capsule).__name__ == "PyCapsule" else None
    kind = {b"dltensor": _LegacyTensor, b"dltensor_versioned": _VersionedTensor}.get(name or b"")
    export: Any = kind and kind.from_address(capsule_pointer(capsule, name))
    if export is None or getattr(export, "major", 1) != 1:
        raise TypeError(f"{label} did not export a DLPack 0.x or 1.x capsule")
    tensor, flags = export.tensor, getattr(export, "flags", 0)
    # A write to a copy would be lost.
    read_only = copied or bool(flags & (_READ_ONLY | _COPIED)) or _frees_immutable_memory(export.deleter)

    _check_device(label, tensor.device_type, tensor.device_id)
    dtype = f"{_KIND_NAMES.get(tensor.kind, 'other')}{tensor.bits}"
    if tensor.lanes != 1 or dtype not in DTYPE_CODES:
        raise unsupported_dtype(label, dtype)
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = (
        tensor.strides[: tensor.ndim]
        if tensor.strides
        else [math.prod(shape[axis + 1 :]) for axis in range(tensor.ndim)]
    )
    byte_strides = tuple(stride * tensor.bits // 8 for stride in strides)
    return Descriptor(DTYPE_CODES[dtype], tensor.data + tensor.byte_offset, shape, byte_strides, read_only)
