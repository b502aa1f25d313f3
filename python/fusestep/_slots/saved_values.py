"""Private: the one check of loaded state. It refuses values that no step writes, and that ruin weights."""

import numpy as np

from ..kernels.rules import Slot
from ..kernels.tables import BLOCK, Array

# docs/compact.md explains levels and spans.
_LEVEL_OF_INFINITY = 0x7F800000 >> 20
_SPANS = {"signed": 16, "positive": 32}
# Codes are compared this many blocks at a time, so that a load needs no mask of a whole tensor.
_BLOCKS_AT_ONCE = 4096


def check_loaded(label: str, slot: Slot, values: Array, scales: Array | None = None) -> None:
    """Raises ValueError if `values` cannot be the slot's. They are floats, or 8-bit codes with `scales`."""
    if scales is not None:
        _check_codes(label, slot, values, scales.reshape(-1))
    elif slot.kind == "positive":
        _check_sign(label, values)


def _check_codes(label: str, slot: Slot, codes: Array, scales: Array) -> None:
    """A level past infinity's would be read as NaN, or wrap around to a number of the other sign."""
    if slot.kind == "signed" and codes.min(initial=0) < -127:
        raise ValueError(f"{label} holds the code -128, but an 8-bit first moment ends at -127")
    limit = _LEVEL_OF_INFINITY // 8 - _SPANS[slot.kind]
    largest = int(scales.max(initial=0))
    if largest > limit:
        raise ValueError(f"{label} has a block with the scale {largest}, but none can be above {limit}")
    for first in range(0, len(scales) if largest == limit else 0, _BLOCKS_AT_ONCE):
        piece = codes.flat[first * BLOCK : (first + _BLOCKS_AT_ONCE) * BLOCK]
        at_the_limit = np.repeat(scales[first : first + _BLOCKS_AT_ONCE] == limit, BLOCK)[: len(piece)]
        if (np.abs(piece[at_the_limit]) > _LEVEL_OF_INFINITY - (8 * limit + 8)).any():
            raise ValueError(f"{label} holds a code that lies past infinity at its block's scale, {limit}")


def _check_sign(label: str, values: Array) -> None:
    """NaN of either sign passes, since a gradient that is not finite leaves it.

    -0.0 is refused: 8-bit codes take any sign bit for NaN's, and would make the value infinite.
    """
    # As signed integers, the floats from -0.0 to -inf come first, and the NaNs with a sign bit after them.
    integers = f"i{values.itemsize}"
    if values.view(integers).min(initial=0) <= np.array(-np.inf, values.dtype).view(integers):
        raise ValueError(f"{label} holds a negative number, which a mean of squares cannot")
