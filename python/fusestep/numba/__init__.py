"""The kernels for your own `@numba.njit` code. Each takes whole contiguous float32 or float64 arrays.

They run on the calling thread, and give the same bits as `fusestep`'s functions. Called from Python, as
under NUMBA_DISABLE_JIT, they are those functions.
"""

from typing import Any

from numpy.typing import NDArray

from .. import _arrays
from .._engine import engine as _engine
from .._optim import functions as _functions
from .._optim import updates as _updates
from ..kernels import tables as _tables
from . import _overloads, _parallel

__all__ = ["accumulate", "adamw_update", "sum_squares"]

_parallel.install()


@_overloads.compiled_as(_overloads.adamw_update)
def adamw_update(
    param: NDArray[Any],
    grad: NDArray[Any],
    m: NDArray[Any],
    v: NDArray[Any],
    step: int,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    eps_style: str = "torch",
    v_max: NDArray[Any] | None = None,
    grad_multiplier: float = 1.0,
) -> None:
    """Applies one AdamW step to `param`, `m` and `v`, in place. `step` counts from 1.

    To clip by a norm, put the factor in `grad_multiplier`. The rest is as in `fusestep.adamw_update`.
    """
    _updates.adamw_update(
        param,
        grad,
        m,
        v,
        step=step,
        lr=lr,
        betas=betas,
        eps=eps,
        weight_decay=weight_decay,
        eps_style=eps_style,
        v_max=v_max,
        grad_multiplier=grad_multiplier,
    )


@_overloads.compiled_as(_overloads.sum_squares)
def sum_squares(x: NDArray[Any]) -> float:
    """The sum of the squares, in float64. The root of several such sums is their global norm."""
    measures = _tables.Measures(len((column := _arrays.read("x", x)).tensors))
    _engine.Engine(None).norm(column, measures)
    return float(measures.sum_squares.sum())


@_overloads.compiled_as(_overloads.accumulate)
def accumulate(total: NDArray[Any], grad: NDArray[Any], scale: float = 1.0, overwrite: bool = False) -> float:
    """Does `total += scale * grad`, from zero with `overwrite`, and returns the norm of the new `total`."""
    return _functions.accumulate(total, grad, scale=scale, overwrite=overwrite)
