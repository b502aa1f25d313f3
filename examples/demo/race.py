"""Times fusestep and plain NumPy on the same weights and gradients, and checks that they agree."""

import math
import statistics
import time
from dataclasses import dataclass

import numpy as np

import fusestep as fs

from .baseline import NumpyAdamW
from .model import Tensors
from .training import BETAS, Trainer, adamw_options

ROUNDS = 15
WARM_UP_ROUNDS = 2

_FLOAT32_ROUNDOFF = 2.0**-24
_BFLOAT16_ROUNDOFF = 2.0**-8


@dataclass(frozen=True)
class RaceResult:
    """Median seconds a step, and how far apart the weights ended."""

    numpy_seconds: float
    fusestep_seconds: dict[int, float]  # by thread count
    steps: int
    largest_difference: float  # between the float32 masters
    bound: float
    agree: bool


class _Runner:
    """An optimizer with its own copy of the weights."""

    def __init__(self, kind: type[fs.AdamW | NumpyAdamW], weights: Tensors, lr: float) -> None:
        self.weights = {name: weight.copy() for name, weight in weights.items()}
        self.optimizer = kind(self.weights, lr=lr, **adamw_options(weights))
        self._seconds: list[float] = []

    def step(self, micro_batches: list[Tensors]) -> None:
        started = time.perf_counter()
        for gradients in micro_batches:
            self.optimizer.accumulate(gradients)
        self.optimizer.step(grad_multiplier=1 / len(micro_batches))
        self._seconds.append(time.perf_counter() - started)

    def median_seconds(self) -> float:
        # The first rounds pay for page faults and for starting threads.
        return statistics.median(self._seconds[WARM_UP_ROUNDS:])


def race(trainer: Trainer, seconds: float = math.inf) -> RaceResult:
    """Step copies of the trainer's weights in turn, in shuffled order, for at most about `seconds`.

    All get the same gradients: fed their own, one rounding would send them down different paths.
    """
    settings = trainer.settings
    default_threads = fs.get_num_threads()
    plain = _Runner(NumpyAdamW, trainer.weights, settings.lr)
    # NumPy works on one thread, so one thread is the like-for-like figure.
    fused = {threads: _Runner(fs.AdamW, trainer.weights, settings.lr) for threads in (1, default_threads)}
    turns = [(1, plain), *fused.items()]
    micro_batches = [trainer.empty_gradients() for _ in range(settings.micro_batches)]
    rng = np.random.default_rng(settings.seed)

    deadline = time.monotonic() + seconds
    try:
        for steps in range(1, ROUNDS + 1):
            for gradients in micro_batches:
                trainer.backward(gradients)
            for turn in rng.permutation(len(turns)):
                threads, runner = turns[turn]
                fs.set_num_threads(threads)
                runner.step(micro_batches)
            if steps > WARM_UP_ROUNDS and time.monotonic() > deadline:
                break
    finally:
        fs.set_num_threads(default_threads)

    expected = plain.optimizer.master_weights()
    difference = float(np.max([_distance(r.optimizer.master_weights(), expected) for r in fused.values()]))
    bound = _rounding_bound(trainer.weights, settings.lr, steps)
    return RaceResult(
        numpy_seconds=plain.median_seconds(),
        fusestep_seconds={threads: runner.median_seconds() for threads, runner in fused.items()},
        steps=steps,
        largest_difference=difference,
        bound=bound,
        agree=difference <= bound and all(_weights_follow_masters(runner) for _, runner in turns),
    )


def _distance(left: Tensors, right: Tensors) -> float:
    # NumPy's maximum keeps a NaN, where Python's may drop it.
    return float(np.max([np.abs(left[name] - right[name]).max() for name in left]))


def _weights_follow_masters(runner: _Runner) -> bool:
    return all(
        np.all(np.abs(runner.weights[name] - master) <= _BFLOAT16_ROUNDOFF * np.abs(master))
        for name, master in runner.optimizer.master_weights().items()
    )


def _rounding_bound(weights: Tensors, lr: float, steps: int) -> float:
    """How far apart rounding can put two float32 masters that start at `weights`, to first order."""
    beta1, beta2 = BETAS
    largest_weight = max(float(np.abs(weight).max()) for weight in weights.values())
    # The sums are equal, bit for bit. NumPy's norm adds one row's squares in float32, and the root halves
    # that error; the clip factor passes it on to m and to sqrt(v).
    clip_roundings = max(weight.shape[-1] for weight in weights.values())
    bound = 0.0
    for t in range(1, steps + 1):
        # Cauchy-Schwarz limits |m| / sqrt(v), and so any error relative to their terms.
        ratio = (1 - beta1) * math.sqrt(sum((beta1**2 / beta2) ** age for age in range(t)) / (1 - beta2))
        largest_update = lr * ratio * math.sqrt(1 - beta2**t) / (1 - beta1**t)
        largest_weight += largest_update
        # On each side a term of m or v is rounded three times a step (coefficient, product, sum), and fewer
        # than 16 roundings bring the gradient in and the quotient out. The root halves those of v.
        update_roundings = clip_roundings + 2 * (1.5 * 3 * t + 16)
        # Each side rounds the decay factor, the decayed weight and the new weight.
        weight_roundings = 2 * 3
        bound += _FLOAT32_ROUNDOFF * (update_roundings * largest_update + weight_roundings * largest_weight)
    return bound
