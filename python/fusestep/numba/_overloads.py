"""Private: what `fusestep.numba` compiles to. Types are checked while compiling, and values when it runs.

Each overload here gets Numba's types, and returns a function with the same signature that gets the values.
That function checks the shapes, and leaves the other checks and the arithmetic to the C library.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from numba.core import types
from numba.core.errors import TypingError
from numba.extending import overload, register_jitable

from ..kernels.tables import FLOAT32, FLOAT64
from . import _calls

F = TypeVar("F", bound=Callable[..., Any])

_CODES = {types.float32: FLOAT32, types.float64: FLOAT64}
_NUMBERS = (types.Float, types.Integer, float, int)
_TUPLES: Any = (types.BaseTuple, tuple)


def compiled_as(typer: Callable[..., Any]) -> Callable[[F], F]:
    def register(function: F) -> F:
        overload(function, jit_options={"fastmath": False, "error_model": "numpy"})(typer)
        return function

    return register


def _given(argument: Any) -> Any:
    """A Numba type, or the Python value of an argument that was left out."""
    return argument.value if isinstance(argument, types.Omitted) else argument


def _dtype_of(name: str, array: Any, *, written: bool = False, like: Any = None) -> int:
    if not isinstance(array, types.Array) or array.dtype not in _CODES:
        raise TypingError(f"{name} must be one float32 or float64 array, not {array}")
    if written and not array.mutable:
        raise TypingError(f"{name} is read-only, but is written in place")
    if like is not None and array.dtype != like.dtype:
        raise TypingError(f"{name} has dtype {array.dtype}, but must be {like.dtype}, as param is")
    return _CODES[array.dtype]


def _require_kind(what: str, kinds: tuple[type, ...], **arguments: Any) -> None:
    for name, argument in arguments.items():
        if not isinstance(_given(argument), kinds):
            raise TypingError(f"{name} must be {what}, not {argument}")


def _address_getter(name: str, first_name: str) -> Any:
    """Gives a function that checks an array against the call's first, and returns the array's address."""
    unlike = f"{name} must have the shape of {first_name}"
    scattered = f"{name} must be contiguous" + f", in the order of {first_name}" * (name != first_name)

    @register_jitable
    def address_of(array: Any, first: Any) -> Any:
        if array.shape != first.shape:
            raise ValueError(unlike)
        in_c_order = array.flags.c_contiguous and first.flags.c_contiguous
        if not (in_c_order or (array.flags.f_contiguous and first.flags.f_contiguous) or array.size == 0):
            raise ValueError(scattered)
        return array.ctypes.data

    return address_of


_param_at, _grad_at, _m_at, _v_at, _v_max_at = (
    _address_getter(name, "param") for name in ("param", "grad", "m", "v", "v_max")
)
_x_at = _address_getter("x", "x")
_total_at, _term_at = _address_getter("total", "total"), _address_getter("grad", "total")


@register_jitable
def _no_address(array: None, first: Any) -> int:
    return 0


@register_jitable
def _is_keras(eps_style: str) -> bool:
    if eps_style != "torch" and eps_style != "keras":
        raise ValueError("eps_style must be 'torch' or 'keras'")
    return eps_style == "keras"


@register_jitable
def _default_is_keras(eps_style: str) -> bool:
    """Stands in where `eps_style` is left out, since comparing strings takes a second to compile."""
    return False


def adamw_update(
    param: Any,
    grad: Any,
    m: Any,
    v: Any,
    step: Any,
    lr: Any = 1e-3,
    betas: Any = (0.9, 0.999),
    eps: Any = 1e-8,
    weight_decay: Any = 0.01,
    eps_style: Any = "torch",
    v_max: Any = None,
    grad_multiplier: Any = 1.0,
) -> Any:
    dtype, grad_dtype = _dtype_of("param", param, written=True), _dtype_of("grad", grad)
    amsgrad = _given(v_max) not in (None, types.none)
    for name, state in {"m": m, "v": v, **({"v_max": v_max} if amsgrad else {})}.items():
        _dtype_of(name, state, written=True, like=param)
    _require_kind("an integer", (types.Integer,), step=step)
    _require_kind(
        "a number", _NUMBERS, lr=lr, eps=eps, weight_decay=weight_decay, grad_multiplier=grad_multiplier
    )
    _require_kind("a string", (types.UnicodeType, types.StringLiteral, str), eps_style=eps_style)
    pair: Any = _given(betas)
    if not (isinstance(pair, _TUPLES) and [isinstance(x, _NUMBERS) for x in pair] == [True] * 2):
        raise TypingError(f"betas must be a tuple of two numbers, not {betas}")
    is_keras = _default_is_keras if isinstance(_given(eps_style), str) else _is_keras
    v_max_at = _v_max_at if amsgrad else _no_address

    def run(
        param: Any,
        grad: Any,
        m: Any,
        v: Any,
        step: Any,
        lr: Any = 1e-3,
        betas: Any = (0.9, 0.999),
        eps: Any = 1e-8,
        weight_decay: Any = 0.01,
        eps_style: Any = "torch",
        v_max: Any = None,
        grad_multiplier: Any = 1.0,
    ) -> Any:
        _calls.adamw_update(
            param.size,
            dtype,
            grad_dtype,
            _param_at(param, param),
            _grad_at(grad, param),
            _m_at(m, param),
            _v_at(v, param),
            v_max_at(v_max, param),
            step,
            is_keras(eps_style),
            lr,
            betas[0],
            betas[1],
            eps,
            weight_decay,
            grad_multiplier,
        )

    return run


def sum_squares(x: Any) -> Any:
    dtype = _dtype_of("x", x)

    def run(x: Any) -> Any:
        return _calls.sum_squares(x.size, dtype, _x_at(x, x))

    return run


def accumulate(total: Any, grad: Any, scale: Any = 1.0, overwrite: Any = False) -> Any:
    dtype, grad_dtype = _dtype_of("total", total, written=True), _dtype_of("grad", grad)
    _require_kind("a number", _NUMBERS, scale=scale)
    _require_kind("True or False", (types.Boolean, bool), overwrite=overwrite)

    def run(total: Any, grad: Any, scale: Any = 1.0, overwrite: Any = False) -> Any:
        total_at, grad_at = _total_at(total, total), _term_at(grad, total)
        return math.sqrt(
            _calls.accumulate(total.size, dtype, grad_dtype, total_at, grad_at, overwrite, scale)
        )

    return run
