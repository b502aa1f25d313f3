"""What an install must be able to do: clipped bfloat16 steps, a checkpoint and a resume.

python main_job.py c numba jax torch

Two tensors of ones have the gradients 3s and -4s throughout, where s changes from step to step. The clip
takes s out again, and a constant gradient moves a weight by lr a step: too little for bfloat16 alone.
"""

import functools
import sys
import tempfile
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

import fusestep as fs

SIDE, STEPS, LR = 256, 100, 1e-4
SHAPE = (SIDE, SIDE)
OPTIONS = {"weight_decay": 0.0, "clip_global_norm": 1.0}
SLOPES = (3.0, -4.0)
# 1 -+ STEPS * LR, and the nearest bfloat16 of each.
MASTERS, WEIGHTS = (0.99, 1.01), (0.98828125, 1.0078125)
# A step rounds the master by half an ulp, and eps shortens it by its ratio to the clipped gradient. The other
# roundings are of the step itself, by far less than that ratio.
MASTER_TOLERANCE = STEPS * (2.0**-24 + LR * 2 * 1e-8 / (0.6 / SIDE))


def ones():
    return [np.ones(SHAPE, bfloat16) for _ in SLOPES]


def scale_at(step):
    return 4.0 ** (step % 5)


def gradients_at(step):
    return [np.full(SHAPE, slope * scale_at(step), bfloat16) for slope in SLOPES]


class Arrays:
    def __init__(self, backend):
        self.params = ones()
        self.optimizer = fs.AdamW(self.params, LR, backend=backend, **OPTIONS)

    def step(self, grads):
        return self.optimizer.step(grads).grad_norm

    def save(self, path):
        np.save(path / "weights.npy", np.stack(self.params).view(np.uint16))
        self.optimizer.save(path / "optimizer.safetensors")

    def load(self, path):
        for param, bits in zip(self.params, np.load(path / "weights.npy"), strict=True):
            param[...] = bits.view(bfloat16)
        self.optimizer.load(path / "optimizer.safetensors")

    def weights(self):
        return self.params

    def state(self):
        for master, expected in zip(self.optimizer.master_weights(), MASTERS, strict=True):
            np.testing.assert_allclose(master, expected, rtol=0, atol=MASTER_TOLERANCE)
        return list(self.optimizer.state_dict().values())


class Jax:
    def __init__(self):
        import jax

        self.jax = jax
        tx = fs.jax.adamw(LR, backend="custom_call", **OPTIONS)
        params = jax.device_put(ones())
        self.tree, self.update = (params, tx.init(params)), jax.jit(tx.step)

    def step(self, grads):
        params, state = self.tree
        self.tree = self.update(params, grads, state)
        return float(self.tree[1].grad_norm)

    def save(self, path):
        np.savez(path / "tree.npz", *(np.frombuffer(leaf.tobytes(), np.uint8) for leaf in self.state()))

    def load(self, path):
        with np.load(path / "tree.npz") as file:
            pairs = zip(file.values(), self.state(), strict=True)
            leaves = [saved.view(leaf.dtype).reshape(leaf.shape) for saved, leaf in pairs]
        self.tree = self.jax.tree.unflatten(self.jax.tree.structure(self.tree), leaves)

    def weights(self):
        return self.tree[0]

    def state(self):
        return [np.asarray(leaf) for leaf in self.jax.tree.leaves(self.tree)]


class Torch:
    def __init__(self):
        import torch

        self.torch = torch
        self.params = torch.nn.ParameterList(torch.ones(SHAPE, dtype=torch.bfloat16) for _ in SLOPES)
        self.optimizer = fs.torch.AdamW(self.params, LR, **OPTIONS)
        assert fs.info()["batch_reader"] == "available", fs.info()

    def step(self, grads):
        for param, grad in zip(self.params, grads, strict=True):
            param.grad = self.torch.from_numpy(grad.view(np.int16)).view(param.dtype)
        self.optimizer.step()
        return self.optimizer.last_step.grad_norm

    def save(self, path):
        self.torch.save([self.params.state_dict(), self.optimizer.state_dict()], path / "all.pt")

    def load(self, path):
        weights, state = self.torch.load(path / "all.pt")
        self.params.load_state_dict(weights)
        self.optimizer.load_state_dict(state)

    def weights(self):
        return [param.detach().float().numpy() for param in self.params]

    def state(self):
        states = [self.optimizer.state[param] for param in self.params]
        return [state[name].numpy() for state in states for name in sorted(state)]


def train(trainer, steps):
    for step in steps:
        np.testing.assert_equal(trainer.step(gradients_at(step)), 5 * SIDE * scale_at(step))


def check(new_trainer):
    unbroken, resumed = new_trainer(), new_trainer()
    train(unbroken, range(STEPS // 2))
    with tempfile.TemporaryDirectory() as folder:
        unbroken.save(Path(folder))
        resumed.load(Path(folder))
    for trainer in (unbroken, resumed):
        train(trainer, range(STEPS // 2, STEPS))
        for weight, expected in zip(trainer.weights(), WEIGHTS, strict=True):
            np.testing.assert_array_equal(np.asarray(weight, np.float32), expected)
    for one, other in zip(unbroken.state(), resumed.state(), strict=True):
        np.testing.assert_array_equal(one, other)


TRAINERS = {
    "c": functools.partial(Arrays, "c"),
    "numba": functools.partial(Arrays, "numba"),
    "jax": Jax,
    "torch": Torch,
}

if __name__ == "__main__":
    assert fs.info()["batch_reader"] == "available", fs.info()
    for name in sys.argv[1:]:
        check(TRAINERS[name])
        print(name, "passed")
