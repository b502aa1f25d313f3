"""Private: refuses saved moments that no step can have written, and that would ruin the weights."""

import numpy as np

from ..kernels.tables import BLOCK, Array

# docs/compact.md explains levels and spans.
_LEVEL_OF_INFINITY = 0x7F800000 >> 20
_SIGNED_SPAN, _UNSIGNED_SPAN = 16, 32


def check_codes(label: str, codes: Array, scales: Array) -> None:
    """A level past infinity's would be read as NaN, or wrap around to a number of the other sign."""
    signed = codes.dtype == np.int8
    if signed and codes.min(initial=0) < -127:
        raise ValueError(f"{label} holds the code -128, but an 8-bit first moment ends at -127")
    limit = _LEVEL_OF_INFINITY // 8 - (_SIGNED_SPAN if signed else _UNSIGNED_SPAN)
    largest = int(scales.max(initial=0))
    if largest > limit:
        raise ValueError(f"{label} has a block with the scale {largest}, but none can be above {limit}")
    if largest == limit:
        at_the_limit = np.repeat(scales == limit, BLOCK)[: codes.size].reshape(codes.shape)
        if (np.abs(codes[at_the_limit]) > _LEVEL_OF_INFINITY - (8 * limit + 8)).any():
            raise ValueError(f"{label} holds a code that lies past infinity at its block's scale, {limit}")


def check_second_moment(label: str, moment: Array) -> None:
    """For one of a float dtype. A non-finite gradient leaves NaN of either sign.

    -0.0 is negative too: 8-bit codes take any sign bit for NaN's, and would make it infinite.
    """
    # Looking at integers first is fast even for bfloat16, and allocates nothing.
    bits = moment.view(f"i{moment.itemsize}")
    if bits.min(initial=0) < 0:
        with np.errstate(invalid="ignore"):
            if not np.isnan(moment[bits < 0]).all():
                raise ValueError(f"{label} holds a negative number, which a mean of squares cannot")
