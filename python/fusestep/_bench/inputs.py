"""Seeded, read-only data from which every runner copies its tensors."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusestep._bench.workloads import DTYPES, CastWorkload, StepWorkload

Array = NDArray[Any]

_PATTERN_LENGTH = 65521  # a prime, so that the pattern lines up with no row or vector


def _repeated(pattern: Array, dtype_name: str, length: int) -> Array:
    """Repeat a pattern, since drawing every number of a large model takes longer than the race."""
    pool = np.resize(pattern.astype(DTYPES[dtype_name]), length)
    pool.flags.writeable = False
    return pool


class StepInputs:
    """Weights and gradients as windows into two pools, each about as large as the largest tensor."""

    def __init__(self, workload: StepWorkload) -> None:
        self.workload = workload
        dtype_name = "bfloat16" if workload.mixed else "float32"
        length = max(math.prod(shape) for shape in workload.shapes) + _PATTERN_LENGTH
        rng = np.random.default_rng(0)
        self._weights = _repeated(rng.uniform(-1, 1, _PATTERN_LENGTH), dtype_name, length)
        # Magnitudes near 1 keep the norm far above the threshold, so that every step clips,
        # and keep the moments far from subnormals, which would slow the peers.
        gradients = rng.uniform(0.5, 1.5, _PATTERN_LENGTH) * rng.choice([-1, 1], _PATTERN_LENGTH)
        self._gradients = _repeated(gradients, dtype_name, length)

    def weights(self) -> list[Array]:
        return self._windows(self._weights, np.random.default_rng(0))

    def micro_batches(self, step: int) -> list[list[Array]]:
        """Return the gradients of one step, which differ from those of any other."""
        rng = np.random.default_rng([1, step])
        return [self._windows(self._gradients, rng) for _ in range(self.workload.micro_batches)]

    def _windows(self, pool: Array, rng: np.random.Generator) -> list[Array]:
        shapes = self.workload.shapes
        starts = rng.integers(0, _PATTERN_LENGTH, len(shapes))
        return [
            pool[start : start + math.prod(shape)].reshape(shape)
            for start, shape in zip(starts, shapes, strict=True)
        ]


def cast_source(workload: CastWorkload) -> Array:
    """Return values that are normal numbers in all four formats."""
    rng = np.random.default_rng(0)
    pattern = rng.uniform(0.01, 100, _PATTERN_LENGTH) * rng.choice([-1, 1], _PATTERN_LENGTH)
    return _repeated(pattern, workload.source, workload.elements)
