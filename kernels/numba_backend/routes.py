"""Private, compiled: copies elements between a tensor of any layout and a dense buffer."""

from typing import Any

from .compiling import helper
from .layout import item_bytes
from .memory import copy, stack, words
from .records import GROUP_LENGTH, MAX_NDIM

BLOCK_LENGTH = 512  # elements staged at once: all operands together stay in the L1 cache
BUFFER_BYTES = 8 * (BLOCK_LENGTH + GROUP_LENGTH)  # with a group to spare

new_axes = stack(8 * MAX_NDIM)


@helper
def _copy_run(to: int, to_stride: int, source: int, source_stride: int, count: int, item: int) -> None:
    if to_stride == item and source_stride == item:
        copy(to, source, count * item)
        return
    while count > 0:
        # A constant size makes each a single move.
        if item == 4:
            copy(to, source, 4)
        elif item == 2:
            copy(to, source, 2)
        elif item == 1:
            copy(to, source, 1)
        else:
            copy(to, source, 8)
        to, source, count = to + to_stride, source + source_stride, count - 1


@helper
def transfer(
    tensor: Any, data: int, order: Any, axes: int, first: int, count: int, buffer: int, reads: bool
) -> None:
    """Copies elements [first, first + count) from a tensor, or its slice at `data`, to a buffer, or back."""
    shape, strides, item = words(tensor.shape), words(tensor.strides), item_bytes(tensor.dtype)
    # The innermost axes make one run for as long as they continue each other.
    inner, length, stride = 0, 1, strides[order[0]] if axes else item
    while inner < axes and strides[order[inner]] == stride * length:
        length *= shape[order[inner]]
        inner += 1
    index = words(new_axes())
    memory, skipped, rest = data, first % length, first // length
    for i in range(inner, axes):
        index[i] = rest % shape[order[i]]
        memory += index[i] * strides[order[i]]
        rest //= shape[order[i]]
    while count > 0:
        run, start = min(length - skipped, count), memory + skipped * stride
        if reads:
            _copy_run(buffer, item, start, stride, run, item)
        else:
            _copy_run(start, stride, buffer, item, run, item)
        buffer, count, skipped = buffer + run * item, count - run, 0
        for i in range(inner, axes):
            memory += strides[order[i]]
            index[i] += 1
            if index[i] < shape[order[i]]:
                break
            memory -= index[i] * strides[order[i]]
            index[i] = 0
