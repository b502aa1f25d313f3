"""What is timed: the workloads, their shapes and the hyper-parameters that every runner uses."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

Shape = tuple[int, ...]

LR = 1e-3
BETAS = (0.9, 0.999)
EPS = 1e-8
WEIGHT_DECAY = 0.1
MAX_NORM = 1.0

AFTER_BACKWARD = "after-backward"

DTYPES: dict[str, np.dtype[Any]] = {
    "float64": np.dtype(np.float64),
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}


def gpt2_shapes(
    width: int = 768, layers: int = 12, vocabulary: int = 50257, context: int = 1024
) -> tuple[Shape, ...]:
    """Return the parameter shapes of a GPT-2; the defaults give GPT-2 small."""

    def linear(inputs: int, outputs: int) -> list[Shape]:
        return [(inputs, outputs), (outputs,)]

    layer_norm: list[Shape] = [(width,), (width,)]
    attention = linear(width, 3 * width) + linear(width, width)
    feed_forward = linear(width, 4 * width) + linear(4 * width, width)
    layer = layer_norm + attention + layer_norm + feed_forward
    return ((vocabulary, width), (context, width), *layer * layers, *layer_norm)


def small_shapes(count: int = 1000) -> tuple[Shape, ...]:
    """Return vectors of 64 to 4,096 elements, the same at every call."""
    sizes = np.random.default_rng(0).integers(64, 4096, count, endpoint=True)
    return tuple((int(size),) for size in sizes)


@dataclass(frozen=True)
class StepWorkload:
    """One optimizer step, with the accumulation that leads up to it."""

    name: str
    shapes: tuple[Shape, ...]
    bytes_per_element: int  # the least traffic that the step needs, reads plus writes
    clipped: bool = True
    mixed: bool = False  # bfloat16 gradients and parameters over a float32 master
    micro_batches: int = 1
    many_small: bool = False  # bound by the cost of each tensor, not by memory
    after_backward: bool = False  # straight after PyTorch's autograd, whose threads are still spinning

    @property
    def elements(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes)


@dataclass(frozen=True)
class CastWorkload:
    """One conversion of a flat tensor into an existing one."""

    source: str
    target: str
    elements: int

    @property
    def name(self) -> str:
        return f"{self.source}-to-{self.target}"

    @property
    def bytes_per_element(self) -> int:
        return DTYPES[self.source].itemsize + DTYPES[self.target].itemsize


Workload = StepWorkload | CastWorkload


def step_workloads(model: tuple[Shape, ...], small: tuple[Shape, ...]) -> list[StepWorkload]:
    return [
        StepWorkload("plain", model, 28, clipped=False),
        StepWorkload("clipped", model, 32),
        StepWorkload("mixed", model, 28, mixed=True),
        StepWorkload("accumulated", model, 64, mixed=True, micro_batches=4),
        StepWorkload("small", small, 32, many_small=True),
    ]


def make_workloads(
    model: tuple[Shape, ...], small: tuple[Shape, ...], cast_elements: int
) -> dict[str, Workload]:
    """Return every workload at the given sizes, by name."""
    casts = [
        CastWorkload(source, target, cast_elements) for source, target in itertools.permutations(DTYPES, 2)
    ]
    steps = step_workloads(model, small)
    after_backward = [
        replace(step, name=f"{step.name}-{AFTER_BACKWARD}", after_backward=True)
        for step in steps
        if step.micro_batches == 1
    ]
    workloads: list[Workload] = [*steps, *after_backward, *casts]
    return {workload.name: workload for workload in workloads}
