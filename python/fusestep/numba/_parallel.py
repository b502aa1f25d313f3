"""Private: carries an exception out of a parallel loop that calls `fusestep.numba`.

Numba raises a loop's exception on the worker thread that met it, where nobody sees it, and drops the rest of
that worker's iterations. It has no extension point for this, so `install` wraps two of its functions. Loops
that cannot reach fusestep compile exactly as before.

A worker stores its exception in a cell on the stack of the thread that launched the loop, and that thread
raises the exception once all workers are done. The cell's address travels in the gufunc's `data` argument.
"""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import callconv, cgutils, cpu
from numba.np.ufunc import parallel
from numba.parfors import parfor_lowering

from ._calls import ADDRESS_PREFIX

_DATA = 3  # of a gufunc's arguments
_LAUNCHER_PREFIX = ".kernel."  # starts the name of a function that runs a gufunc on Numba's threads


def _may_call_us(kernel: Any) -> bool:
    """`kernel` is the compiled body of a loop. A function that is passed as a value could be anything."""
    names = (variable.name for variable in kernel.library._get_module_for_linking().global_variables)
    return "FunctionType" in str(kernel.signature) or any(name.startswith(ADDRESS_PREFIX) for name in names)


class _StoringConvention(callconv.CPUCallConv):
    """For a gufunc on a worker: stores the exception of its body, in place of raising it."""

    def raise_error(self, builder: Any, pyapi: Any, status: Any) -> None:
        with builder.if_else(status.is_user_exc) as (from_compiled_code, from_python):
            with from_compiled_code:
                cell = builder.bitcast(builder.function.args[_DATA], callconv.excinfo_ptr_t.as_pointer())
                builder.store_atomic(status.excinfoptr, cell, "monotonic", 8)
            with from_python:
                super().raise_error(builder, pyapi, status)  # type: ignore[no-untyped-call]


class _StoringContext(cpu.CPUContext):
    @property
    def call_conv(self) -> _StoringConvention:
        return _StoringConvention(self)  # type: ignore[no-untyped-call]


def _new_cell(builder: Any) -> Any:
    """Gives the cell, and its address as a gufunc's `data`. It is empty from the function's start."""
    with builder.goto_entry_block():
        cell = builder.alloca(callconv.excinfo_ptr_t)
        builder.store(callconv.excinfo_ptr_t(None), cell)
        return cell, builder.bitcast(cell, cgutils.voidptr_t)


def _if_stored(context: Any, builder: Any, cell: Any, raise_it: Callable[[Any], None]) -> None:
    exception = builder.load(cell)
    with builder.if_then(cgutils.is_not_null(builder, exception), likely=False):
        # Inside a `try`, the function goes on, and may launch the loop again.
        builder.store(callconv.excinfo_ptr_t(None), cell)
        raise_it(context.call_conv._get_return_status(builder, callconv.RETCODE_USEREXC, exception))


def _raising_to_python(context: Any, launcher: Any) -> Any:
    """Wraps the launcher of a `guvectorize`, whose caller is NumPy."""
    library = context.codegen().create_library("fusestep.numba.launcher")
    module = library.create_ir_module("fusestep.numba.launcher")
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * 4)
    wrapper = ir.Function(module, kind, f"{launcher.name}.raising")
    builder = ir.IRBuilder(wrapper.append_basic_block())
    cell, data = _new_cell(builder)
    builder.call(ir.Function(module, kind, launcher.name), [*wrapper.args[:_DATA], data])

    def raise_it(status: Any) -> None:
        python = context.get_python_api(builder)
        gil = python.gil_ensure()
        context.call_conv.raise_error(builder, python, status)
        python.gil_release(gil)

    _if_stored(context, builder, cell, raise_it)
    builder.ret_void()
    library.add_ir_module(module)
    library.add_linking_library(launcher.library)
    return launcher._replace(library=library, name=wrapper.name)


def _build_launcher(
    build: Callable[..., Any], function: Any, kernel: Any, *rest: Any, is_parfors: bool, **options: Any
) -> Any:
    if not _may_call_us(kernel):
        return build(function, kernel, *rest, is_parfors=is_parfors, **options)
    context = kernel.target_context
    storing = kernel._replace(target_context=context.subtarget(__class__=_StoringContext))
    # A cached gufunc may have been built for a serial target, which passes no cell.
    launcher = build(function, storing, *rest, is_parfors=is_parfors, **options | {"cache": False})
    return launcher if is_parfors else _raising_to_python(context, launcher)


def _lower_prange(lower: Callable[..., None], lowerer: Any, kernel: Any, *rest: Any) -> None:
    lower(lowerer, kernel, *rest)
    if not _may_call_us(kernel):
        return
    context, builder = lowerer.context, lowerer.builder
    launch = next(
        call
        for call in reversed(builder.block.instructions)
        if isinstance(call, ir.CallInstr) and call.callee.name.startswith(_LAUNCHER_PREFIX)
    )
    cell, data = _new_cell(builder)
    launch.replace_usage(launch.args[_DATA], data)
    _if_stored(context, builder, cell, functools.partial(context.call_conv.return_status_propagate, builder))


def install() -> None:
    for module, name, wrapper in (
        (parallel, "build_gufunc_wrapper", _build_launcher),
        (parfor_lowering, "call_parallel_gufunc", _lower_prange),
    ):
        setattr(module, name, functools.partial(wrapper, getattr(module, name)))
