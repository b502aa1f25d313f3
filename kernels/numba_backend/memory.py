"""Private: what compiled code needs of the machine: raw memory, calls, atomics and the float mode.

Numba's arrays would take several times as long to compile, and cannot describe float16.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from .. import tables
from . import records
from .compiling import processor

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
_X86_DEFAULT_MODE = 0x1F80


def primitive(result: Any, emit: Callable[..., Any]) -> Any:
    """A function of integers for compiled code. `emit` takes an IR builder and the arguments."""

    def typer(_context: Any, *arguments: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, packed: Any) -> Any:
            value = emit(builder, *cgutils.unpack_tuple(builder, packed[0]))
            if result == types.void:
                return context.get_dummy_value()
            wanted = context.get_value_type(result)
            return builder.inttoptr(value, wanted) if isinstance(wanted, ir.PointerType) else value

        return result(types.StarArgTuple([types.int64] * len(arguments))), generate

    return intrinsic(typer)


def call_named(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def pointer(builder: Any, address: Any, to: Any = I8) -> Any:
    return builder.inttoptr(address, to.as_pointer())


def record_at(layout: Any) -> Any:
    """Gives `f(address, index)`, which is that element of an array of structs."""
    dtype = records.signed(np.dtype(layout))
    return primitive(numba.from_dtype(dtype), lambda b, at, i: b.add(at, b.mul(i, I64(dtype.itemsize))))


def stack(size: int) -> Any:
    """Gives `f()`, the address of so many bytes that last until its caller returns."""

    def emit(builder: Any) -> Any:
        with builder.goto_entry_block():
            space = builder.alloca(ir.ArrayType(I8, size))
            space.align = 64
        return builder.ptrtoint(space, I64)

    return primitive(types.int64, emit)


def stack_for(layout: Any) -> Any:
    return stack(ctypes.sizeof(layout))


def libc(name: str) -> Any:
    return primitive(types.void, lambda builder, *arguments: call_named(builder, name, I32, *arguments))


def _call(builder: Any, function: Any, *arguments: Any) -> None:
    builder.call(
        pointer(builder, function, ir.FunctionType(ir.VoidType(), [I64] * len(arguments))), arguments
    )


def _call_in_default_mode(builder: Any, function: Any, *arguments: Any) -> None:
    """The compiler takes arithmetic to be free of the mode, and so only a call can keep it inside."""
    if processor()[0].startswith("x86"):
        callers, default = cgutils.alloca_once(builder, I32), cgutils.alloca_once(builder, I32)
        builder.store(I32(_X86_DEFAULT_MODE), default)
        callers, default = (builder.bitcast(mode, I8.as_pointer()) for mode in (callers, default))
        call_named(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), callers)
        set_mode = "llvm.x86.sse.ldmxcsr"
    else:
        callers, default = call_named(builder, "llvm.aarch64.get.fpcr", I64), I64(0)
        set_mode = "llvm.aarch64.set.fpcr"
    call_named(builder, set_mode, ir.VoidType(), default)
    _call(builder, function, *arguments)
    call_named(builder, set_mode, ir.VoidType(), callers)


call = primitive(types.void, _call)
call_in_default_mode = primitive(types.void, _call_in_default_mode)
copy = primitive(
    types.void, lambda b, to, source, size: cgutils.raw_memcpy(b, pointer(b, to), pointer(b, source), size, 1)
)
clear = primitive(types.void, lambda b, at, size: cgutils.memset(b, pointer(b, at), size, 0))
fetch_add = primitive(types.int64, lambda b, at, n: b.atomic_rmw("add", pointer(b, at, I64), n, "seq_cst"))
peek = primitive(types.int64, lambda b, at: b.load_atomic(pointer(b, at, I64), "seq_cst", 8))
double_from_bits = primitive(types.float64, lambda b, bits: b.bitcast(bits, ir.DoubleType()))

words, doubles, floats = (
    primitive(types.CPointer(kind), lambda _, at: at) for kind in (types.int64, types.float64, types.float32)
)
tensor_at, group_at, row_at, result_at = map(
    record_at, (tables.TENSOR, tables.GROUP, tables.ROW, tables.RESULT)
)
operand_at, plan_at, extent_at, partial_at, span_at, sweep_at, job_at = map(
    record_at,
    (
        records.Operand,
        records.Plan,
        records.Extent,
        records.Partial,
        records.Span,
        records.Sweep,
        records.JobRecord,
    ),
)
