"""Private: finds the functions in PyTorch's libraries that the batch reader calls."""

import ctypes
import functools
from typing import Any

from ..kernels.tables import DTYPE_NAMES

_ACCESSORS = (
    "layout",
    "device_type",
    "device_index",
    "dtype",
    "dim",
    "sizes",
    "strides",
    "data_ptr",
    "storage_offset",
    "storage_size",
)
# The stable C functions do not reach the negative bit or the version counter. These take a const at::Tensor&.
_CPP_FUNCTIONS = {
    "is_neg": "_ZN2at6native6is_negERKNS_6TensorE",
    "version_counter": "_ZN5torch8autograd4impl15version_counterERKN2at6TensorE",
    "bump_version": "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE",
}
_SYMBOLS = {name: f"aoti_torch_get_{name}" for name in _ACCESSORS} | _CPP_FUNCTIONS


class TorchApi(ctypes.Structure):
    _fields_ = (
        ("types", ctypes.c_void_p * 2),
        ("handle_offset", ctypes.c_size_t),
        *((name, ctypes.c_void_p) for name in _SYMBOLS),
        ("strided", ctypes.c_int32),
        ("dtypes", ctypes.c_int32 * (1 + len(DTYPE_NAMES))),
        ("wanted_type", ctypes.c_int32),
        ("wanted_index", ctypes.c_int32),
    )


def _handle_offset(torch: Any) -> int | None:
    """Where a Python tensor holds its at::Tensor, which is one pointer: first, or after a flag."""
    probe = torch.Tensor()
    for offset in (object.__basicsize__, object.__basicsize__ + 8):
        if ctypes.c_void_p.from_address(id(probe) + offset).value == probe._cdata:
            return offset
    return None


@functools.cache
def find(torch: Any, kind: str = "cpu", index: int = -1) -> TorchApi | str:
    """The functions, set to one device, or a string that says why this PyTorch has to be read from Python."""
    try:
        if (offset := _handle_offset(torch)) is None:
            return "its tensor objects have an unknown layout"
        library = ctypes.CDLL(torch._C.__file__)
        api = TorchApi((id(torch.Tensor), id(torch.nn.Parameter)), offset)
        for name, symbol in _SYMBOLS.items():
            setattr(api, name, ctypes.cast(library[symbol], ctypes.c_void_p))
        api.strided = library.aoti_torch_layout_strided()
        api.wanted_type, api.wanted_index = library[f"aoti_torch_device_type_{kind}"](), index
        for code, name in DTYPE_NAMES.items():
            api.dtypes[code] = library[f"aoti_torch_dtype_{name}"]()
    except (AttributeError, OSError) as error:
        return str(error)
    return api
