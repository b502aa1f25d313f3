"""torch.amp.GradScaler unscales and skips for this optimizer as it does for PyTorch's."""

import pickle

import pytest
import torch

from fusestep.torch import AdamW, clip_grad_norm_
from pytorch.oracle import assert_refused, checked_step, contents, each_dtype, ones, parameters, trained

SCALE = 1024.0
unscaled_or_not = pytest.mark.parametrize("unscale", [False, True], ids=["step alone", "after unscale_"])


def backward(scaler, opt, params, last_factor=1.0, set_to_none=True):
    opt.zero_grad(set_to_none)
    scaler.scale(sum(p.float().sin().sum() for p in params[:-1]) + params[-1].sum() * last_factor).backward()


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


@each_dtype
@pytest.mark.parametrize("wrap", [lambda opt: opt, Forwarding], ids=["bare", "forwarded"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_it_steps_as_with_the_true_gradients_and_leaves_those_behind(dtype, wrap, set_to_none):
    (opt, params), (twin, twins) = (trained(dtype, clip_global_norm=1) for _ in range(2))
    scaler = torch.amp.GradScaler("cpu", SCALE)
    for _ in range(2):
        backward(scaler, opt, params, set_to_none=set_to_none)
        assert all(param.grad.dtype == dtype for param in params)
        for param, other in zip(params, twins, strict=True):
            other.grad = param.grad.clone()
        scaler.step(wrap(opt)), scaler.update()
        # Scaling by a power of two is exact.
        twin.step(grad_multiplier=1 / SCALE)
        assert contents(opt) == contents(twin) and params[-1].grad == 1


def test_a_float16_gradient_too_small_for_float16_arrives_whole():
    opt, scaler = (
        AdamW([param := ones((1,), torch.float16)], betas=(0, 0)),
        torch.amp.GradScaler("cpu", 2.0**20),
    )
    param.grad = None
    scaler.scale(param.float().sum() * 2.0**-30).backward()
    scaler.step(opt)
    assert opt.state[param]["exp_avg"] == 2.0**-30


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("how", ["hook", "subclass"])
def test_code_before_the_step_sees_true_gradients_and_the_step_before(how, dtype):
    param, seen = ones(dtype=dtype), []

    def look(opt, *_):
        seen.append((param.grad[0].item(), opt.last_step and opt.last_step.skipped))

    class Looking(AdamW):
        def step(self, closure=None):
            look(self)
            return super().step(closure)

    opt, scaler = (Looking if how == "subclass" else AdamW)([param]), torch.amp.GradScaler("cpu", SCALE)
    if how == "hook":
        opt.register_step_pre_hook(look)
    for factor in (3, 3, torch.inf, 3):
        backward(scaler, opt, [param], factor)
        scaler.step(opt), scaler.update()
    assert seen == [(3, None), (3, False), (3, True)]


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
        scaler.step(Forwarding(opt)), scaler.update()
        history.append((opt.last_step.skipped, contents(opt) == before, scaler.get_scale()))
        if factor != 1:
            assert opt.last_step.grad_norm == (torch.inf if "clip_global_norm" in clips else None)
    assert history == [(False, False, SCALE), (True, True, SCALE / 2), (False, False, SCALE / 2)]
    assert [entry["step"] for entry in opt.state.values()] == [2] * 3


def test_float16_gradients_may_be_unscaled_and_clipped_by_the_user():
    opt, scaler = (
        AdamW([param := ones(dtype=torch.float16)], betas=(0, 0)),
        torch.amp.GradScaler("cpu", SCALE),
    )
    backward(scaler, opt, [param], 3)
    scaler.unscale_(opt)
    assert torch.nn.utils.clip_grad_norm_(param, torch.inf) == 6
    scaler.step(opt)
    assert (opt.state[param]["exp_avg"] == 3).all()


def test_a_step_that_a_wrapper_keeps_back_is_no_skip():
    (opt, params), scaler = trained(), torch.amp.GradScaler("cpu", SCALE)
    (waiting := Forwarding(opt)).step = lambda: None
    backward(scaler, opt, params)
    scaler.step(waiting)
    assert not opt.last_step.skipped


def test_a_read_of_the_attribute_by_anyone_else_is_no_skip():
    opt, _ = trained()
    assert not opt._step_supports_amp_scaling and not opt.last_step.skipped


def test_a_scaler_that_keeps_its_records_elsewhere_is_refused():
    class Other(torch.amp.GradScaler):
        def step(self, optimizer):
            del self._per_optimizer_states
            if not getattr(optimizer, "_step_supports_amp_scaling", False):
                optimizer.step()

    opt, _ = trained()
    assert_refused(opt, lambda: Other("cpu").step(opt), RuntimeError, "does not recognise", "grad_multiplier")


def test_a_subclass_of_the_scaler_may_name_its_argument_as_it_likes():
    class Renaming(torch.amp.GradScaler):
        def step(self, opt):
            return super().step(opt)

    opt, scaler = AdamW(params := parameters()), Renaming("cpu")
    backward(scaler, opt, params, torch.inf)
    scaler.step(opt)
    assert opt.last_step.skipped


def test_a_long_run_of_the_scalers_skips_warns_once():
    opt, scaler = AdamW(params := parameters()), torch.amp.GradScaler("cpu")
    with pytest.warns(RuntimeWarning, match="32 steps in a row") as caught:
        for _ in range(40):
            backward(scaler, opt, params, torch.nan)
            scaler.step(opt), scaler.update()
    assert len(caught) == 1


def test_a_program_that_opts_out_of_fused_unscaling_still_runs():
    opt, scaler = AdamW([param := ones()], fused=True), torch.amp.GradScaler("cpu", SCALE)
    opt._step_supports_amp_scaling = False
    opt = pickle.loads(pickle.dumps(opt))
    backward(scaler, opt, [param := opt.param_groups[0]["params"][0]])
    scaler.step(opt)
    assert (param.grad == 1).all() and opt.state[param]["step"] == 1


@pytest.mark.parametrize("name", ["grad_scale", "found_inf"])
def test_what_only_pytorchs_fused_step_reads_is_refused(name):
    opt, _ = trained()
    assert not hasattr(opt, name)
    assert_refused(opt, lambda: setattr(opt, name, torch.ones(())), ValueError, name, "grad_multiplier")


def test_an_overflow_at_the_first_step_or_in_one_of_two_optimizers_is_contained():
    params, scaler = [ones(), ones()], torch.amp.GradScaler("cpu", SCALE)
    healthy, overflowed = (AdamW([param]) for param in params)
    healthy.zero_grad()
    backward(scaler, overflowed, params, torch.inf)
    scaler.step(overflowed), scaler.step(healthy), scaler.update()
    assert (overflowed.last_step.skipped, healthy.last_step.skipped) == (True, False)
    assert (params[1] == 1).all() and (params[0] < 1).all()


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


def test_a_compiled_function_may_step_through_the_scaler():
    opt, scaler = AdamW(params := parameters(torch.float16)), torch.amp.GradScaler("cpu", SCALE)
    step, skips = torch.compile(lambda: scaler.step(opt), backend="eager"), []
    for factor in (1.0, torch.inf, 1.0):
        backward(scaler, opt, params, factor)
        step(), scaler.update()
        skips.append(opt.last_step.skipped)
    assert skips == [False, True, False]
