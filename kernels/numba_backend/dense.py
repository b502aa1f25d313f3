"""Private, compiled: runs a loop over whole contiguous arrays on the calling thread, for `fusestep.numba`.

All of this is linked into the user's function, and holds no address of ours, so that Numba can cache it.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from ..tables import GROUP
from .compiling import helper
from .layout import chunk_length
from .loops import Emitter, emit_loop
from .memory import (
    I64,
    call,
    clear,
    copy,
    group_at,
    plan_at,
    primitive,
    record_at,
    span_at,
    stack,
    words,
)
from .records import GROUP_LENGTH, Plan, fields
from .scalars import set_coefficients, set_scaling
from .walk import new_addresses, new_lanes, new_span, start_chunk, sum_of_lanes

_OPERANDS = 7  # those of an update without scales


class _Request(ctypes.Structure):
    _fields_ = fields("elements loop plan group single", "lr sum_squares")


class _Array(ctypes.Structure):
    _fields_ = fields("address item written")


request_at, _array_at = record_at(_Request), record_at(_Array)
# A request is followed by its arrays, its plan and its group.
_ARRAYS = ctypes.sizeof(_Request)
_PLAN = _ARRAYS + _OPERANDS * ctypes.sizeof(_Array)
_GROUP = _PLAN + ctypes.sizeof(Plan)
_BYTES = _GROUP + GROUP.itemsize
_TAIL_BYTES = 8 * GROUP_LENGTH
new_request, _new_tails = stack(_BYTES), stack(_OPERANDS * _TAIL_BYTES)


def _local_function(builder: Any, arguments: int, emit: Callable[..., object]) -> Any:
    kind = ir.FunctionType(ir.VoidType(), [I64] * arguments)
    function = ir.Function(builder.module, kind, builder.module.get_unique_name("fusestep_local"))
    function.linkage = "internal"
    function.attributes.add("noinline")
    inner = ir.IRBuilder(function.append_basic_block())
    emit(inner, *function.args)
    inner.ret_void()
    return builder.ptrtoint(function, I64)


def local_loop(emit: Emitter, *variant: int) -> Any:
    """Gives `f()`, the address of the caller's own copy of a loop."""
    body = functools.partial(emit_loop, emit, variant)
    return primitive(types.int64, lambda builder: _local_function(builder, 2, body))


def _local_helper(function: Any) -> Any:
    """Likewise for a helper that takes one address."""
    signature = types.void(types.int64)

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        result = function.get_compile_result(signature)
        context.add_linking_libs([result.library])
        return _local_function(
            builder,
            1,
            lambda inner, at: context.call_internal_no_propagate(inner, result.fndesc, signature, [at]),
        )

    return intrinsic(lambda _context: (types.int64(), generate))


@helper
def begin(address: int, elements: int, loop: int) -> None:
    clear(address, _BYTES)
    request = request_at(address, 0)
    request.elements, request.loop = elements, loop
    request.plan, request.group = address + _PLAN, address + _GROUP


@helper
def add_array(address: int, operand: int, data: int, item: int, written: bool) -> bool:
    """Returns whether it and the arrays before it keep apart, where either is written."""
    array, elements = _array_at(address + _ARRAYS, operand), request_at(address, 0).elements
    array.address, array.item, array.written = data, item, written
    for i in range(operand):
        other = _array_at(address + _ARRAYS, i)
        meet = -other.item * elements < other.address - array.address < item * elements
        if meet and (written or other.written):
            return False
    return True


@helper
def _run(address: int) -> None:
    """Chunks and lanes are those of the back ends, so that a sum has the same bits."""
    request, span_address, tails = request_at(address, 0), new_span(), _new_tails()
    span = span_at(span_address, 0)
    span.arrays, span.squares, span.streams = new_addresses(), new_lanes(), 0
    first = 0
    while first < request.elements:
        end = min(first + chunk_length(request.elements), request.elements)
        start_chunk(span)
        while first < end:
            whole = (end - first) // GROUP_LENGTH * GROUP_LENGTH
            span.length, length = max(whole, GROUP_LENGTH), whole or end - first
            for i in range(_OPERANDS):
                array = _array_at(address + _ARRAYS, i)
                words(span.arrays)[i] = array.address + first * array.item
                if array.address and not whole:
                    words(span.arrays)[i] = tail = tails + i * _TAIL_BYTES
                    clear(tail, _TAIL_BYTES)
                    copy(tail, array.address + first * array.item, length * array.item)
            call(request.loop, span_address, request.plan)
            for i in range(_OPERANDS):
                array = _array_at(address + _ARRAYS, i)
                if array.written and not whole:
                    copy(array.address + first * array.item, words(span.arrays)[i], length * array.item)
            first += length
        request.sum_squares += sum_of_lanes(span)


@helper
def _update(address: int) -> None:
    request = request_at(address, 0)
    plan, single = plan_at(request.plan, 0), request.single != 0
    set_scaling(plan, single, plan.multiplier, plan.limit, 0.0, 1.0)
    set_coefficients(plan, single, group_at(request.group, 0), request.lr)
    _run(address)


local_run, local_update = _local_helper(_run), _local_helper(_update)
