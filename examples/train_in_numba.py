"""Fits a softmax classifier inside one `@njit` function, with accumulation and a clip by global norm.

python examples/train_in_numba.py
"""

import math

import numpy as np
from numba import njit
from numpy.typing import NDArray

from fusestep.numba import accumulate, adamw_update

Floats = NDArray[np.float32]

FEATURES, CLASSES, SAMPLES = 20, 5, 2048
MICRO_BATCHES, BATCH = 4, 16
MAX_NORM = 1.0


@njit()
def backward(weights: Floats, inputs: Floats, labels: NDArray[np.int64], grad: Floats) -> float:
    """Writes the gradient of the mean cross-entropy, and returns that loss."""
    grad.fill(0)
    loss, scores = 0.0, np.empty(CLASSES)
    for sample in range(len(inputs)):
        total = 0.0
        for c in range(CLASSES):
            logit = 0.0
            for f in range(FEATURES):
                logit += weights[c, f] * inputs[sample, f]
            scores[c] = math.exp(logit)
            total += scores[c]
        loss -= math.log(scores[labels[sample]] / total)
        for c in range(CLASSES):
            error = scores[c] / total - (c == labels[sample])
            for f in range(FEATURES):
                grad[c, f] += error * inputs[sample, f] / len(inputs)
    return loss / len(inputs)


@njit()
def train(weights: Floats, inputs: Floats, labels: NDArray[np.int64], steps: int) -> NDArray[np.float64]:
    """Returns each step's loss."""
    m, v = np.zeros_like(weights), np.zeros_like(weights)
    grad, mean_grad = np.empty_like(weights), np.empty_like(weights)
    losses, first, norm = np.zeros(steps), 0, 0.0
    for step in range(1, steps + 1):
        for micro_batch in range(MICRO_BATCHES):
            batch = slice(first, first + BATCH)
            losses[step - 1] += backward(weights, inputs[batch], labels[batch], grad) / MICRO_BATCHES
            norm = accumulate(mean_grad, grad, scale=1 / MICRO_BATCHES, overwrite=micro_batch == 0)
            first = (first + BATCH) % len(inputs)
        clip = 1.0 if norm <= MAX_NORM else MAX_NORM / norm
        adamw_update(weights, mean_grad, m, v, step=step, lr=0.03, grad_multiplier=clip)
    return losses


def main() -> None:
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((SAMPLES, FEATURES), np.float32)
    labels = (inputs @ rng.standard_normal((FEATURES, CLASSES))).argmax(axis=1)
    weights = np.zeros((CLASSES, FEATURES), np.float32)
    losses = train(weights, inputs, labels, 500)
    accuracy = np.mean((inputs @ weights.T).argmax(axis=1) == labels)
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}, accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
