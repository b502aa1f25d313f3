"""Private, compiled: checks each tensor alone, as csrc/runtime/validate.c does, and cuts the chunks."""

from typing import Any

from ..protocol import Status
from ..tables import READ_ONLY
from .compiling import helper
from .layout import chunk_length, dtype_in, item_bytes
from .memory import extent_at, job_at, operand_at, plan_at, tensor_at, words
from .records import GROUP_LENGTH, MAX_NDIM, SLICES, WRITE

_MAX_BYTES = 2.0**59  # far past any address space; sizes are tried as floats, which cannot wrap
_MISSING, _BAD_DTYPE, _BAD_LAYOUT, _SHAPE_MISMATCH, _READ_ONLY = map(
    int, (Status.MISSING_TENSOR, Status.BAD_DTYPE, Status.BAD_LAYOUT, Status.SHAPE_MISMATCH, Status.READ_ONLY)
)


@helper
def _count_elements(tensor: Any) -> int:
    """Negative for an impossible shape."""
    if not 0 <= tensor.ndim <= MAX_NDIM:
        return -1
    elements, estimate, shortest = 1, 8.0, 1
    for axis in range(tensor.ndim):
        length = words(tensor.shape)[axis]
        elements, estimate, shortest = elements * length, estimate * length, min(shortest, length)
    return -1 if shortest < 0 or (shortest > 0 and estimate > _MAX_BYTES) else elements


@helper
def _find_extent(tensor: Any, extent: Any) -> bool:
    shape, strides, item = words(tensor.shape), words(tensor.strides), item_bytes(tensor.dtype)
    extent.low, extent.high = tensor.data, tensor.data + item
    estimate = 0.0
    for axis in range(tensor.ndim):
        reach, stride = strides[axis] * (shape[axis] - 1), abs(strides[axis])
        estimate += abs(float(strides[axis])) * (shape[axis] - 1)
        extent.low += min(reach, 0)
        extent.high += max(reach, 0)
        # Elements are surely apart if each stride clears all that the shorter ones reach.
        inner = item
        for other in range(tensor.ndim):
            if other != axis and abs(strides[other]) <= stride:
                inner += abs(strides[other]) * (shape[other] - 1)
        extent.tangled |= (shape[axis] > 1) & (stride < inner)
    return bool(estimate < _MAX_BYTES and extent.low > 0)


@helper
def _admit_tensor(job: Any, column: int, row: int) -> int:
    operand, plan = operand_at(job.operands, column), plan_at(job.plans, row)
    dtype = dtype_in(operand.rows, row)
    if not words(operand.dtypes)[row] >> dtype & 1:
        return _BAD_DTYPE if dtype else _MISSING
    if not dtype:
        return 0
    tensor, first = tensor_at(operand.rows, row), tensor_at(operand_at(job.operands, 0).rows, row)
    elements = _count_elements(tensor)
    if elements < 0:
        return _BAD_LAYOUT
    if column == 0:
        plan.elements = elements
    if operand.per_block:
        if tensor.ndim != 1 or elements != (plan.elements + GROUP_LENGTH - 1) // GROUP_LENGTH:
            return _SHAPE_MISMATCH
        # An output with a stride of zero will be found to overlap itself.
        stride = words(tensor.strides)[0] if elements > 1 else 1
        if stride != 1 and (stride != 0 or not operand.access & WRITE):
            return _BAD_LAYOUT
    else:
        first_axis = words(operand.dtypes)[row] // SLICES
        if tensor.ndim != first.ndim or tensor.ndim < first_axis:
            return _SHAPE_MISMATCH
        for axis in range(first_axis, tensor.ndim):
            if words(tensor.shape)[axis] != words(first.shape)[axis]:
                return _SHAPE_MISMATCH
    if operand.access & WRITE and tensor.flags & READ_ONLY:
        return _READ_ONLY
    if elements and not _find_extent(tensor, extent_at(job.extents, column * job.count + row)):
        return _BAD_LAYOUT
    return 0


def admit(address: int) -> None:
    job = job_at(address, 0)
    for column in range(job.operand_count):
        for row in range(job.count):
            job.status = _admit_tensor(job, column, row)
            if job.status:
                job.fault_field, job.fault_row = column, row
                return
    for row in range(job.count):
        elements = plan_at(job.plans, row).elements
        if elements:
            job.elements += elements
            job.chunks += 1 + (elements - 1) // chunk_length(elements)
        plan_at(job.plans, row + 1).first_chunk = job.chunks
