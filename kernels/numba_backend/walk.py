"""Private, compiled: presents chunks of any layout to a loop as dense runs of whole groups.

Elements are visited in the memory order of the first operand. Operands in another layout, and the padded
last group, go through a buffer on the stack.
"""

import ctypes
import math
from typing import Any

from .compiling import helper
from .layout import chunk_length, dtype_in, find_memory_order, item_bytes
from .memory import (
    call,
    call_at,
    call_in_default_mode,
    clear,
    copy,
    doubles,
    operand_at,
    partial_at,
    plan_at,
    span_at,
    stack,
    stack_for,
    sweep_at,
    tensor_at,
    words,
)
from .records import GROUP_LENGTH, MAX_NDIM, MAX_OPERANDS, READ, WRITE, Plan, Span

_BLOCK = 512  # elements staged at once: all operands together stay in the L1 cache
_BUFFER_BYTES = 8 * _BLOCK
_STREAM_ELEMENTS = 1 << 23  # a job this long would push its own output out of the cache anyway
_PLAN_BYTES = ctypes.sizeof(Plan)
# Long tasks keep the prefetchers going; many let the threads finish together.
_TASKS_PER_THREAD, _MAX_TASK_ELEMENTS = 32, 1 << 19

new_span, new_addresses, new_lanes = stack_for(Span), stack(8 * MAX_OPERANDS), stack(8 * GROUP_LENGTH)
_new_axes, _new_buffers = stack(8 * MAX_NDIM), stack(_BUFFER_BYTES * MAX_OPERANDS)


@helper
def copy_run(to: int, to_stride: int, source: int, source_stride: int, count: int, item: int) -> None:
    if to_stride == item and source_stride == item:
        copy(to, source, count * item)
        return
    while count > 0:
        # A constant size makes each a single move.
        if item == 4:
            copy(to, source, 4)
        elif item == 2:
            copy(to, source, 2)
        else:
            copy(to, source, 8)
        to, source, count = to + to_stride, source + source_stride, count - 1


@helper
def _transfer(tensor: Any, order: Any, axes: int, first: int, count: int, buffer: int, reads: bool) -> None:
    """Copies elements [first, first + count) of the walk from a tensor to a buffer, or back."""
    shape, strides, item = words(tensor.shape), words(tensor.strides), item_bytes(tensor.dtype)
    # The innermost axes make one run for as long as they continue each other.
    inner, length, stride = 0, 1, strides[order[0]] if axes else item
    while inner < axes and strides[order[inner]] == stride * length:
        length *= shape[order[inner]]
        inner += 1
    index = words(_new_axes())
    memory, skipped, rest = tensor.data, first % length, first // length
    for i in range(inner, axes):
        index[i] = rest % shape[order[i]]
        memory += index[i] * strides[order[i]]
        rest //= shape[order[i]]
    while count > 0:
        run, start = min(length - skipped, count), memory + skipped * stride
        if reads:
            copy_run(buffer, item, start, stride, run, item)
        else:
            copy_run(start, stride, buffer, item, run, item)
        buffer, count, skipped = buffer + run * item, count - run, 0
        for i in range(inner, axes):
            memory += strides[order[i]]
            index[i] += 1
            if index[i] < shape[order[i]]:
                break
            memory -= index[i] * strides[order[i]]
            index[i] = 0


@helper
def _strided_operands(sweep: Any, row: int, order: Any, axes: int) -> int:
    """A bit for each operand that is not dense in the order of the walk."""
    strided = 0
    for i in range(sweep.operand_count):
        column = operand_at(sweep.operands, i).rows
        if dtype_in(column, row):
            tensor = tensor_at(column, row)
            dense = item_bytes(tensor.dtype)
            for place in range(axes):
                strided |= (words(tensor.strides)[order[place]] != dense) << i
                dense *= words(tensor.shape)[order[place]]
    return strided


