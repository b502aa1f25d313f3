"""Each front end behind the same four methods. Gradients are constant, so the state follows from its count.

`state` gives that count and everything that a checkpoint restores.
"""

import functools
import pickle

import jax
import numpy as np
import torch

import fusestep as fs
import fusestep.distribute
import fusestep.jax
import fusestep.torch
from support.snapshots import snapshot

SIZES = (40, 3)
GRADS = [np.linspace(-1, 2, size, dtype=np.float32) for size in SIZES]


def ones():
    return [np.ones(size, np.float32) for size in SIZES]


class Arrays:
    def __init__(self):
        self.weights = ones()
        self.optimizer = fs.AdamW(self.weights, clip_global_norm=1)
        self.save, self.load = self.optimizer.save, self.optimizer.load

    def step(self):
        self.optimizer.step(GRADS)

    def state(self):
        return self.optimizer.steps, snapshot(self.optimizer)


class Variables:
    def __init__(self):
        self.weights = [fs.Variable(weight, name=f"w{at}") for at, weight in enumerate(ones())]
        self.optimizer = fs.AdamWeightDecay(global_clipnorm=1)

    def step(self):
        self.optimizer.apply_gradients(zip(GRADS, self.weights, strict=True))

    def save(self, path):
        self.optimizer.save(path, self.weights)

    def load(self, path):
        self.optimizer.load(path, self.weights)

    def _moment(self, weight, name):
        try:
            return self.optimizer.get_slot(weight, name)
        except KeyError:  # slots that are not yet made count as zeros
            return np.zeros(weight.shape, np.float32)

    def state(self):
        moments = [self._moment(weight, name) for weight in self.weights for name in "mv"]
        return int(self.optimizer.iterations), snapshot([self.weights, moments])


@functools.cache
def _strategy():
    """One for all trainers, so that the step is compiled once."""
    return fs.distribute.MirroredStrategy(jax.devices()[:2])


class Replicas(Variables):
    def __init__(self):
        with _strategy().scope():
            super().__init__()
        self.step = _strategy().function(super().step)


class PyTorch:
    def __init__(self):
        self.weights = list(map(torch.from_numpy, ones()))
        for weight, grad in zip(self.weights, GRADS, strict=True):
            weight.grad = torch.from_numpy(grad)
        self.optimizer = fusestep.torch.AdamW(self.weights, clip_global_norm=1)
        self.step = self.optimizer.step

    def save(self, path):
        state = self.optimizer.state_dict()
        torch.save(state, path)

    def load(self, path):
        self.optimizer.load_state_dict(torch.load(path))

    def state(self):
        """Entries that are not yet made count as zeros."""
        entries = [self.optimizer.state.get(weight, {}) for weight in self.weights]
        counts = [int(entry.get("step", 0)) for entry in entries]
        moments = [
            np.asarray(entry.get(name, np.zeros(size, np.float32)))
            for entry, size in zip(entries, SIZES, strict=True)
            for name in ("exp_avg", "exp_avg_sq")
        ]
        return counts[0], (counts, snapshot(moments))


class Jax:
    """Its state is a value, which the caller replaces. So only tracing a step runs any of the package."""

    def __init__(self):
        self.tx = fusestep.jax.adamw(1e-3, clip_global_norm=1)
        self.tree = ones(), self.tx.init(ones())

    @property
    def weights(self):
        return list(map(np.asarray, self.tree[0]))

    def step(self):
        self.tree = self.tx.step(self.tree[0], GRADS, self.tree[1])

    def save(self, path):
        path.write_bytes(pickle.dumps(jax.device_get(self.tree)))

    def state(self):
        return int(self.tree[1].count), snapshot(list(map(np.asarray, jax.tree.leaves(self.tree))))
