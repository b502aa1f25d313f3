"""Private: the dtypes that a column allows, as the bits `1 << dtype`."""

from collections.abc import Mapping

import numpy as np

from ..tables import ABSENT, BFLOAT16, DTYPE_NAMES, FLOAT16, FLOAT32, FLOAT64, INT8, INT16, UINT8, Array

OPTIONAL = 1 << ABSENT
WIDE_FLOATS = 1 << FLOAT32 | 1 << FLOAT64
NARROW_FLOATS = 1 << FLOAT16 | 1 << BFLOAT16
FLOATS = WIDE_FLOATS | NARROW_FLOATS
CODES = 1 << INT8 | 1 << UINT8


def _by_dtype(usual: int, exceptions: Mapping[int, int]) -> Array:
    return np.array([exceptions.get(code, usual) for code in range(max(DTYPE_NAMES) + 1)])


# By the weight's dtype.
MASTERS = _by_dtype(OPTIONAL, {FLOAT16: 1 << FLOAT32, BFLOAT16: 1 << INT16})
COMPACT_MASTERS = MASTERS | _by_dtype(0, {BFLOAT16: 1 << INT8 | OPTIONAL})
MOMENTS = _by_dtype(1 << FLOAT32, {FLOAT64: 1 << FLOAT64})
COMPACT_MOMENTS = MOMENTS | _by_dtype(1 << BFLOAT16 | 1 << INT8, {FLOAT64: 0})
# By the dtype of `m`.
SECOND_MOMENTS = _by_dtype(1 << FLOAT32, {FLOAT64: 1 << FLOAT64, BFLOAT16: 1 << BFLOAT16, INT8: 1 << UINT8})
# By the dtype of their owner.
SCALES = _by_dtype(OPTIONAL, {INT8: 1 << UINT8, UINT8: 1 << UINT8})