@helper
def _walk(sweep: Any, row: int, first: int, end: int, span_address: int) -> None:
    job, span = call_at(sweep.job, 0), span_at(span_address, 0)
    order, buffers = words(_new_axes()), _new_buffers()
    axes = find_memory_order(tensor_at(operand_at(sweep.operands, 0).rows, row), order)
    strided = _strided_operands(sweep, row, order, axes)
    while first < end:
        length, staged = (end - first) // GROUP_LENGTH * GROUP_LENGTH, strided
        span.length = length = min(length, _BLOCK) if strided else length
        if length == 0:
            span.length, length, staged = GROUP_LENGTH, end - first, -1
        span.streams = job.elements >= _STREAM_ELEMENTS and not staged
        # One round to hand the operands over, and one to take them back.
        for access in range(READ, WRITE + 1):
            for i in range(sweep.operand_count):
                operand, address = operand_at(sweep.operands, i), 0
                if dtype_in(operand.rows, row):
                    tensor = tensor_at(operand.rows, row)
                    address = tensor.data + first * item_bytes(tensor.dtype)
                    if staged >> i & 1:
                        address = buffers + i * _BUFFER_BYTES
                        if access == READ and length < GROUP_LENGTH:
                            clear(address, 8 * GROUP_LENGTH)
                        if operand.access & access:
                            _transfer(tensor, order, axes, first, length, address, access == READ)
                words(span.arrays)[i] = address
            if access == READ:
                call(words(sweep.loops)[row], span_address, job.plans + row * _PLAN_BYTES)
        first += length


@helper
def start_chunk(span: Any) -> None:
    clear(span.squares, 8 * GROUP_LENGTH)
    span.largest = 0.0


@helper
def sum_of_lanes(span: Any) -> float:
    squares, width = doubles(span.squares), GROUP_LENGTH // 2
    while width > 0:
        for lane in range(width):
            squares[lane] += squares[lane + width]
        width //= 2
    return squares[0]  # type: ignore[no-any-return]


def run_chunks(sweep_address: int, task: int) -> None:
    sweep = sweep_at(sweep_address, 0)
    job, span_address = call_at(sweep.job, 0), new_span()
    span = span_at(span_address, 0)
    span.arrays, span.squares = new_addresses(), new_lanes()
    first_chunk = task * sweep.chunks_per_task
    row, beyond = 0, job.count
    while beyond - row > 1:
        middle = (row + beyond) // 2
        if plan_at(job.plans, middle).first_chunk <= first_chunk:
            row = middle
        else:
            beyond = middle
    for chunk in range(first_chunk, min(first_chunk + sweep.chunks_per_task, job.chunks)):
        while plan_at(job.plans, row + 1).first_chunk <= chunk:
            row += 1
        plan = plan_at(job.plans, row)
        start_chunk(span)
        if words(sweep.loops)[row] and not plan.idle:
            length = chunk_length(plan.elements)
            first = (chunk - plan.first_chunk) * length
            _walk(sweep, row, first, min(first + length, plan.elements), span_address)
        if sweep.measures:
            partial = partial_at(job.partials, chunk)
            partial.sum_squares = sum_of_lanes(span)
            partial.largest = math.inf if math.isnan(partial.sum_squares) else span.largest


def run_task(sweep_address: int, task: int) -> None:
    """What any thread is given, a host's too."""
    call_in_default_mode(call_at(sweep_at(sweep_address, 0).job, 0).run_chunks, sweep_address, task)


def run_sweep(sweep_address: int) -> None:
    """Runs all chunks, and then adds up the measures of the rows that took part, in index order."""
    sweep = sweep_at(sweep_address, 0)
    job = call_at(sweep.job, 0)
    if job.threads < 2:
        sweep.chunks_per_task = job.chunks
        call(job.run_chunks, sweep_address, 0)
    else:
        task_elements = min(job.elements // job.threads // _TASKS_PER_THREAD, _MAX_TASK_ELEMENTS)
        sweep.chunks_per_task = 1 + task_elements // (job.elements // job.chunks)
        tasks = (job.chunks + sweep.chunks_per_task - 1) // sweep.chunks_per_task
        call(job.parallel_for, job.pool, tasks, job.run_task, sweep_address)
    if not sweep.measures:
        return
    total, sum_squares, largest = 0.0, doubles(job.sum_squares), doubles(job.largest)
    for row in range(job.count):
        if not plan_at(job.plans, row).idle:
            sum_squares[row] = largest[row] = 0.0
            for chunk in range(plan_at(job.plans, row).first_chunk, plan_at(job.plans, row + 1).first_chunk):
                sum_squares[row] += partial_at(job.partials, chunk).sum_squares
                largest[row] = max(largest[row], partial_at(job.partials, chunk).largest)
        total += sum_squares[row]
    job.norm = math.sqrt(total)
