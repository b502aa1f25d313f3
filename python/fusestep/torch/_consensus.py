"""Private: the exchange between measuring and deciding, after which all ranks clip and skip alike."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ..kernels.tables import Array, Measures
from . import _hosts
from ._replica_check import ReplicaCheck
from ._settings import Settings
from ._sharding import Sharding, is_flat_shard

Reduce = Callable[[Measures], bool]
# Sums of squares that are only compared are capped here, so that adding them up cannot overflow.
_CAP = 1e200


@np.errstate(all="ignore")
def _all_finite(largest: Array, is_float64: Array, multiplier: float) -> bool:
    """As the engine would judge this rank's gradients, in each parameter's arithmetic."""
    single = largest.astype(np.float32) * np.float32(multiplier)
    return bool(np.isfinite(np.where(is_float64, largest * multiplier, single)).all())


def _sum_over(group: Any, value: float) -> float:
    device = dist.distributed_c10d._get_object_coll_device(group)
    total = torch.tensor(value, dtype=torch.float64, device=device)
    dist.all_reduce(total, group=group)
    return total.item()


class NormSpan:
    """The ranks that one optimizer's norm and skip cover: its `norm_group`, and its DTensors' mesh."""

    def __init__(self, norm_group: Any) -> None:
        is_group = dist.is_available() and isinstance(norm_group, dist.ProcessGroup)
        if not (
            is_group
            or norm_group is None
            or (isinstance(norm_group, str) and norm_group in ("world", "self"))
        ):
            raise ValueError(
                'norm_group must be None, "world", "self" or a process group that this rank is in, not '
                f"{norm_group!r}"
            )
        self.norm_group = str.__str__(norm_group) if isinstance(norm_group, str) else norm_group
        self._check = ReplicaCheck() if norm_group is None else None

    @property
    def sums_over_ranks(self) -> bool:
        return self.norm_group not in (None, "self")

    def check_params(self, params: Sequence[Any], settings: Settings) -> None:
        """Refuses flattened shards whose norm this span would get wrong. Call it when they change."""
        if not settings.measures:
            return
        _hosts.refuse_deepspeed_partitions(settings)
        if not any(map(is_flat_shard, params)):
            return
        if settings.clipping.tensor_norm is not None:
            raise ValueError(
                "FullyShardedDataParallel cuts tensors into flat shards, so clip_tensor_norm cannot measure "
                "them; use clip_global_norm, or fully_shard"
            )
        if self.norm_group is None:
            raise ValueError(
                "FullyShardedDataParallel hides its shards in plain tensors, so a norm or a skip would be "
                'one rank\'s alone; pass norm_group="world" or the group that it shards over, or use '
                "fully_shard"
            )

    def communicates(self, sharded: bool) -> bool:
        """Whether a step that measures needs `reducer`, and with it the measures on the host."""
        if self._check:
            return self._check.wants_norms() or sharded
        return sharded or self._group() is not None

    def on_any_rank(self, flag: bool) -> bool:
        return flag if (group := self._group()) is None else _sum_over(group, flag) > 0

    def _group(self) -> Any:
        """In a run of one process, which has no process group, the world is this rank."""
        if self.norm_group == "world":
            return dist.group.WORLD if dist.is_available() else None
        return self.norm_group if self.sums_over_ranks else None

    def reducer(
        self,
        sharding: Sharding | None,
        positions: Array,
        is_float64: Array,
        settings: Settings,
        multiplier: float,
    ) -> Reduce:
        """The engine's callback, which returns whether to skip.

        Row i measures the parameter at `positions[i]`. Any further row is empty, and carries the part of
        the norm that only other ranks measured.
        """
        if sharding:
            # An error from inside the step would advance version counters.
            sharding.check_reducible()
        clipping, count = settings.clipping, len(positions)

        def reduce(measures: Measures) -> bool:
            veto = settings.skip_nonfinite and not _all_finite(measures.largest, is_float64, multiplier)
            squares = measures.sum_squares[:count].copy()
            if clipping.max_norm is None:
                squares = np.fmin(squares, _CAP)
            elif clipping.value is None:
                veto |= not _all_finite(measures.largest, is_float64, 1)
            per_tensor = clipping.tensor_norm is not None
            by_row, total = self._add_up(sharding, positions, squares, per_tensor, veto)
            if not sharding and self._check:
                return False

            # Nothing that only this rank knows may reach the decision.
            measures.largest[:] = measures.sum_squares[:] = 0
            if per_tensor and math.isfinite(total):
                measures.sum_squares[:count] = by_row
                measures.sum_squares[count:] = max(total - by_row.sum(), 0)
            elif clipping.max_norm is not None:
                measures.sum_squares[0] = total
            return not math.isfinite(total)

        return reduce

    def _add_up(
        self, sharding: Sharding | None, positions: Array, squares: Array, per_tensor: bool, veto: bool
    ) -> tuple[Array, float]:
        """Each row's sum of squares, which is whole only if `per_tensor`, and the total over the span."""
        is_plain = sharding.is_plain[positions] if sharding else np.ones(len(positions), bool)
        own = math.inf if veto else float(squares[is_plain].sum())
        by_row, on_mesh = squares, 0.0
        if sharding:
            # Without a norm_group the plain tensors are replicas, and the mesh counts them once.
            shared = squares if self._check else np.where(is_plain & np.isfinite(squares), 0, squares)
            sums = sharding.sum_squares(shared, positions, per_tensor=per_tensor, veto=veto)
            on_mesh = float(sums.sum())
            if per_tensor:
                by_row = sums[positions] if self._check else np.where(is_plain, squares, sums[positions])

        if self._check:
            total = on_mesh if sharding else own
            if self._check.wants_norms():
                # An overflow in a rank's own gradients reaches the whole mesh, so it is no difference.
                norms = [math.sqrt(own if math.isfinite(total) else total), math.sqrt(total)]
                conclusive = 0 < total < math.inf and (own > 0 or not is_plain.any())
                self._check.compare(norms, conclusive)
            return by_row, total
        if (group := self._group()) is None:
            return by_row, own + on_mesh
        speaks_for_mesh = sharding and sharding.is_first_among(dist.get_process_group_ranks(group))
        return by_row, _sum_over(group, own + (on_mesh if speaks_for_mesh else 0))
