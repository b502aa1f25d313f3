"""The checked step notices a wrong step."""

import pytest
import torch

from pytorch.oracle import FLOATS, assert_refused, checked_step, trained


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "fault",
    [{"lr": 1.01e-3}, {"betas": (0.9, 0.99901)}, {"weight_decay": 0.02}, {"clip_global_norm": 1.001}],
    ids=str,
)
def test_a_slightly_wrong_step_is_noticed(dtype, fault):
    opt, _ = trained(dtype, clip_global_norm=1)

    def wrong_step():
        opt.param_groups[0].update(fault)
        opt.step()

    with pytest.raises(AssertionError, match="elements are wrong"):
        checked_step(opt, wrong_step)


def test_a_refusal_that_left_state_behind_is_noticed():
    opt, _ = trained()

    def untidy():
        opt.state[torch.ones(1)] = {}
        raise ValueError

    with pytest.raises(AssertionError):
        assert_refused(opt, untidy, ValueError)
