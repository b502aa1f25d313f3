"""Private module: the stand-alone clip for PyTorch."""

import math
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from .. import _arrays
from .._engine import options as _options
from .._engine.engine import Engine
from ..kernels.devices import DeviceScalar
from ..kernels.tables import FLOAT64, Measures
from . import _threads
from ._settings import number
from ._sharding import Sharding, dtensor_module, local, placed_like, refuse_hidden_shards

# PyTorch adds this to the norm.
_GUARD = 1e-6


def _summed_grad(param: Any, label: str) -> Any:
    """Partial sums have no norm, so they are added up first."""
    if (grad := placed_like(param, param.grad, label)) is not param.grad:
        param.grad = grad
    return grad


def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    """As `torch.nn.utils.clip_grad_norm_`, for the 2-norm, with squares summed in float64.

    Returns the norm before clipping, in float32 unless a gradient is float64. A parameter that is listed
    twice counts once, and `foreach` changes nothing.
    """
    if float(norm_type) != 2:
        raise ValueError(f"norm_type must be 2, not {norm_type}")
    if not (limit := _options.real("max_norm", number(max_norm))) > 0:
        raise ValueError(f"max_norm must be positive, not {limit}; use inf to measure without clipping")
    listed = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    if not listed and isinstance(parameters, Iterator):
        warnings.warn("parameters is an iterator that has been used up, so nothing is clipped", stacklevel=2)
    params = list({id(param): param for param in listed}.values())
    refuse_hidden_shards(params)
    sharding = Sharding.of(params)

    if sharding:
        grads = tuple(_summed_grad(param, f"grad[{row}]") for row, param in enumerate(params))
    else:
        grads = tuple(param.grad for param in params)
    column = _arrays.read_present("grad", map(local, grads) if sharding else grads)

    engine, measures = Engine(None), Measures(len(params)) if sharding else None
    engine.use_threads(_threads.current())
    norm: Any = engine.norm(column, measures)
    if sharding and measures:
        norm = math.sqrt(sharding.sum_squares(measures, np.arange(len(params)), per_tensor=False))
        column = column._replace(wrappers=grads)
    if error_if_nonfinite and not math.isfinite(norm):
        raise RuntimeError(
            f"the gradients' norm is non-finite ({norm}), so they cannot be clipped, and error_if_nonfinite "
            "is set"
        )
    if isinstance(norm, DeviceScalar):
        exact = norm._vector.reshape(())
        factor = _options.scalar(
            "the factor", (limit / (exact + _GUARD)).clamp(max=1), column.tensors.device, _options.real
        )
    else:
        exact, factor = (
            torch.tensor(norm, dtype=torch.float64, device="cpu"),
            min(limit / (norm + _GUARD), 1.0),
        )
    engine.scale(column, 1.0 if limit == math.inf else factor)

    wide = FLOAT64 in column.tensors.rows["dtype"]
    result: torch.Tensor = exact.to(torch.float64 if wide else torch.float32)
    if sharding:
        return dtensor_module().DTensor.from_local(result, sharding.mesh, run_check=False)  # type: ignore[no-any-return]
    return result
