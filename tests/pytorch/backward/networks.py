"""A small network with the parameters that make hooks hard, and the two backward modes."""

import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fusestep.torch import AdamW

MODES = ("accumulate_in_backward", "step_in_backward")
each_mode = pytest.mark.parametrize("mode", MODES)


class Network(nn.Module):
    """`shared` is used twice, `frozen` has no gradient, and `rare` has one only on request."""

    def __init__(self, dtype=torch.float32, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.frozen = nn.Linear(5, 40), nn.Linear(40, 40).requires_grad_(False)
        self.shared, self.rare = nn.Linear(40, 40), nn.Linear(40, 40)
        self.reentrant = reentrant
        self.to(dtype)

    def forward(self, x, rare=False):
        x = self.frozen(self.first(x.to(self.first.weight.dtype)))
        for layer in (self.shared, *[self.rare] * rare, self.shared):
            x = layer(x) if self.reentrant is None else checkpoint(layer, x, use_reentrant=self.reentrant)
            x = x.tanh()
        return x.square().sum()


def data(seed):
    return torch.randn(3, 5, generator=torch.Generator().manual_seed(seed))


def backward(model, seed, scale=1.0):
    (model(data(seed), rare=seed % 3 == 1) * scale).backward()


def optimizer_for(model, kind=AdamW, **options):
    """With two groups, and an infinite clip unless it is given another."""
    params = list(model.parameters())
    clip = {} if any(key.startswith("clip") for key in options) else {"clip_global_norm": math.inf}
    return kind([{"params": params[:3]}, {"params": params[3:], "lr": 0.02}], lr=0.01, **clip, **options)


def in_mode(mode, dtype=torch.float32, **options):
    """A network, its optimizer, and the mode's handle. With no mode it is an ordinary optimizer."""
    model = Network(dtype)
    optimizer = optimizer_for(model, **options)
    return model, optimizer, mode and getattr(optimizer, mode)(model)


def train(model, optimizer, seeds):
    for seed in seeds:
        backward(model, seed)
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def outcome(optimizer):
    """All that the latest step reported, without the parameters' identities."""
    step = optimizer.last_step
    return step.skipped, step.grad_norm, step.tensor_norms and list(step.tensor_norms.values())
