"""Private: DTensors. Finds their local parts, and adds up measures so that each element counts once."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..kernels.tables import Array


def dtensor_module() -> Any:
    """`torch.distributed.tensor`, or None if nobody has imported it, in which case no DTensor exists."""
    return sys.modules.get("torch.distributed.tensor")


def is_dtensor(tensor: object) -> bool:
    return (module := dtensor_module()) is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Any:
    if not is_dtensor(tensor):
        return tensor
    # to_local would return a new view each time. What redistribute gives may still be on its way.
    part = tensor._local_tensor
    return part.wait() if hasattr(part, "trigger_wait") else part


def placed_like(param: Any, tensor: Any, label: str) -> Any:
    """`tensor`, sharded as `param` is. A gradient may arrive as partial sums, which takes a collective."""
    if tensor is None:
        return None
    if is_dtensor(tensor) != is_dtensor(param):
        raise TypeError(f"{label} and its parameter must both be DTensors, or neither")
    if not is_dtensor(param):
        return tensor
    if tensor.device_mesh is not param.device_mesh and tensor.device_mesh != param.device_mesh:
        raise ValueError(f"{label} is on another device mesh than its parameter")
    return (
        tensor if tensor.placements == param.placements else tensor.redistribute(placements=param.placements)
    )


def sharded_like(param: Any, whole: torch.Tensor) -> Any:
    """This rank's part of a tensor that every rank has in full, as a DTensor placed like `param`."""
    return dtensor_module().distribute_tensor(
        whole.detach(), param.device_mesh, param.placements, src_data_rank=None
    )


def element_offset(tensor: Any) -> int:
    """Where the local part starts in the whole tensor's C order, if it is one run of that.

    Other parts get numbers that no other part has, so that only replicas share their random rounding.
    """
    if not is_dtensor(tensor):
        return 0
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    lengths, starts = compute_local_shape_and_global_offset(
        tensor.shape, tensor.device_mesh, tensor.placements
    )
    return sum(
        math.prod(lengths[:axis]) * start * math.prod(tensor.shape[axis + 1 :])
        for axis, start in enumerate(starts)
    )


def is_flat_shard(tensor: object) -> bool:
    """Whether FSDP1 manages the tensor, which then looks plain but holds only this rank's elements."""
    return bool(getattr(tensor, "_fsdp_flattened", False))


class Sharding:
    """How some tensors, of which at least one is a DTensor, lie over the ranks.

    In its sums, plain tensors count as replicas.
    """

    def __init__(self, tensors: Sequence[Any]) -> None:
        dtensors = list(filter(is_dtensor, tensors))
        if any(placement.is_partial() for tensor in dtensors for placement in tensor.placements):
            raise ValueError("a DTensor of partial sums cannot be updated in place; redistribute it first")
        meshes = {id(tensor.device_mesh): tensor.device_mesh for tensor in dtensors}
        ranks = {key: set(mesh.mesh.flatten().tolist()) for key, mesh in meshes.items()}
        widest = max(ranks, key=lambda key: len(ranks[key]))
        self.mesh = meshes[widest]
        self.is_plain = np.array([not is_dtensor(tensor) for tensor in tensors])
        self._ranks = ranks[widest]
        self._nested = all(some <= ranks[widest] for some in ranks.values())
        rank, first = torch.distributed.get_rank(), min(ranks[widest])
        self._inside = all(rank in some for some in ranks.values())
        self._counts_here = np.array(
            [
                # A smaller mesh is one of several copies, side by side.
                first in ranks[id(tensor.device_mesh)] and _is_first_replica(tensor)
                if is_dtensor(tensor)
                else rank == first
                for tensor in tensors
            ]
        )

    @classmethod
    def of(cls, tensors: Sequence[Any]) -> "Sharding | None":
        return cls(tensors) if any(map(is_dtensor, tensors)) else None

    def is_first_among(self, ranks: Sequence[int]) -> bool:
        """Whether this rank is the one of `ranks` that contributes the mesh's sum to theirs."""
        return bool(torch.distributed.get_rank() == min(self._ranks.intersection(ranks)))

    def check_reducible(self) -> None:
        if not self._nested:
            raise ValueError(
                "no one device mesh of these DTensors covers the others' ranks, so they have no common norm"
            )
        # The ranks inside such a mesh take it for a copy of one that is counted elsewhere.
        if not self._inside:
            raise ValueError("this rank is outside the device mesh of a DTensor, so there is no common norm")

    def _all_reduce(self, values: Array) -> Array:
        self.check_reducible()
        # Offloaded shards are on the host, while the mesh's process groups may take only its own device.
        total = torch.tensor(values, device=self.mesh.device_type)
        whole_world = self.mesh.size() == torch.distributed.get_world_size()
        for group in [None] if whole_world and self.mesh.ndim > 1 else self.mesh.get_all_groups():
            torch.distributed.all_reduce(total, group=group)
        return total.cpu().numpy()

    def sum_squares(self, squares: Array, positions: Array, *, per_tensor: bool, veto: bool = False) -> Array:
        """Sums over all ranks: one for each tensor, or a scalar. `squares[i]` is of tensor `positions[i]`.

        A veto from any rank, or a measure that is not finite in any replica, makes the sums not finite.
        """
        local_sums = np.zeros(len(self._counts_here))
        local_sums[positions] = squares
        local_sums[~self._counts_here & np.isfinite(local_sums)] = 0
        if veto:
            local_sums += math.inf
        return self._all_reduce(local_sums if per_tensor else np.array(local_sums.sum()))


def _is_first_replica(tensor: Any) -> bool:
    coordinate = tensor.device_mesh.get_coordinate()
    pairs = zip(tensor.placements, coordinate or (), strict=False)
    return coordinate is not None and all(
        index == 0 for placement, index in pairs if placement.is_replicate()
    )
