"""Thirty steps of the real distilgpt2 follow the loss curve of PyTorch's clip_grad_norm_ and AdamW.

Each run uses its own gradients, and no forward error bound survives thirty passes through a transformer. So
each tolerance comes from PyTorch's curves alone, and a control with a known fault has to break it.
"""

import copy

import pytest
import torch

from bench.widening import fast_bfloat16_products
from fusestep.testing._bounds import gamma
from fusestep.testing._floats import BF16
from fusestep.torch import AdamW
from support.pretrained import distilgpt2, frugal

STEPS, LR, DECAY, MAX_NORM = 30, 5e-6, 0.1, 1.0
TEXT = "An optimizer step does almost no arithmetic."


@pytest.fixture(scope="module")
def pretrained():
    with frugal():
        yield distilgpt2(torch.bfloat16, TEXT)


def ours(params):
    return AdamW(params, LR, weight_decay=DECAY, clip_global_norm=MAX_NORM).step


def pytorch(params, lr=LR):
    opt = torch.optim.AdamW(params, lr, weight_decay=DECAY, fused=True)

    def step():
        assert torch.nn.utils.clip_grad_norm_(params, MAX_NORM) > MAX_NORM
        opt.step()

    return step


def pytorch_with_masters(params):
    masters = [param.detach().float() for param in params]
    for master in masters:
        master.grad = torch.empty_like(master)
    update = pytorch(masters)

    @torch.no_grad()
    def step():
        torch._foreach_copy_([master.grad for master in masters], [param.grad for param in params])
        update()
        torch._foreach_copy_(params, masters)

    return step


def losses(pretrained, dtype, make_step):
    """Lazily, so that a control can stop as soon as it has strayed."""
    model, tokens = copy.deepcopy(pretrained[0]).to(dtype), pretrained[1]
    # Fine-tuning the top takes a third of the time. test_distilgpt2.py trains every layer.
    head = model.requires_grad_(False).lm_head.weight.float()
    step = make_step(list(model.transformer.h[-2:].requires_grad_().parameters()))
    for _ in range(STEPS):
        model.zero_grad()
        with fast_bfloat16_products():
            # These logits are near -100, where bfloat16's spacing of 0.5 would drown the curve in noise.
            hidden = model.transformer(tokens[:, :-1]).last_hidden_state[0]
            logits = torch.nn.functional.linear(hidden.float(), head)
            loss = torch.nn.functional.cross_entropy(logits, tokens[0, 1:])
            loss.backward()
        step()
        yield loss.item()


def gaps(curve, expected):
    return (abs(a - b) for a, b in zip(curve, expected, strict=True))


def test_float32_follows_pytorchs_curve(pretrained):
    expected = list(losses(pretrained, torch.float32, pytorch))
    # A hundredth of what an average step gains.
    tolerance = (expected[0] - expected[-1]) / (STEPS - 1) / 100
    assert max(gaps(losses(pretrained, torch.float32, ours), expected)) <= tolerance

    slightly_fast = losses(pretrained, torch.float32, lambda params: pytorch(params, 1.01 * LR))
    assert any(gap > tolerance for gap in gaps(slightly_fast, expected))


def test_bfloat16_follows_the_curve_of_a_float32_master(pretrained):
    expected = list(losses(pretrained, torch.bfloat16, pytorch_with_masters))
    # Masters that differ in their last bit can round to different weights, after which each run's forward
    # pass has rounding errors of its own. Allow each the least that bfloat16 could: one rounding of the loss.
    tolerance = gamma(2, BF16) * min(expected)
    assert max(gaps(losses(pretrained, torch.bfloat16, ours), expected)) <= tolerance

    without_master = losses(pretrained, torch.bfloat16, pytorch)
    assert any(gap > tolerance for gap in gaps(without_master, expected))
