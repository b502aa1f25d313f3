"""fusestep.torch follows a model that moves between the CPU and a GPU in mid-training."""

import pytest
import torch

from fusestep.torch import AdamW
from support import gpus


def step(opt, param):
    param.grad = torch.ones_like(param)
    opt.step()
    param.grad = None


@pytest.mark.parametrize("name", ["emulated-torch", pytest.param("gpu-torch", marks=gpus.needs_gpu)])
def test_the_state_goes_to_the_gpu_and_back_with_its_parameter(name):
    param, twin = (torch.nn.Parameter(torch.linspace(-1, 1, 50)) for _ in range(2))
    opt, at_home = AdamW([param], clip_global_norm=1), AdamW([twin], clip_global_norm=1)
    step(opt, param)
    with gpus.opened(name) as gpu:
        param.data = gpu.put(param.detach().numpy())
        step(opt, param)
        assert opt.state[param]["exp_avg"].device == param.device
        weights = gpu.get(param)
    param.data = torch.from_numpy(weights)
    step(opt, param)
    for _ in range(3):
        step(at_home, twin)
    assert opt.state[param]["step"] == 3 and torch.equal(param, twin)
