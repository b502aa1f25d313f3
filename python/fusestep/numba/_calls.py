"""Private: emits the calls from a user's compiled code to csrc/hosts/numba/arrays.h.

The user's function holds none of our arithmetic and none of our addresses. It looks each address up at its
first call, so that Numba can cache the function and an upgrade of fusestep still reaches it.
"""

import ctypes
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from ..kernels.library import constant, ffi, load
from ..kernels.numba.vectors.llvm import F64, I8, I32, call_named

# A function that was cached for another version of the C calls finds no address, and raises.
VERSION = 1
# Starts the name of each LLVM global that holds one of our addresses.
ADDRESS_PREFIX = "fusestep.numba.address."

_OVERLAPS = "overlaps another argument in memory, and one of them is written in place"
_REFUSALS = {
    "BAD_ISA": "FUSESTEP_ISA must be an instruction set of this CPU; see `python -m fusestep info`",
    "BAD_STEP": "step must be at least 1",
    "BAD_LR": "lr must be finite and not negative",
    "BAD_BETAS": "betas must be at least 0 and below 1",
    "BAD_EPS": "eps must be finite, and either 0 or at least 1e-15 (1e-150 for float64 parameters)",
    "BAD_WEIGHT_DECAY": "weight_decay must be finite and not negative",
    "BAD_GRAD_MULTIPLIER": "grad_multiplier must be finite",
    "BAD_SCALE": "scale must be finite",
    **{f"{name.upper()}_OVERLAPS": f"{name} {_OVERLAPS}" for name in ("grad", "m", "v", "v_max")},
}
_NOT_FOUND = (
    "this function cannot reach fusestep.numba: either `import fusestep.numba` fails, or Numba cached the "
    "function with another version of fusestep, and its .nbi file must be deleted"
)
_POINTER = I8.as_pointer()
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class _Capsules:
    """The C functions, as attributes that PyCapsule_Import can find by their dotted paths."""

    def __init__(self) -> None:
        self._paths: list[bytes] = []  # a capsule does not copy its name

    def add(self, function: str) -> str:
        name = f"{function}_{VERSION}"
        self._paths.append(f"{__name__}.capsules.{name}".encode())
        address = int(ffi.cast("uintptr_t", getattr(load(), function)))
        setattr(self, name, _new_capsule(address, self._paths[-1], None))
        return self._paths[-1].decode()


capsules = _Capsules()


def _look_up(context: Any, builder: Any, path: str) -> Any:
    """Emits the code that gives the address in a capsule. Only its first run needs Python."""
    module = builder.module
    known = ir.GlobalVariable(module, _POINTER, module.get_unique_name(ADDRESS_PREFIX))
    known.linkage, known.initializer = "internal", _POINTER(None)
    with builder.if_then(cgutils.is_null(builder, builder.load_atomic(known, "monotonic", 8)), likely=False):
        python = context.get_python_api(builder)
        gil = python.gil_ensure()
        name = context.insert_const_string(module, path)
        found = call_named(builder, "PyCapsule_Import", _POINTER, name, I32(0))
        missing = cgutils.is_null(builder, found)
        with builder.if_then(missing):
            python.err_clear()
        python.gil_release(gil)
        with builder.if_then(missing):
            context.call_conv.return_user_exc(builder, RuntimeError, (_NOT_FOUND,))
        builder.store_atomic(found, known, "monotonic", 8)
    return builder.load_atomic(known, "monotonic", 8)


def _intrinsic_for(function: str) -> Any:
    """Gives a function for compiled code, which takes numbers and addresses, and raises the C call's refusal.

    Where the C function ends with a pointer to a double, that double is the result.
    """
    path = capsules.add(function)
    ctypes_taken = [ctype.cname for ctype in ffi.typeof(getattr(load(), function)).args]
    has_result = ctypes_taken[-1] == "double *"
    taken = [types.float64 if name == "double" else types.int64 for name in ctypes_taken]
    signature = types.float64(types.StarArgTuple(taken[:-1] if has_result else taken))

    def generate(context: Any, builder: Any, _signature: Any, packed: Any) -> Any:
        result = cgutils.alloca_once(builder, F64, zfill=True)
        arguments = [*cgutils.unpack_tuple(builder, packed[0]), *[result] * has_result]
        kind = ir.FunctionType(I32, [argument.type for argument in arguments])
        refusal = builder.call(
            builder.bitcast(_look_up(context, builder, path), kind.as_pointer()), arguments
        )
        with builder.if_then(cgutils.is_not_null(builder, refusal), likely=False):
            for name, message in _REFUSALS.items():
                with builder.if_then(builder.icmp_signed("==", refusal, I32(constant(f"FS_NUMBA_{name}")))):
                    context.call_conv.return_user_exc(builder, ValueError, (message,))
            context.call_conv.return_user_exc(builder, RuntimeError, (_NOT_FOUND,))
        return builder.load(result)

    return intrinsic(lambda _context, *arguments: (signature, generate))


adamw_update, sum_squares, accumulate = (
    _intrinsic_for(f"fs_numba_{name}") for name in ("adamw_update", "sum_squares", "accumulate")
)
