"""Private: reads a `dtype` argument."""

import contextlib
from typing import Any

import numpy as np

from ..kernels.tables import DTYPE_CODES, FLOATS
from . import torch_tensors

# NumPy takes microseconds to name a dtype.
_seen: dict[Any, int] = {}


def float_dtype_code(dtype: Any) -> int:
    """Understands NumPy's and PyTorch's dtypes, and their names."""
    try:
        return _seen[dtype]
    except (KeyError, TypeError):
        pass
    name = dtype
    if torch_tensors.is_dtype(dtype):
        name = str(dtype).removeprefix("torch.")
    # NumPy would take None for float64, and knows the name bfloat16 only once ml_dtypes is loaded.
    elif dtype is not None and not (isinstance(dtype, str) and dtype in DTYPE_CODES):
        with contextlib.suppress(TypeError, ValueError, SyntaxError):
            name = np.dtype(dtype).name if np.dtype(dtype).isnative else None
    if not isinstance(name, str) or DTYPE_CODES.get(name) not in FLOATS:
        raise TypeError(f"dtype must be float32, float64, float16 or bfloat16, not {dtype!r}")
    if isinstance(dtype, str | type | np.dtype) or torch_tensors.is_dtype(dtype):
        _seen[dtype] = DTYPE_CODES[name]
    return DTYPE_CODES[name]
