"""Private: finds the functions in PyTorch's libraries that the native reader calls."""

import ctypes
from typing import Any

from ..kernels.library import ffi
from ..kernels.tables import DTYPE_NAMES

_ACCESSORS = [name for name, field in ffi.typeof("fs_torch_api").fields if field.type.kind == "function"]
_SYMBOLS = {name: f"aoti_torch_get_{name}" for name in _ACCESSORS}
# Neither the stable C functions nor DLPack report the negative bit. This is at::native::is_neg.
_SYMBOLS["is_neg"] = "_ZN2at6native6is_negERKNS_6TensorE"


def _handle_offset(torch: Any) -> int | None:
    """Where a Python tensor holds its at::Tensor, which is one pointer: first, or after a flag."""
    probe = torch.Tensor()
    for offset in (object.__basicsize__, object.__basicsize__ + 8):
        if ctypes.c_void_p.from_address(id(probe) + offset).value == probe._cdata:
            return offset
    return None


def fill_in(api: Any, torch: Any) -> str | None:
    """Fills an fs_torch_api, or returns why this PyTorch's tensors have to be read from Python."""
    try:
        if (offset := _handle_offset(torch)) is None:
            return "its tensor objects have an unknown layout"
        library = ctypes.CDLL(torch._C.__file__)
        for name, symbol in _SYMBOLS.items():
            setattr(api, name, ffi.cast("void *", ctypes.cast(library[symbol], ctypes.c_void_p).value))
        api.handle_offset, api.strided = offset, library.aoti_torch_layout_strided()
        api.host_type = library.aoti_torch_device_type_cpu()
        # ROCm's tensors go by the name of CUDA too, and are refused.
        api.gpu_type = -1 if torch.version.hip else library.aoti_torch_device_type_cuda()
        for code, name in DTYPE_NAMES.items():
            api.dtypes[code] = library[f"aoti_torch_dtype_{name}"]()
    except (AttributeError, OSError) as error:
        return str(error)
    return None
