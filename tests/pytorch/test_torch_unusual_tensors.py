"""Tensors and contexts that PyTorch's AdamW handles, though they are not plain real arrays."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from fusestep.torch import AdamW, clip_grad_norm_
from pytorch.oracle import checked_step, contents, ones, through_a_file, train
from support.children import output_of


def random(dtype, seed):
    return torch.randn(3, 5, dtype=dtype, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_complex_weights_train_and_resume_as_their_real_view(dtype):
    options = {"amsgrad": True, "clip_global_norm": 1}
    param, twin = nn.Parameter(random(dtype, 0)), nn.Parameter(torch.view_as_real(random(dtype, 0)))
    opt, real = AdamW([param], **options), AdamW([twin], **options)
    for seed in range(1, 4):
        param.grad, version = random(dtype, seed).conj() if seed == 2 else random(dtype, seed), param._version
        twin.grad = torch.view_as_real(param.grad.resolve_conj())
        opt.step(), checked_step(real)
        assert torch.equal(torch.view_as_real(param), twin) and param._version > version
        saved, opt = through_a_file(opt.state_dict()), AdamW([param])
        opt.load_state_dict(saved)
    (stock := torch.optim.AdamW([param])).load_state_dict(saved)
    assert torch.equal(torch.view_as_real(stock.state[param]["exp_avg_sq"]), real.state[twin]["exp_avg_sq"])
    stock.step()


def test_compact_moments_are_refused_for_a_complex_weight():
    with pytest.raises(ValueError, match=r"complex.*moment_bits=None"):
        AdamW([ones(dtype=torch.complex64)], moment_bits=8).step()


class Boxed(torch.Tensor):
    """Shows its inner tensor times `factor`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner, factor=1):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner, factor=1):
        self.inner, self.factor = inner, factor

    def __tensor_flatten__(self):
        return ["inner"], self.factor

    @staticmethod
    def __tensor_unflatten__(tensors, factor, *_):
        return Boxed(tensors["inner"], factor)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.detach.default:
            return Boxed(args[0].inner.detach(), args[0].factor)
        args, kwargs = tree_map_only(Boxed, lambda x: x.inner * x.factor, (args, kwargs or {}))
        return op(*args, **kwargs)


@pytest.mark.parametrize("options", [{}, {"master_bits": 24, "moment_bits": 8}], ids=["full", "compact"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_wrapper_trains_as_the_tensor_that_it_wraps(dtype, options):
    param, twin = nn.Parameter(Boxed(random(dtype, 0))), nn.Parameter(random(dtype, 0))
    opt, plain = (train(AdamW([each], **options), range(2)) for each in (param, twin))
    version, param.grad = param._version, Boxed(twin.grad)
    opt.load_state_dict(through_a_file(opt.state_dict()))
    opt.step(), plain.step()
    assert contents([param.inner, opt.state[param]]) == contents([twin, plain.state[twin]])
    assert param._version > version


def test_a_wrapper_that_transforms_its_tensor_is_refused():
    param = nn.Parameter(Boxed(torch.ones(4), factor=2))
    param.grad = torch.ones(4)
    with pytest.raises(TypeError, match=r"Boxed.*torch\.optim\.AdamW"):
        AdamW([param]).step()
    assert (param.inner == 1).all()


def test_autograds_zero_tensor_is_a_gradient_of_zeros():
    param, twin = ones(), ones()
    opt, plain = AdamW([param], clip_global_norm=1), AdamW([twin], clip_global_norm=1)
    opt.step(), plain.step(), opt.zero_grad(), twin.grad.zero_()
    param.sgn().sum().backward()
    assert param.grad._is_zerotensor()
    opt.step(), plain.step()
    assert contents(opt) == contents(plain)


def test_saved_tensors_survive_a_step_and_a_clip_where_mutation_is_allowed():
    opt = AdamW([param := ones()], lr=0.5)
    for _ in range(2):
        param.grad, before = torch.full((4,), 3.0), param.detach().clone()
        with torch.autograd.graph.allow_mutation_on_saved_tensors():
            loss = (param * param + param * param.grad).sum()
            clip_grad_norm_(param, 1), opt.step()
            assert torch.equal(torch.autograd.grad(loss, param)[0], 2 * before + 3)
        assert (param < before).all()


def test_a_forked_child_imports_loads_converts_and_exports_without_hanging():
    code = """
        import copy, os, signal, torch
        torch.set_num_threads(2)
        model = torch.nn.Linear(512, 512, dtype=torch.bfloat16)
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        (stock := torch.optim.AdamW(model.parameters())).step()
        saved = copy.deepcopy(stock.state_dict())
        if not (child := os.fork()):
            signal.alarm(60)
            import fusestep.torch
            for bits in ({}, {"master_bits": 24, "moment_bits": 8}, {}):
                opt = fusestep.torch.AdamW(model.parameters(), **bits)
                opt.load_state_dict(saved)
                opt.step()
                opt.set_master_weights(model, opt.master_weights(model))
                saved = opt.state_dict()
            os._exit(torch.get_num_threads())
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert output_of(code, OMP_WAIT_POLICY="passive") == "2"
