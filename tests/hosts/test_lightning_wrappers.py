"""What users call on Lightning's wrappers, which derive from the optimizer's class, acts on the optimizer."""

import lightning
import pytest
import torch
from lightning.pytorch.core.optimizer import LightningOptimizer

from fusestep.torch import AdamW


def by_fabric(optimizer):
    return lightning.Fabric(accelerator="cpu").setup_optimizers(optimizer)


each_wrapper = pytest.mark.parametrize("wrap", [LightningOptimizer, by_fabric])


@each_wrapper
def test_a_scalers_skip_that_is_read_through_the_wrapper_shows_on_both_and_only_once(wrap):
    param, scaler = torch.nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu")
    wrapper, skips = wrap(optimizer := AdamW([param])), []
    for factor in (1, torch.inf, 1):
        optimizer.zero_grad()
        scaler.scale(param.sum() * factor).backward(), scaler.step(optimizer), scaler.update()
        skips.append((wrapper.last_step.skipped, optimizer.last_step.skipped))
    assert skips == [(False, False), (True, True), (False, False)] and wrapper.skipped_steps == 1


@each_wrapper
@pytest.mark.parametrize("mode", ["accumulate_in_backward", "step_in_backward"])
def test_a_mode_that_is_turned_on_through_the_wrapper_reaches_the_step(wrap, mode):
    model = torch.nn.Linear(2, 1, bias=False)
    optimizer = AdamW(model.parameters(), clip_global_norm=torch.inf)
    with getattr(wrap(optimizer), mode)(model):
        model(torch.tensor([3.0, 4])).backward()
        optimizer.step()
    assert optimizer.last_step.grad_norm == 5
