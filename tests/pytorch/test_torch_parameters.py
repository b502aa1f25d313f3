"""The kinds of parameter and gradient that models have, and what autograd learns of a step."""

import copy
import functools
import weakref

import pytest
import torch
from torch import nn

from fusestep.rules import lion
from fusestep.torch import SGD, AdamW, Optimizer
from pytorch.oracle import FLOATS, checked_step, contents, give_gradients, ones, parameters, train, trained


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.complex64], ids=str)
def test_a_frozen_parameter_of_any_dtype_gets_no_state_and_no_decay(dtype):
    frozen = nn.Parameter(torch.ones(3, dtype=dtype), requires_grad=False)
    opt = AdamW([frozen, ones()], weight_decay=0.5, clip_global_norm=1)
    checked_step(opt)
    assert frozen not in opt.state
    assert frozen._version == 0


@pytest.mark.parametrize("change", ["quantized", "emptied", "freed"])
def test_a_parameter_that_is_frozen_later_is_not_looked_at(change):
    opt, (retired, active, _) = trained()
    retired.requires_grad_(False).grad = None
    if change == "freed":
        retired.untyped_storage().resize_(0)
    else:
        retired.data = retired.to(torch.int8) if change == "quantized" else torch.empty(0)
    before = contents(opt.state[retired])
    opt.step()
    assert (contents(opt.state[retired]), opt.state[active]["step"].item()) == (before, 3)


def test_a_parameter_rests_while_it_has_no_gradient():
    opt, params = trained(weight_decay=0.5, clip_global_norm=1)
    for resting in params:
        give_gradients(params)
        resting.grad = None
        before = contents(opt.state[resting]), resting._version
        checked_step(opt)
        assert (contents(opt.state[resting]), resting._version) == before


@pytest.mark.parametrize("params", [parameters(), [{"params": []}]], ids=["no gradients", "no parameters"])
def test_a_step_with_nothing_to_do_makes_no_state(params):
    opt = AdamW(params, clip_global_norm=1)
    for _ in range(2):
        opt.step()
    assert (dict(opt.state), opt.last_step.grad_norm, opt.last_step.skipped) == ({}, 0, False)


def test_tied_weights_are_updated_once():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    with pytest.warns(UserWarning, match="duplicate"):
        opt = AdamW([model[0].weight, model[1].weight], clip_global_norm=0.1)
    model(torch.arange(5)).square().sum().backward()
    checked_step(opt)
    opt.load_state_dict(copy.deepcopy(opt.state_dict()))
    checked_step(opt)
    assert [entry["step"] for entry in opt.state.values()] == [2]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(4, 3, 2, 5), (4, 3, 1, 1), (1, 3, 2, 1)], ids=str)
def test_channels_last_gives_the_same_bits_whatever_the_gradients_layout(shape, dtype):
    (param,), dense = parameters(dtype, [shape]), AdamW(parameters(dtype, [shape]))
    param.data = param.data.to(memory_format=torch.channels_last)
    opt, strides = AdamW([param]), param.stride()
    for seed, layout in enumerate([torch.channels_last, torch.contiguous_format]):
        give_gradients([param], seed)
        param.grad = param.grad.to(memory_format=layout)
        opt.step()
        assert contents(opt) == contents(train(dense, [seed]))
    assert param.stride() == strides
    assert opt.state[param]["exp_avg"].is_contiguous(memory_format=torch.channels_last)


def test_a_lazy_module_may_be_given_before_it_has_shapes():
    model = nn.LazyLinear(2)
    opt = AdamW(model.parameters())
    opt.step()
    model(torch.ones(3)).sum().backward()
    checked_step(opt)


def test_a_subclass_of_parameter_is_updated_and_its_version_advances():
    class Tagged(nn.Parameter):
        pass

    opt = train(AdamW([param := Tagged(torch.ones(5))]), range(2), checked_step)
    version = param._version
    opt.step()
    assert param._version > version


@pytest.mark.parametrize("grad_dtype", FLOATS, ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_gradient_may_have_another_dtype_than_its_parameter(dtype, grad_dtype):
    opt, params = trained(dtype, clip_global_norm=1)
    for param in params:
        grad, param.grad = param.grad, None
        param.grad_dtype = grad_dtype
        param.grad = grad.to(grad_dtype)
    checked_step(opt)


def test_gradients_may_be_broadcast_shared_or_part_of_a_graph():
    a, b, c, d = parameters(shapes=[(6,)] * 4)
    a.grad = torch.ones(1).expand(6)
    b.grad = c.grad = torch.arange(6.0)
    (d.grad,) = torch.autograd.grad(d.pow(3).sum(), d, create_graph=True)
    checked_step(AdamW([a, b, c, d], clip_global_norm=1))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_backward_through_a_graph_from_before_the_step_raises(dtype):
    opt = AdamW([param := ones(dtype=dtype)])
    for _ in range(2):
        stale, version = (param * param).sum(), param._version
        opt.step()
        assert param._version > version
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()


def test_the_optimizer_does_not_keep_gradients_alive():
    opt = AdamW([param := ones()], clip_global_norm=1)
    for _ in range(2):
        param.grad = torch.ones(4)
        grad = weakref.ref(param.grad)
        opt.step()
        opt.zero_grad()
        assert grad() is None


def test_a_dropped_optimizer_frees_its_state_without_the_garbage_collector():
    opt, params = trained()
    opt.load_state_dict(copy.deepcopy(opt.state_dict()))
    opt.step()
    moment = weakref.ref(opt.state[params[0]]["exp_avg"])
    del opt
    assert moment() is None


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")]
)
def test_a_first_step_inside_a_mode_makes_ordinary_state(mode):
    opt, twin = AdamW([param := ones()]), AdamW([ones()])
    with mode():
        opt.step()
    twin.step()
    assert contents(opt) == contents(twin)
    assert not any(tensor.is_inference() for tensor in opt.state[param].values())


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("compiled", ["model", "step", "whole iteration"])
def test_torch_compile_changes_no_bit(compiled, backend):
    def run(compile_if):
        torch.manual_seed(0)
        model = nn.Conv2d(3, 4, 1).to(memory_format=torch.channels_last)
        opt = AdamW(model.parameters(), torch.tensor(0.1), clip_global_norm=1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)
        forward, step = compile_if("model", model), compile_if("step", lambda: opt.step())

        def iteration(x):
            forward(x).square().sum().backward()
            step()
            opt.zero_grad()

        iteration = compile_if("whole iteration", iteration)
        for _ in range(3):
            iteration(torch.randn(2, 3, 4, 4))
            scheduler.step()
        assert opt.state[model.weight]["step"] == 3
        return contents(opt)

    torch.compiler.reset()
    ours = run(lambda name, f: torch.compile(f, backend=backend) if name == compiled else f)
    assert ours == run(lambda _, f: f)


@pytest.mark.parametrize("kind", [AdamW, SGD, functools.partial(Optimizer, rule=lion)])
def test_an_optimizer_may_be_made_inside_a_compiled_function(kind):
    def run(compile_it):
        first, second = ones(), ones()
        first.grad, second.grad = torch.ones_like(first), torch.ones_like(second)

        def make_and_step():
            opt = kind([first], lr=0.1)
            opt.add_param_group({"params": [second], "weight_decay": 0.5})
            opt.step()
            return opt

        return contents(compile_it(make_and_step)())

    torch.compiler.reset()
    assert run(lambda f: torch.compile(f, backend="eager")) == run(lambda f: f)
