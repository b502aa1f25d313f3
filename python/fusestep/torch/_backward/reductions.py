"""Private: works out who reduces each gradient that a backward mode takes, and refuses if nobody does."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from .._sharding import is_dtensor, is_flat_shard
from . import ddp


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def _ranks_with_other_tensors(norm_group: Any) -> int:
    """How many ranks, this one included, the user has declared to hold tensors of their own."""
    if norm_group is None:
        return 1
    return world_size() if isinstance(norm_group, str) else int(norm_group.size())


def averaged_by(
    wrappers: list[Any], names: Mapping[torch.Tensor, str], norm_group: Any
) -> list[tuple[Any, list[torch.Tensor]]]:
    """Each DDP module, with the parameters whose sums the step must average in its place.

    `names` has the optimizer's parameters. It raises if a trainable one would differ between replicas.
    """
    averaged = []
    under_ddp: set[torch.Tensor] = set()
    for wrapper in wrappers:
        ddp.check(wrapper)
        named = wrapper.module.named_parameters()
        reduced = {param: name for name, param in named if name not in wrapper.parameters_to_ignore}
        for param, name in reduced.items():
            if param.requires_grad and param not in names:
                raise ValueError(
                    f"accumulate_in_backward replaces DistributedDataParallel's reduction, so {name!r}, "
                    "which is not in this optimizer, would never be reduced; give it the whole model"
                )
        averaged.append((wrapper, [param for param in reduced if param in names]))
        under_ddp.update(reduced)

    others, world = _ranks_with_other_tensors(norm_group), world_size()
    for param, name in names.items():
        if is_flat_shard(param):
            raise ValueError(
                "FullyShardedDataParallel reduces its gradients after their hooks have run, so they cannot "
                "be taken during backward; use fully_shard"
            )
        # A DTensor's gradient says by its placements what is left to reduce on its mesh.
        covered = param.device_mesh.size() if is_dtensor(param) else 1  # type: ignore[attr-defined]
        if param.requires_grad and param not in under_ddp and covered * others < world:
            raise ValueError(
                f"there are {world} ranks, and nothing is known to reduce the gradient of {name!r}; pass the "
                "model with its DistributedDataParallel wrapper, or use fully_shard. If the ranks hold "
                'different tensors, say so with norm_group="self" or "world"'
            )
    return averaged


def refuse_hidden_wrapper(param: Any, name: str) -> None:
    """For a `.grad` that appeared after a hook took the true one. DDP leaves zeros there."""
    if world_size() > 1 and not is_dtensor(param) and not param.grad.any():
        raise RuntimeError(
            f"the gradient of {name!r} was taken before DistributedDataParallel could reduce it; pass the "
            "model with that wrapper"
        )
