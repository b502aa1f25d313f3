"""A cheap backward pass, which leaves gradients and threads as the backward pass of a model does."""

import torch
from torch.autograd.graph import get_gradient_edge

from fusestep._bench.inputs import Array
from fusestep._bench.runners.torch_arrays import as_read_only_tensor

_LAYER_WIDTH = 512


class Backward:
    """Autograd over one product for each parameter, which gives the very gradients it is asked for."""

    def __init__(self, params: list[torch.Tensor]) -> None:
        # Autograd comes last to what was recorded first. So the pass ends in this layer's matrix product,
        # which takes every thread even where the parameters are too small to.
        self.first_layer = torch.ones(_LAYER_WIDTH, _LAYER_WIDTH, requires_grad=True)
        self._activations = torch.ones(_LAYER_WIDTH // 4, _LAYER_WIDTH)
        self._roots = [get_gradient_edge(self._activations @ self.first_layer)]
        # An edge keeps the graph without the product's memory, and so one forward pass serves every step.
        self._roots += [get_gradient_edge(param.requires_grad_() * 1) for param in params]

    def run(self, grads: list[Array]) -> None:
        """Leave a new tensor with each of these values in `.grad`, which must be None."""
        upstream = [self._activations, *map(as_read_only_tensor, grads)]
        torch.autograd.backward(self._roots, upstream, retain_graph=True)
