"""Private: what `fusestep.numba` compiles to. Types are checked while compiling, and values when it runs.

Each function here gets Numba's types, and returns one with the same signature that gets the values.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numba.core import types
from numba.core.errors import TypingError
from numba.extending import overload, register_jitable

from ..kernels.numba_backend import loops
from ..kernels.numba_backend.dense import (
    add_array,
    begin,
    local_loop,
    local_run,
    local_update,
    new_request,
    request_at,
)
from ..kernels.numba_backend.memory import call_in_default_mode, group_at, plan_at
from ..kernels.numba_backend.scalars import round_to
from ..kernels.tables import ABSENT, FLOAT32, FLOAT64, KERAS_EPS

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


def _adder(name: str, operand: int, first_name: str, *, written: bool) -> Any:
    """Gives a function that checks an array against the call's first, and adds it to the request."""
    unlike = f"{name} must have the shape of {first_name}"
    scattered = f"{name} must be contiguous" + f", in the order of {first_name}" * (operand > 0)
    overlapping = f"{name} overlaps another argument in memory, and one of them is written in place"

    @register_jitable
    def add(request: int, array: Any, first: Any) -> None:
        if array.shape != first.shape:
            raise ValueError(unlike)
        in_c_order = array.flags.c_contiguous and first.flags.c_contiguous
        if not (in_c_order or (array.flags.f_contiguous and first.flags.f_contiguous) or array.size == 0):
            raise ValueError(scattered)
        if not add_array(request, operand, array.ctypes.data, array.itemsize, bool(written)):
            raise ValueError(overlapping)

    return add


_add_param, _add_grad, _add_m, _add_v, _add_v_max = (
    _adder(name, operand, "param", written=name != "grad")
    for operand, name in enumerate(("param", "grad", "m", "v", "v_max"))
)
_add_x = _adder("x", 0, "x", written=False)
_add_total, _add_term = _adder("total", 0, "total", written=True), _adder("grad", 1, "total", written=False)


@register_jitable
def _style_flags(eps_style: str) -> int:
    if eps_style != "torch" and eps_style != "keras":
        raise ValueError("eps_style must be 'torch' or 'keras'")
    return KERAS_EPS if eps_style == "keras" else 0


@register_jitable
def _default_style_flags(eps_style: str) -> int:
    """Comparing strings takes a second to compile."""
    return 0


@register_jitable
def _set_options(
    address: int,
    single: bool,
    step: Any,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    flags: int,
    multiplier: float,
) -> None:
    if step < 1:
        raise ValueError("step must be at least 1")
    if not 0 <= round_to(single, lr) < math.inf:
        raise ValueError("lr must be finite and not negative")
    if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
        raise ValueError("betas must be at least 0 and below 1")
    if not 0 <= eps < math.inf:
        raise ValueError("eps must be finite and not negative")
    if not 0 <= weight_decay < math.inf:
        raise ValueError("weight_decay must be finite and not negative")
    if not math.isfinite(round_to(single, multiplier)):
        raise ValueError("grad_multiplier must be finite")
    request = request_at(address, 0)
    plan, group = plan_at(request.plan, 0), group_at(request.group, 0)
    request.single, request.lr = single, lr
    plan.updates, plan.step, plan.multiplier, plan.limit = 1, step, multiplier, math.inf
    group.flags, group.beta1, group.beta2 = flags, beta1, beta2
    group.eps, group.weight_decay = eps, weight_decay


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
    dtype = _dtype_of("param", param, written=True)
    loop = local_loop(loops.update, dtype, _dtype_of("grad", grad), dtype, ABSENT, True)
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
    style_flags = _default_style_flags if isinstance(_given(eps_style), str) else _style_flags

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
        request = new_request()
        begin(request, param.size, loop())
        _add_param(request, param, param)
        _add_grad(request, grad, param)
        _add_m(request, m, param)
        _add_v(request, v, param)
        if amsgrad:
            _add_v_max(request, v_max, param)
        _set_options(
            request,
            dtype == FLOAT32,
            np.int64(step),
            np.float64(lr),
            np.float64(betas[0]),
            np.float64(betas[1]),
            np.float64(eps),
            np.float64(weight_decay),
            style_flags(eps_style),
            np.float64(grad_multiplier),
        )
        call_in_default_mode(local_update(), request)

    return run


def sum_squares(x: Any) -> Any:
    loop = local_loop(loops.measure, _dtype_of("x", x), ABSENT)

    def run(x: Any) -> Any:
        request = new_request()
        begin(request, x.size, loop())
        _add_x(request, x, x)
        call_in_default_mode(local_run(), request)
        return request_at(request, 0).sum_squares

    return run


def accumulate(total: Any, grad: Any, scale: Any = 1.0, overwrite: Any = False) -> Any:
    dtypes = _dtype_of("total", total, written=True), _dtype_of("grad", grad)
    _require_kind("a number", _NUMBERS, scale=scale)
    _require_kind("True or False", (types.Boolean, bool), overwrite=overwrite)
    adding, overwriting = (local_loop(loops.accumulate, *dtypes, overwrites) for overwrites in (False, True))
    dtype = dtypes[0]

    def run(total: Any, grad: Any, scale: Any = 1.0, overwrite: Any = False) -> Any:
        request = new_request()
        begin(request, total.size, overwriting() if overwrite else adding())
        _add_total(request, total, total)
        _add_term(request, grad, total)
        if not math.isfinite(round_to(dtype == FLOAT32, np.float64(scale))):
            raise ValueError("scale must be finite")
        plan_at(request_at(request, 0).plan, 0).multiplier = scale
        call_in_default_mode(local_run(), request)
        return math.sqrt(request_at(request, 0).sum_squares)

    return run
