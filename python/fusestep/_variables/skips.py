"""Private: the warning about endless skipped steps, for an optimizer on replicas."""

import numpy as np

from .._engine.results import SKIPS_BEFORE_WARNING, warn_of_skips
from .replicas import Placement


class SkipCounter:
    """The devices count the skips in a row. The host waits for them only when there could be enough."""

    def __init__(self, placement: Placement) -> None:
        self.count = placement.new_state("skips", (), np.int32)
        self._launches_left, self._warned = SKIPS_BEFORE_WARNING, False

    def after_launch(self) -> None:
        self._launches_left -= 1
        if self._launches_left > 0:
            return
        count, warned = int(self.count), self._warned
        self._warned = count >= SKIPS_BEFORE_WARNING
        self._launches_left = SKIPS_BEFORE_WARNING - (0 if self._warned else count)
        if self._warned and not warned:
            warn_of_skips(stacklevel=4)
