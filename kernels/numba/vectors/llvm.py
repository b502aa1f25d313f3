"""Private: LLVM's scalar types, and what the emitters need to know of the target."""

import functools
from typing import Any, cast

from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()


@functools.cache
def processor() -> tuple[str, str, str]:
    """The triple, name and features of the processor that Numba compiles for."""
    target: Any = cpu_target
    return cast(tuple[str, str, str], target.target_context.codegen().magic_tuple())


def call_named(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def pointer(builder: Any, address: Any, to: Any = I8) -> Any:
    return builder.inttoptr(address, to.as_pointer())
