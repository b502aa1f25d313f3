"""torch.amp.GradScaler: the unscale is fused, happens once, and its overflows skip the step."""

import pytest
import torch

from fusestep.torch import AdamW, clip_grad_norm_
from pytorch.oracle import FLOATS, checked_step, contents, ones, parameters, trained

SCALE = 1024.0
unscaled_or_not = pytest.mark.parametrize("unscale", [False, True], ids=["fused", "after unscale_"])


def backward(scaler, opt, params, last_factor=1.0):
    opt.zero_grad()
    scaler.scale(sum(p.float().sin().sum() for p in params[:-1]) + params[-1].sum() * last_factor).backward()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("clips", [{}, {"clip_global_norm": 1}, {"clip_value": 0.5}], ids=str)
def test_the_step_unscales_before_it_clips_and_leaves_the_gradients_scaled(dtype, clips):
    (opt, params), scaler = trained(dtype, **clips), torch.amp.GradScaler("cpu", SCALE)
    backward(scaler, opt, params)
    checked_step(opt, lambda: scaler.step(opt), 1 / SCALE)
    assert params[-1].grad == SCALE
    # The scale is not remembered for a step without the scaler.
    checked_step(opt)


def test_gradients_that_the_user_unscaled_are_not_unscaled_again():
    (opt, params), scaler = trained(), torch.amp.GradScaler("cpu", SCALE)
    backward(scaler, opt, params)
    scaler.unscale_(opt)
    assert params[-1].grad == 1
    clip_grad_norm_(params, 1)
    checked_step(opt, lambda: scaler.step(opt))


@unscaled_or_not
@pytest.mark.parametrize("clips", [{}, {"clip_global_norm": 1}, {"clip_value": 0.5}], ids=str)
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_an_overflow_skips_the_step_and_halves_the_scale(bad, clips, unscale):
    opt, scaler = AdamW(params := parameters(), **clips), torch.amp.GradScaler("cpu", SCALE)
    history = []
    for factor in (1.0, bad, 1.0):
        backward(scaler, opt, params, factor)
        if unscale:
            scaler.unscale_(opt)
        before = contents(opt)
        scaler.step(opt)
        scaler.update()
        history.append((opt.last_step.skipped, contents(opt) == before, scaler.get_scale()))
    assert history == [(False, False, SCALE), (True, True, SCALE / 2), (False, False, SCALE / 2)]
    assert [entry["step"] for entry in opt.state.values()] == [2] * 3


@unscaled_or_not
def test_a_growing_scale_changes_no_bit(unscale):
    # Scaling by a power of two is exact.
    def run(scaler):
        opt = AdamW(params := parameters(), clip_global_norm=1)
        for _ in range(4):
            backward(scaler, opt, params)
            if unscale:
                scaler.unscale_(opt)
            scaler.step(opt)
            scaler.update()
        return contents(opt), opt.last_step.grad_norm

    scaler = torch.amp.GradScaler("cpu", SCALE, growth_interval=1)
    assert run(scaler) == run(torch.amp.GradScaler("cpu", enabled=False))
    assert scaler.get_scale() == 16 * SCALE


def test_an_overflow_at_the_first_step_or_in_one_of_two_optimizers_is_contained():
    params, scaler = [ones(), ones()], torch.amp.GradScaler("cpu", SCALE)
    healthy, overflowed = (AdamW([param]) for param in params)
    healthy.zero_grad()
    backward(scaler, overflowed, params, torch.inf)
    scaler.step(overflowed)
    checked_step(healthy, lambda: scaler.step(healthy), 1 / SCALE)
    scaler.update()
    assert (params[1] == 1).all()
    backward(scaler, overflowed, params)
    checked_step(overflowed, lambda: scaler.step(overflowed), 2 / SCALE)
    assert overflowed.state[params[1]]["step"] == 1


def test_float16_autocast_backs_off_until_the_gradients_fit():
    def scales(cls):
        torch.manual_seed(0)
        model, scaler = torch.nn.Linear(4, 2), torch.amp.GradScaler("cpu", 2.0**18)
        opt, seen = cls(model.parameters()), []
        for _ in range(6):
            opt.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.ones(1, 4)).float().sum()
            scaler.scale(loss).backward()
            scaler.step(opt)
            scaler.update()
            seen.append(scaler.get_scale())
        return seen, opt.state[model.weight]["step"].item()

    assert scales(AdamW) == scales(torch.optim.AdamW) == ([2**17, 2**16, *[2**15] * 4], 3)
