"""Private, compiled: small facts about a tensor's shape and strides, and how it is cut into chunks."""

from typing import Any

from ..tables import ABSENT, FLOAT32, FLOAT64, INT8, UINT8
from .compiling import helper
from .memory import tensor_at, words

_MIN_CHUNK = 1 << 16  # elements
_MAX_CHUNKS = 1 << 10  # a tensor


@helper
def item_bytes(dtype: int) -> int:
    return (
        8 if dtype == FLOAT64 else 4 if dtype == FLOAT32 else 1 if (dtype == INT8) | (dtype == UINT8) else 2
    )


@helper
def dtype_in(column: int, row: int) -> int:
    """`column` is the address of its rows, or zero."""
    return tensor_at(column, row).dtype if column else ABSENT


@helper
def chunk_length(elements: int) -> int:
    """It depends on the tensor's length alone, which is why a norm does not depend on the threads."""
    return (1 + (elements - 1) // (_MIN_CHUNK * _MAX_CHUNKS)) * _MIN_CHUNK


@helper
def find_memory_order(tensor: Any, order: Any) -> int:
    """Lists the axes longer than one, from the shortest stride to the longest, and returns their number."""
    shape, strides = words(tensor.shape), words(tensor.strides)
    count, axis = 0, tensor.ndim - 1
    while axis >= 0:
        if shape[axis] != 1:
            place = count
            while place > 0 and abs(strides[order[place - 1]]) > abs(strides[axis]):
                order[place] = order[place - 1]
                place -= 1
            order[place] = axis
            count += 1
        axis -= 1
    return count


@helper
def find_c_order(tensor: Any, first_axis: int, order: Any) -> int:
    """Likewise from the last axis back to `first_axis`."""
    count, axis = 0, tensor.ndim - 1
    while axis >= first_axis:
        order[count] = axis
        count += words(tensor.shape)[axis] != 1
        axis -= 1
    return count


@helper
def is_dense(tensor: Any, order: Any, axes: int) -> bool:
    dense = item_bytes(tensor.dtype)
    for place in range(axes):
        if words(tensor.strides)[order[place]] != dense:
            return False
        dense *= words(tensor.shape)[order[place]]
    return True
