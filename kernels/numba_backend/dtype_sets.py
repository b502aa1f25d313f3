"""Private: the dtypes that a column allows, as the bits `1 << dtype`."""

import numpy as np

from ..tables import ABSENT, BFLOAT16, DTYPE_NAMES, FLOAT16, FLOAT32, FLOAT64
from .loops import MASTER_DTYPES

OPTIONAL = 1 << ABSENT
WIDE_FLOATS = 1 << FLOAT32 | 1 << FLOAT64
NARROW_FLOATS = 1 << FLOAT16 | 1 << BFLOAT16
FLOATS = WIDE_FLOATS | NARROW_FLOATS

# By the weight's dtype.
_CODES = range(max(DTYPE_NAMES) + 1)
MASTERS = np.array([1 << MASTER_DTYPES.get(code, ABSENT) for code in _CODES])
MOMENTS = np.array([1 << (FLOAT64 if code == FLOAT64 else FLOAT32) for code in _CODES])
