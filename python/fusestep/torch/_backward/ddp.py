"""Private: takes over DistributedDataParallel's reduction, for gradients that are freed during backward.

A hook sees a gradient before DDP has reduced it, and DDP would then reduce zeros without an error.
"""

import contextlib
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .._state import full_dtype

_SMALL = 1 << 18  # elements, below which a collective of its own costs more than two copies


def check(ddp: Any) -> None:
    """Refuses the features that act inside DDP's own reduction."""
    features = {
        "a communication hook": ddp._comm_hooks or ddp._get_ddp_logging_data().get("comm_hook"),
        "static_graph=True": ddp.static_graph,
        "delay_all_reduce_named_params": ddp._delay_all_reduce_params,
        "join()": ddp._join_config.enable,
    }
    if feature := next((name for name, used in features.items() if used), None):
        raise ValueError(
            f"accumulate_in_backward replaces DistributedDataParallel's reduction, so {feature} cannot "
            "work; leave out one of the two"
        )


class _Suppression:
    """Runs each forward pass as under `no_sync`, while `owner` lives. In a copy of the module it is idle."""

    def __init__(self, owner: object = None) -> None:
        self._owner = owner and weakref.ref(owner)
        self._wanted: bool | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Suppression, ()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before(self, ddp: Any, _: object) -> None:
        if callable(self._owner) and self._owner() is not None:
            self._wanted, ddp.require_backward_grad_sync = ddp.require_backward_grad_sync, False
            check(ddp)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after(self, ddp: Any, *_: object) -> None:
        wanted, self._wanted = self._wanted, None
        if wanted is not None:
            ddp.require_backward_grad_sync = wanted
            # DDP would otherwise stop broadcasting buffers, such as batch norm's statistics.
            ddp.require_forward_param_sync = wanted and torch.is_grad_enabled()


def suppress_reduction(ddp: Any, owner: object, undo: contextlib.ExitStack) -> None:
    suppression = _Suppression(owner)
    undo.enter_context(ddp.register_forward_pre_hook(suppression.before))
    undo.enter_context(ddp.register_forward_hook(suppression.after, always_call=True))


def on_any_rank(flags: Sequence[bool], ddp: Any) -> Sequence[bool]:
    """Each flag's "or" over the ranks. A rank whose flags are all set knows that without waiting."""
    if everywhere := all(flags):
        counts = torch.ones(len(flags), dtype=torch.int32, device=ddp.device)
    else:
        counts = torch.tensor(flags, dtype=torch.int32, device=ddp.device)
    dist.all_reduce(counts, group=ddp.process_group)
    return flags if everywhere else counts.bool().tolist()


def average(tensors: Iterable[torch.Tensor], ddp: Any) -> None:
    """In place. Every rank must give tensors of the same shapes and strides, in the same order."""
    large: list[torch.Tensor] = []
    small: dict[torch.dtype, list[torch.Tensor]] = {}
    for tensor in tensors:
        # The elements in the order of memory, which is dense.
        vector = tensor.as_strided((tensor.numel(),), (1,))
        (large if len(vector) >= _SMALL else small.setdefault(vector.dtype, [])).append(vector)
    joined = list(map(torch.cat, small.values()))
    group = ddp.process_group
    started = [dist.all_reduce(x.div_(group.size()), group=group, async_op=True) for x in (*large, *joined)]
    for work in started:
        work.wait()
    for vectors, whole in zip(small.values(), joined, strict=True):
        torch._foreach_copy_(vectors, whole.split(list(map(len, vectors))))  # type: ignore[no-untyped-call]


def sparse_average(param: torch.Tensor, total: torch.Tensor | None, ddp: Any) -> torch.Tensor:
    """The mean of the ranks' sparse sums for `param`, which lists the rows of them all."""
    if total is None:
        no_rows = param.new_empty((0, *param.shape[1:]), dtype=full_dtype(param))
        no_indices = param.new_empty((1, 0), dtype=torch.int64)
        total = torch.sparse_coo_tensor(no_indices, no_rows, param.shape, check_invariants=False)
    mean: torch.Tensor = total / ddp.process_group.size()
    dist.all_reduce(mean, group=ddp.process_group)
    return mean
