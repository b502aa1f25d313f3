"""A next-byte predictor: embeddings of recent bytes and of hashed n-grams feed two ReLU layers.

Most weights sit in the n-gram table, which is cheap to run, so the model learns words in seconds and the
optimizer is a real share of each step. Everything computes in the dtype of the weights it is given.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .text import Bytes

Array = NDArray[Any]
Tensors = dict[str, Array]

BYTE_VALUES = 256
CONTEXT = 8
NGRAM_LENGTHS = (2, 3, 4, 6)
LAYERS = ("hidden1", "hidden2", "output")

# The whole part of 2**64 / golden ratio: multiplying by it spreads similar keys over the high bits.
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Architecture:
    byte_width: int = 16
    ngram_rows: int = 32_768
    ngram_width: int = 64
    hidden_width: int = 512


def initial_weights(architecture: Architecture, rng: np.random.Generator) -> Tensors:
    """Random float32 weights."""

    def normal(rows: int, columns: int, deviation: float) -> Array:
        return rng.normal(0, deviation, (rows, columns)).astype(np.float32)

    weights = {
        "bytes.table": normal(BYTE_VALUES, architecture.byte_width, 0.5),
        # Small, so that an n-gram never seen in training adds little noise.
        "ngrams.table": normal(architecture.ngram_rows, architecture.ngram_width, 0.02),
    }
    fan_in = CONTEXT * architecture.byte_width + len(NGRAM_LENGTHS) * architecture.ngram_width
    widths = (architecture.hidden_width, architecture.hidden_width, BYTE_VALUES)
    for layer, fan_out in zip(LAYERS, widths, strict=True):
        weights[f"{layer}.matrix"] = normal(fan_in, fan_out, fan_in**-0.5)
        weights[f"{layer}.bias"] = np.zeros(fan_out, np.float32)
        fan_in = fan_out
    return weights


def draw_batch(text: Bytes, size: int, rng: np.random.Generator) -> Bytes:
    """Random windows, one a row: `CONTEXT` bytes, then the byte to predict."""
    windows = np.lib.stride_tricks.sliding_window_view(text, CONTEXT + 1)
    return windows[rng.integers(len(windows), size=size)]


def loss(weights: Tensors, batch: Bytes) -> float:
    """Mean cross-entropy, in nats a byte."""
    _, log_probabilities = _forward(weights, batch[:, :-1])
    return _cross_entropy(log_probabilities, batch[:, -1])


def loss_and_gradients(weights: Tensors, batch: Bytes) -> tuple[float, Tensors]:
    contexts, targets = batch[:, :-1], batch[:, -1]
    layer_inputs, log_probabilities = _forward(weights, contexts)

    upstream = np.exp(log_probabilities)
    upstream[np.arange(len(batch)), targets] -= 1
    upstream /= len(batch)

    gradients = {}
    for layer in reversed(LAYERS):
        layer_input = layer_inputs[layer]
        gradients[f"{layer}.matrix"] = layer_input.T @ upstream
        gradients[f"{layer}.bias"] = upstream.sum(axis=0)
        upstream = upstream @ weights[f"{layer}.matrix"].T
        if layer != LAYERS[0]:
            upstream *= layer_input > 0

    for table, rows in _table_rows(weights, contexts).items():
        columns = rows.shape[1] * weights[table].shape[1]
        own, upstream = upstream[:, :columns], upstream[:, columns:]
        gradients[table] = _sum_into_rows(weights[table], rows, own)
    return _cross_entropy(log_probabilities, targets), gradients


def generate(
    weights: Tensors, prompt: Bytes, length: int, rng: np.random.Generator, temperature: float = 0.6
) -> bytes:
    """Sample `length` bytes to follow a prompt of at least `CONTEXT` bytes."""
    text = np.concatenate([prompt[-CONTEXT:], np.zeros(length, np.uint8)])
    for start in range(length):
        _, log_probabilities = _forward(weights, text[None, start : start + CONTEXT])
        # The largest score after adding Gumbel noise is a draw from the softmax.
        text[start + CONTEXT] = np.argmax(log_probabilities / temperature + rng.gumbel(size=BYTE_VALUES))
    return text[CONTEXT:].tobytes()


def _table_rows(weights: Tensors, contexts: Bytes) -> Tensors:
    """The rows of each table that each context looks up, in the order the first layer sees them."""
    state = np.ones(len(contexts), np.uint64)
    hashes = []
    for length in range(1, max(NGRAM_LENGTHS) + 1):
        state = (state + contexts[:, -length]) * _HASH_MULTIPLIER
        if length in NGRAM_LENGTHS:
            hashes.append(state >> 32)
    return {"bytes.table": contexts, "ngrams.table": np.stack(hashes, axis=1) % len(weights["ngrams.table"])}


def _forward(weights: Tensors, contexts: Bytes) -> tuple[Tensors, Array]:
    """Each layer's input, and the next byte's log-probabilities."""
    looked_up = [weights[table][rows] for table, rows in _table_rows(weights, contexts).items()]
    activations = np.hstack([vectors.reshape(len(contexts), -1) for vectors in looked_up])
    layer_inputs = {}
    for layer in LAYERS:
        layer_inputs[layer] = activations
        activations = activations @ weights[f"{layer}.matrix"] + weights[f"{layer}.bias"]
        if layer != LAYERS[-1]:
            activations = np.maximum(activations, 0)
    logits = activations - activations.max(axis=1, keepdims=True)
    return layer_inputs, logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def _sum_into_rows(table: Array, rows: Array, values: Array) -> Array:
    """The gradient of `table[rows]`, in which a row may occur more than once."""
    width = table.shape[1]
    # `add.at` is several times faster on one dimension than on two.
    positions = rows.astype(np.intp)[..., None] * width + np.arange(width)
    sums = np.zeros(table.size, table.dtype)
    np.add.at(sums, positions.ravel(), values.ravel())
    return sums.reshape(table.shape)


def _cross_entropy(log_probabilities: Array, targets: Bytes) -> float:
    return -float(log_probabilities[np.arange(len(targets)), targets].mean())
