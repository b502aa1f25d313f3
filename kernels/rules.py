"""Private: the slots of an update rule, which are the arrays that it keeps beside each parameter."""

from typing import Literal, NamedTuple


class Slot(NamedTuple):
    """One state array, with its parameter's shape and zero at first. `name` is its field in fusestep.h.

    `kind` selects the 8-bit format, and says whether a loaded value may be negative.
    """

    name: str
    kind: Literal["signed", "positive"]


Slots = tuple[Slot, ...]

ADAMW_SLOTS: Slots = (Slot("m", "signed"), Slot("v", "positive"), Slot("v_max", "positive"))


def adamw_slots(amsgrad: bool) -> Slots:
    return ADAMW_SLOTS if amsgrad else ADAMW_SLOTS[:2]
