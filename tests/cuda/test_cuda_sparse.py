"""Sparse gradients are for the CPU, and say so."""

import numpy as np
import pytest
import torch

import fusestep as fs
import fusestep.torch
from fusestep.testing._floats import F32


def test_a_sparse_gradient_for_an_array_on_a_gpu_is_refused(gpu):
    table, m, v = (gpu.put(np.ones((4, 2), F32)) for _ in range(3))
    grad, opt = fs.IndexedSlices(np.ones((1, 2), F32), [1]), fs.AdamW(table, lazy_rows=True)
    for call in (
        lambda: opt.step(grad),
        lambda: opt.accumulate(grad),
        lambda: fs.accumulate(table, grad),
        lambda: fs.adamw_update(table, grad, m, v, step=1),
    ):
        with pytest.raises(ValueError, match="sparse gradients work on the CPU only"):
            call()
    assert (gpu.get(table) == 1).all()
    opt.step(gpu.put(np.ones((4, 2), F32)))
    assert (gpu.get(table) < 1).all()


def test_a_sparse_embedding_on_a_gpu_is_refused(real_gpu):
    table = torch.nn.Embedding(4, 2, sparse=True, device="cuda")
    table(torch.tensor([1], device="cuda")).sum().backward()
    with pytest.raises(ValueError, match="sparse=False"):
        fusestep.torch.AdamW(table.parameters()).step()
