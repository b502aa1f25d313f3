"""Private: which slots of a rule restart where an element is an outlier in its block of 8-bit state."""

import math
from collections.abc import Callable, Sequence
from typing import Any


def without_outliers(
    kinds: Sequence[str],
    state: Sequence[Any],
    find: Callable[[Any], tuple[Any, Any]],
    where: Callable[[Any, Any, Any], Any],
) -> list[Any]:
    """The state as it is encoded. csrc/math/outliers.h gives the rule for AdamW's `m` and `v`.

    Each positive slot is treated like `v`. Each signed one is like `m`, beside the first positive one.
    `find(v)` gives a mask of the values far above the rest of their block, and the largest of the rest.
    """
    signed = [k for k, kind in enumerate(kinds) if kind == "signed"]
    positive = [k for k, kind in enumerate(kinds) if kind == "positive"]
    kept = list(state)
    for k in positive:
        outliers, largest = find(state[k])
        for other in signed:
            outliers = outliers & (abs(state[other]) < math.inf)
        kept[k] = where(outliers, largest, state[k])
        for other in signed if k == positive[0] else ():
            kept[other] = where(outliers, 0.0, state[other])
    return kept
