"""Mixed-precision training with fusestep. Start reading at `Trainer.run`."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

import fusestep as fs

from . import model
from .model import Architecture, Tensors
from .text import Corpus

BETAS = (0.9, 0.99)
EPS = 1e-8
WEIGHT_DECAY = 0.1
MAX_GRADIENT_NORM = 1.0
WARM_UP_SHARE = 0.05
# Capped, because the deadline may end a run long before its last step.
MAX_WARM_UP_STEPS = 30
COOL_DOWN_SHARE = 0.5
HELD_OUT_WINDOWS = 4096


@dataclass(frozen=True)
class Settings:
    steps: int = 600
    seconds: float = 40.0  # `math.inf` makes a run depend on its seed alone
    lr: float = 4e-3
    micro_batches: int = 4
    micro_batch_size: int = 128
    seed: int = 0
    architecture: Architecture = field(default_factory=Architecture)


@dataclass(frozen=True)
class Step:
    loss: float
    lr: float
    grad_norm: float | None
    progress: float  # of the steps or of the time, whichever is further on; 1 at the last step


def learning_rate(settings: Settings, step: int, elapsed: float) -> float:
    """Warm up, hold, then fall to zero at whichever comes first: the last step or the deadline.

    The clock has no say until the cool-down, so a run that is comfortably in time is reproducible.
    """
    warm_up = (step + 1) / min(WARM_UP_SHARE * settings.steps, MAX_WARM_UP_STEPS)
    left = 1 - max(step / settings.steps, elapsed / settings.seconds)
    return settings.lr * max(0.0, min(1.0, warm_up, left / COOL_DOWN_SHARE))


def adamw_options(weights: Tensors) -> dict[str, Any]:
    """Every hyper-parameter but the learning rate."""
    return {
        "betas": BETAS,
        "eps": EPS,
        "weight_decay": {name: 0.0 if name.endswith(".bias") else WEIGHT_DECAY for name in weights},
        "clip_global_norm": MAX_GRADIENT_NORM,
    }


class Trainer:
    """A fresh model with bfloat16 weights, and its optimizer. Extra keywords go to `fusestep.AdamW`."""

    def __init__(self, corpus: Corpus, settings: Settings, **overrides: Any) -> None:
        self.corpus = corpus
        self.settings = settings
        self._rng = np.random.default_rng(settings.seed)
        self._elapsed = 0.0
        # NumPy has no fast bfloat16 matrix product, so the model computes on a float32 copy.
        self.compute_weights = model.initial_weights(settings.architecture, self._rng)
        self.weights: Tensors = {name: fs.cast(w, bfloat16) for name, w in self.compute_weights.items()}
        self._refresh_compute_weights()
        options = {"lr": self._learning_rate, **adamw_options(self.weights), **overrides}
        self.optimizer = fs.AdamW(self.weights, **options)
        # The same windows for every seed, so that runs can be compared.
        self._held_out = model.draw_batch(corpus.held_out, HELD_OUT_WINDOWS, np.random.default_rng(0))

    def run(self) -> Iterator[Step]:
        """Train until the steps or the seconds are spent, yielding after each step."""
        settings = self.settings
        started = time.monotonic()
        gradients = self.empty_gradients()
        for done in range(1, settings.steps + 1):
            lr = self._learning_rate(self.optimizer.steps)
            loss = 0.0
            for _ in range(settings.micro_batches):
                loss += self.backward(gradients) / settings.micro_batches
                self.optimizer.accumulate(gradients)
            result = self.optimizer.step(grad_multiplier=1 / settings.micro_batches)
            self._refresh_compute_weights()

            self._elapsed = time.monotonic() - started
            progress = min(1.0, max(done / settings.steps, self._elapsed / settings.seconds))
            yield Step(loss, lr, result.grad_norm, progress)
            if progress == 1:
                return

    def empty_gradients(self) -> Tensors:
        return {name: np.empty_like(weight) for name, weight in self.weights.items()}

    def backward(self, out: Tensors) -> float:
        """Write a fresh micro-batch's bfloat16 gradients to `out`, and return its loss."""
        batch = model.draw_batch(self.corpus.training, self.settings.micro_batch_size, self._rng)
        loss, gradients = model.loss_and_gradients(self.compute_weights, batch)
        for name, gradient in gradients.items():
            fs.cast(gradient, bfloat16, out=out[name])
        return loss

    def held_out_loss(self) -> float:
        return model.loss(self.compute_weights, self._held_out)

    def _learning_rate(self, step: int) -> float:
        return learning_rate(self.settings, step, self._elapsed)

    def _refresh_compute_weights(self) -> None:
        for name, weight in self.weights.items():
            fs.cast(weight, np.float32, out=self.compute_weights[name])
