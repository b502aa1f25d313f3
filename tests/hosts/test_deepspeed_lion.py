"""The kit finds the one way in which DeepSpeed's Lion differs from optax's."""

import numpy as np
import pytest
import torch
from deepspeed.ops.lion import DeepSpeedCPULion

import fusestep as fs


def test_the_kit_reports_that_deepspeeds_lion_moves_idle_weights():
    # One optimizer serves every call, since making one looks for its compiled kernel again.
    optimizer = DeepSpeedCPULion([torch.zeros(1)])

    def update(p, g, m, *, step, lr, betas, weight_decay):
        param = torch.from_numpy(p)
        param.grad = torch.from_numpy(g)
        optimizer.param_groups[0].update(params=[param], lr=lr, betas=betas, weight_decay=weight_decay)
        optimizer.state = {param: {"step": step - 1, "exp_avg": torch.from_numpy(m)}}
        optimizer.step()

    def unless_idle(p, g, m, **options):
        idle, before = (g == 0) & (m == 0), p.copy()
        update(p, g, m, **options)
        p[...] = np.where(idle, before * (1 - options["lr"] * options["weight_decay"]), p)

    options = {"hyper": {"weight_decay": 0.1}, "layouts": "contiguous", "finite": True, "examples": 20}
    with pytest.raises(AssertionError, match="an idle weight, whose gradient and state are zero, moves"):
        fs.testing.check_rule(update, fs.rules.lion, **options)
    fs.testing.check_rule(unless_idle, fs.rules.lion, **options)
