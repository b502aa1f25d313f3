"""Private module: the stand-alone clip for PyTorch."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from .. import _arrays
from .._arrays.structure import refuse_used_up
from .._engine import options as _options
from .._engine.engine import Engine
from ..kernels.devices import DeviceScalar
from ..kernels.tables import FLOAT64, Measures
from . import _threads
from ._plain import announce_writes, mutation_is_watched, plain
from ._settings import number
from ._sharding import Sharding, dtensor_module, is_flat_shard, placed_like

# PyTorch adds this to the norm.
_GUARD = 1e-6


def _clip(
    grads: Sequence[Any], limit: float, error_if_nonfinite: bool, sharding: Sharding | None
) -> torch.Tensor:
    if not (limit := _options.real("max_norm", limit)) > 0:
        raise ValueError(f"max_norm must be positive, not {limit}; use inf to measure without clipping")
    parts = list(map(plain, grads))
    column = _arrays.read_present("grad", parts)
    if any(map(operator.is_not, parts, grads)):
        column.wrappers = tuple(grads)

    engine, measures = Engine(None), Measures(len(grads)) if sharding else None
    engine.use_threads(_threads.current())
    norm: Any = engine.norm(column, measures)
    if sharding and measures:
        norm = math.sqrt(sharding.sum_squares(measures.sum_squares, np.arange(len(grads)), per_tensor=False))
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
    if mutation_is_watched():
        announce_writes(grad for grad in grads if grad is not None)
    engine.scale(column, 1.0 if limit == math.inf else factor)

    wide = FLOAT64 in column.tensors.rows["dtype"]
    result: torch.Tensor = exact.to(torch.float64 if wide else torch.float32)
    if sharding:
        return dtensor_module().DTensor.from_local(result, sharding.mesh, run_check=False)  # type: ignore[no-any-return]
    return result


def _writable_grad(param: Any, label: str, sharded: bool) -> Any:
    """Adds up partial sums, which have no norm, and writes out a lazy conjugate. Zeros need no clip."""
    if (grad := param.grad) is None or grad._is_zerotensor():
        return None
    if sharded:
        grad = placed_like(param, grad, label)
    if (grad := grad.resolve_conj() if grad.is_conj() else grad) is not param.grad:
        param.grad = grad
    return grad


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _clip_parameters(params: Sequence[Any], max_norm: Any, error_if_nonfinite: bool) -> torch.Tensor:
    if any(map(is_flat_shard, params)):
        raise ValueError(
            "FullyShardedDataParallel hides its shards in plain tensors, so the norm would be one rank's "
            "alone; use that module's own clip_grad_norm_, or fully_shard"
        )
    sharding = Sharding.of(params)
    grads = [_writable_grad(param, f"grad[{row}]", bool(sharding)) for row, param in enumerate(params)]
    return _clip(grads, number(max_norm), error_if_nonfinite, sharding)


@torch.library.custom_op("fusestep::clip_grad_norm_", mutates_args=["grads"])
def _clip_in_graph(grads: list[torch.Tensor], max_norm: float, error_if_nonfinite: bool) -> torch.Tensor:
    """The clip as one operation, so that `torch.compile(fullgraph=True)` can hold it."""
    return _clip(grads, max_norm, error_if_nonfinite, None)


@_clip_in_graph.register_fake
def _(grads: list[torch.Tensor], max_norm: float, error_if_nonfinite: bool) -> torch.Tensor:
    wide = any(grad.dtype in (torch.float64, torch.complex128) for grad in grads)
    return grads[0].new_empty((), dtype=torch.float64 if wide else torch.float32)


def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    """As `torch.nn.utils.clip_grad_norm_`, for the 2-norm, with squares summed in float64.

    Returns the norm before clipping, in float32 unless a gradient is float64. A parameter that is listed
    twice counts once, an iterator that yields none is refused, and `foreach` changes nothing.
    """
    if float(norm_type) != 2:
        raise ValueError(f"norm_type must be 2, not {norm_type}")
    listed = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    refuse_used_up("parameters", parameters, listed)
    params = list(dict.fromkeys(listed))
    if (
        torch.compiler.is_compiling()
        and type(max_norm) in (float, int)
        and not any(map(is_flat_shard, params))
    ):
        grads = [param.grad for param in params if param.grad is not None]
        if grads and all(type(grad) is torch.Tensor for grad in grads):
            return _clip_in_graph(grads, float(max_norm), error_if_nonfinite)  # type: ignore[no-any-return]
    return _clip_parameters(params, max_norm, error_if_nonfinite)  # type: ignore[no-any-return]
