"""Private, compiled: presents chunks of any layout to a loop as dense runs of whole groups.

Elements are visited in the memory order of the first operand, or else in C order. Operands in another
layout, and the padded last group, go through a buffer on the stack.
"""

import ctypes
import math
from typing import Any

from .compiling import helper
from .layout import chunk_length, dtype_in, find_c_order, find_memory_order, is_dense, item_bytes
from .memory import (
    call,
    call_in_default_mode,
    clear,
    doubles,
    job_at,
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
from .records import GROUP_LENGTH, MAX_OPERANDS, READ, WRITE, Plan, Span
from .routes import BLOCK_LENGTH, BUFFER_BYTES, new_axes, transfer

_STREAM_ELEMENTS = 1 << 23  # a job this long would push its own output out of the cache anyway
PLAN_BYTES = ctypes.sizeof(Plan)
# Long tasks keep the prefetchers going; many let the threads finish together.
_TASKS_PER_THREAD, _MAX_TASK_ELEMENTS = 32, 1 << 19

new_span, new_addresses, new_lanes = stack_for(Span), stack(8 * MAX_OPERANDS), stack(8 * GROUP_LENGTH)
_new_buffers = stack(BUFFER_BYTES * MAX_OPERANDS)


@helper
def _walk(sweep: Any, row: int, first: int, end: int, span_address: int) -> None:
    job, span = job_at(sweep.job, 0), span_at(span_address, 0)
    plan, order, buffers = plan_at(job.plans, row), words(new_axes()), _new_buffers()
    if plan.in_c_order and not sweep.measures:
        axes = find_c_order(tensor_at(operand_at(job.operands, 0).rows, row), 0, order)
    else:
        axes = find_memory_order(tensor_at(operand_at(sweep.operands, 0).rows, row), order)
    produced = sweep.produced if sweep.fill and plan.indexed else -1
    strided = 0
    for i in range(sweep.operand_count):
        operand = operand_at(sweep.operands, i)
        if dtype_in(operand.rows, row) and not operand.per_block:
            strided |= (i == produced or not is_dense(tensor_at(operand.rows, row), order, axes)) << i
    while first < end:
        length, staged = (end - first) // GROUP_LENGTH * GROUP_LENGTH, strided
        span.length = length = min(length, BLOCK_LENGTH) if strided else length
        if length == 0:
            span.length, length, staged = GROUP_LENGTH, end - first, -1
        span.first, span.streams = first, job.elements >= _STREAM_ELEMENTS and not staged
        # One round to hand the operands over, and one to take them back.
        for access in range(READ, WRITE + 1):
            for i in range(sweep.operand_count):
                operand, address = operand_at(sweep.operands, i), 0
                if dtype_in(operand.rows, row):
                    tensor = tensor_at(operand.rows, row)
                    address = tensor.data + first * item_bytes(tensor.dtype)
                    if operand.per_block:
                        address = tensor.data + first // GROUP_LENGTH
                    elif staged >> i & 1:
                        address = buffers + i * BUFFER_BYTES
                        if access == READ and length < GROUP_LENGTH:
                            clear(address, 8 * GROUP_LENGTH)
                        if operand.access & access and i == produced:
                            call(sweep.fill, sweep.job, row, first, length, address)
                        elif operand.access & access:
                            transfer(tensor, tensor.data, order, axes, first, length, address, access == READ)
                words(span.arrays)[i] = address
            if access == READ:
                call(words(sweep.loops)[row], span_address, job.plans + row * PLAN_BYTES)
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
    job, span_address = job_at(sweep.job, 0), new_span()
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
            elements, length = plan.elements, chunk_length(plan.elements)
            if plan.indexed and sweep.measures:
                # Chunks are cut from the parameter, and each takes a share of its sparse gradient.
                elements, shares = (
                    plan.slice_elements,
                    plan_at(job.plans, row + 1).first_chunk - plan.first_chunk,
                )
                length = (1 + elements // GROUP_LENGTH // shares) * GROUP_LENGTH
            first = (chunk - plan.first_chunk) * length
            _walk(sweep, row, first, min(first + length, elements), span_address)
        if sweep.measures:
            partial = partial_at(job.partials, chunk)
            partial.sum_squares = sum_of_lanes(span)
            partial.largest = math.inf if math.isnan(partial.sum_squares) else span.largest


def run_task(sweep_address: int, task: int) -> None:
    """What any thread is given, a host's too."""
    call_in_default_mode(job_at(sweep_at(sweep_address, 0).job, 0).run_chunks, sweep_address, task)


def run_sweep(sweep_address: int) -> None:
    """Runs all chunks, and then adds up the measures of the rows that took part, in index order."""
    sweep = sweep_at(sweep_address, 0)
    job = job_at(sweep.job, 0)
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
