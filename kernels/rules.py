"""Private: the slots of an update rule, which are the arrays that it keeps beside each parameter."""

from typing import Literal, NamedTuple

# In the order of fs_slot_kind.
SlotKind = Literal["signed", "positive", "exact"]


class Slot(NamedTuple):
    """One state array, with its parameter's shape and zero at first.

    `kind` selects the 8-bit format, and says whether a loaded value may be negative. Exact state is never
    narrowed.
    """

    name: str
    kind: SlotKind


Slots = tuple[Slot, ...]

ADAMW_SLOTS: Slots = (Slot("m", "signed"), Slot("v", "positive"), Slot("v_max", "positive"))


def adamw_slots(amsgrad: bool) -> Slots:
    return ADAMW_SLOTS if amsgrad else ADAMW_SLOTS[:2]
