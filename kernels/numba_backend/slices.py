"""Private, compiled: works on slices along a tensor's first axis, each with its elements in C order."""

from typing import Any

from ..tables import FLOAT64
from .compiling import helper
from .layout import find_c_order, is_dense, item_bytes
from .memory import (
    call,
    call_in_default_mode,
    clear,
    copy,
    job_at,
    operand_at,
    plan_at,
    span_at,
    stack,
    tensor_at,
    words,
)
from .records import GROUP_LENGTH
from .routes import BLOCK_LENGTH, BUFFER_BYTES, new_axes, transfer
from .walk import PLAN_BYTES, new_addresses, new_span

# A scatter's tasks own stretches of the target, which keeps them off each other's cache lines.
_STRETCH_ELEMENTS = 512

_new_buffer = stack(BUFFER_BYTES)


@helper
def _tensor(job: Any, column: int, row: int) -> Any:
    return tensor_at(operand_at(job.operands, column).rows, row)


@helper
def _find_slice_layout(tensor: Any, order: Any) -> tuple[int, int]:
    """The elements in one slice, and the number of axes in `order`: none if a slice is dense."""
    width = 1
    for axis in range(1, tensor.ndim):
        width *= words(tensor.shape)[axis]
    axes = find_c_order(tensor, 1, order)
    return width, 0 if is_dense(tensor, order, axes) else axes


@helper
def _move(
    tensor: Any, index: int, order: Any, axes: int, first: int, count: int, buffer: int, reads: bool
) -> None:
    data, item = tensor.data + index * words(tensor.strides)[0], item_bytes(tensor.dtype)
    if axes:
        transfer(tensor, data, order, axes, first, count, buffer, reads)
    elif reads:
        copy(buffer, data + first * item, count * item)
    else:
        copy(data + first * item, buffer, count * item)


def fill_with_chosen_slices(address: int, row: int, first: int, length: int, buffer: int) -> None:
    """A gather's source. The table's columns are the target and the source."""
    job, order = job_at(address, 0), words(new_axes())
    source = _tensor(job, 1, row)
    width, axes = _find_slice_layout(source, order)
    indices, k, skipped = words(plan_at(job.plans, row).indices), first // width, first % width
    while length > 0:
        run = min(width - skipped, length)
        _move(source, indices[k], order, axes, skipped, run, buffer, True)
        buffer, length, k, skipped = buffer + run * item_bytes(source.dtype), length - run, k + 1, 0


def fill_with_summed_slices(address: int, row: int, first: int, length: int, buffer: int) -> None:
    """A block of the dense gradient, clipped and in the arithmetic's precision. The indices are sorted."""
    job, order, term, span_address = job_at(address, 0), words(new_axes()), _new_buffer(), new_span()
    plan, span = plan_at(job.plans, row), span_at(span_address, 0)
    item = 8 if _tensor(job, 0, row).dtype == FLOAT64 else 4
    clear(buffer, (length + GROUP_LENGTH) * item)
    values = _tensor(job, 1, row)
    width, axes = _find_slice_layout(values, order)
    indices, count, end = words(plan.indices), words(values.shape)[0], first + length
    k, beyond = 0, count
    while k < beyond:
        middle = (k + beyond) // 2
        if (indices[middle] + 1) * width <= first:
            k = middle + 1
        else:
            beyond = middle
    span.arrays = new_addresses()
    while k < count and indices[k] * width < end:
        start = max(indices[k] * width, first)
        span.length = min((indices[k] + 1) * width, end) - start
        words(span.arrays)[0], words(span.arrays)[1] = buffer + (start - first) * item, term
        _move(values, k, order, axes, start - indices[k] * width, span.length, term, True)
        # What the loop adds past the slice is then zero.
        clear(term + span.length * item_bytes(values.dtype), 8 * GROUP_LENGTH)
        call(plan.combine, span_address, job.plans + row * PLAN_BYTES)
        k += 1


def scatter_share(address: int, owner: int) -> None:
    """Each task reads all the indices and takes the slices that it owns, so that duplicates stay in order.

    The table's columns are the updates and the target. With no loop to combine them, updates replace.
    """
    job, update_order, target_order = job_at(address, 0), words(new_axes()), words(new_axes())
    updates = _tensor(job, 0, 0)
    width, update_axes = _find_slice_layout(updates, update_order)
    target = _tensor(job, 1, 0)
    width, target_axes = _find_slice_layout(target, target_order)
    plan, stored, update, span_address = plan_at(job.plans, 0), _new_buffer(), _new_buffer(), new_span()
    span, stretch = span_at(span_address, 0), 1 + _STRETCH_ELEMENTS // width
    span.arrays = new_addresses()
    words(span.arrays)[0], words(span.arrays)[1] = stored, update
    clear(stored, BUFFER_BYTES)
    clear(update, BUFFER_BYTES)
    for k in range(words(updates.shape)[0]):
        index, first = words(plan.indices)[k], 0
        if job.owners > 1 and index // stretch % job.owners != owner:
            continue
        while first < width:
            span.length = length = min(width - first, BLOCK_LENGTH)
            _move(updates, k, update_order, update_axes, first, length, update, True)
            if plan.combine:
                _move(target, index, target_order, target_axes, first, length, stored, True)
                call(plan.combine, span_address, job.plans)
            _move(
                target,
                index,
                target_order,
                target_axes,
                first,
                length,
                stored if plan.combine else update,
                False,
            )
            first += length


def scatter_task(address: int, owner: int) -> None:
    call_in_default_mode(job_at(address, 0).apply, address, owner)


def scatter(address: int) -> None:
    job = job_at(address, 0)
    if job.owners > 1:
        call(job.parallel_for, job.pool, job.owners, job.run_task, address)
    else:
        call(job.apply, address, 0)
