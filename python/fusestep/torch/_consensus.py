"""Private: the all-reduce in the middle of a sharded step, after which all ranks decide alike."""

from collections.abc import Callable

import numpy as np

from .._engine.engine import StepColumns
from ..kernels.tables import FLOAT64, Array, Measures
from ._settings import Settings
from ._sharding import Sharding


@np.errstate(all="ignore")
def _all_finite(largest: Array, columns: StepColumns, multiplier: float) -> bool:
    """As the engine would judge this rank's gradients, in each parameter's arithmetic."""
    single = largest.astype(np.float32) * np.float32(multiplier)
    return bool(
        np.isfinite(
            np.where(columns.params.tensors.rows["dtype"] == FLOAT64, largest * multiplier, single)
        ).all()
    )


def make_reduce(
    sharding: Sharding,
    positions: Array,
    columns: StepColumns,
    settings: Settings,
    multiplier: float,
    found_inf: bool,
) -> Callable[[Measures], bool]:
    # An error from inside the step would advance version counters.
    sharding.check_reducible()
    clipping = settings.clipping

    def reduce(measures: Measures) -> bool:
        veto = found_inf or (
            settings.skip_nonfinite and not _all_finite(measures.largest, columns, multiplier)
        )
        if clipping.max_norm is None:
            measures.sum_squares[:] = 0
        elif clipping.value is None:
            veto |= not _all_finite(measures.largest, columns, 1)
        per_tensor = clipping.tensor_norm is not None
        sums = sharding.sum_squares(measures, positions, per_tensor=per_tensor, veto=veto)

        # Nothing that only this rank knows may reach the decision.
        measures.largest[:] = measures.sum_squares[:] = 0
        if per_tensor:
            measures.sum_squares[: len(positions)] = sums[positions]
            # A spare row carries the tensors that only other ranks measured, for the norm that is reported.
            measures.sum_squares[len(positions) :] = np.delete(sums, positions).sum()
        else:
            measures.sum_squares[0] = sums
        return not np.isfinite(sums.sum())

    return reduce
