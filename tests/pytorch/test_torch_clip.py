"""clip_grad_norm_ beside PyTorch's."""

import inspect
import math

import pytest
import torch

from fusestep.kernels.reference import arithmetic_dtype
from fusestep.testing import Bounded, assert_same_bits, assert_within
from fusestep.testing._bounds import gamma
from fusestep.testing._floats import F32, wide
from fusestep.torch import clip_grad_norm_
from pytorch.oracle import FLOATS, array, contents, give_gradients, ones, parameters
from support.snapshots import refused

pytorch_clip = torch.nn.utils.clip_grad_norm_


def holding(*grads):
    params = [torch.zeros(grad.shape, dtype=grad.dtype) for grad in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    return params


def test_the_arguments_are_pytorchs():
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]
        for f in (clip_grad_norm_, pytorch_clip)
    )
    assert ours == theirs


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("max_norm", [0.5, 3, torch.tensor(2.0)], ids=str)
def test_the_norm_and_the_gradients_are_pytorchs_in_float64(dtype, max_norm):
    give_gradients(params := parameters(dtype))
    params[0].grad = params[0].grad.t().contiguous().t()
    twins = holding(*(param.grad.double().clone() for param in params))
    norm, expected = clip_grad_norm_(params, max_norm), pytorch_clip(twins, max_norm).item()

    assert (norm.shape, norm.dtype) == ((), torch.promote_types(dtype, torch.float32))
    stored = array(params[0]).dtype
    # Each side sums in float64. We then round the factor and the product, and store the result.
    sums = 2 * gamma(sum(param.numel() for param in params) + 4)
    assert abs(norm.item() - expected) <= (sums + gamma(1, arithmetic_dtype(stored))) * expected
    relative = math.expm1(sums + gamma(2, arithmetic_dtype(stored)) + gamma(1, stored))
    subnormal = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    for param, twin in zip(params, twins, strict=True):
        value = wide(array(twin.grad))
        assert_within(array(param.grad), Bounded(value, relative * abs(value) + subnormal))


def test_the_factor_has_pytorchs_guard():
    # The norm equals the guard, so that the factor is a half.
    (param,) = holding(torch.tensor([1e-6], dtype=torch.float64))
    clip_grad_norm_(param, 1e-6)
    assert param.grad.item() == 0.5e-6


@pytest.mark.parametrize("max_norm", [100, math.inf])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_gradients_within_the_limit_keep_their_bits(dtype, max_norm):
    give_gradients(params := parameters(dtype))
    before = contents([param.grad for param in params])
    assert clip_grad_norm_(params, max_norm) > 1
    assert contents([param.grad for param in params]) == before


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_a_norm_that_is_not_finite_spreads_as_in_pytorch_or_raises(bad):
    ours, theirs = (holding(torch.ones(2), torch.tensor([1, bad])) for _ in range(2))
    with refused(RuntimeError, "non-finite", unchanged=[param.grad for param in ours]):
        clip_grad_norm_(ours, 1, error_if_nonfinite=True)
    assert_same_bits(array(clip_grad_norm_(ours, 1)), array(pytorch_clip(theirs, 1)))
    for param, twin in zip(ours, theirs, strict=True):
        assert_same_bits(array(param.grad), array(twin.grad))


@pytest.mark.parametrize(
    ("values", "dtype"), [([60000, 60000], torch.float16), ([3e19, 4e19], torch.float32)], ids=str
)
def test_squares_that_overflow_their_dtype_have_a_finite_norm(values, dtype):
    (param,) = holding(torch.tensor(values, dtype=dtype))
    assert clip_grad_norm_(param, 1).item() == pytest.approx(math.hypot(*values), rel=gamma(2, F32))
    assert param.grad.double().norm().item() == pytest.approx(1, rel=gamma(3, array(param).dtype))


@pytest.mark.parametrize(
    "give",
    [lambda p: p, lambda p: iter([p]), lambda p: [p, p], lambda p: {"a": torch.ones(9), "b": p}.values()],
    ids=["a tensor", "an iterator", "listed twice", "beside one without a gradient"],
)
def test_a_gradient_counts_once_and_is_clipped_once_in_place(give):
    (param,), (twin,) = (holding(torch.tensor([3.0, 4.0], dtype=torch.float64)) for _ in range(2))
    grad, version = param.grad, param.grad._version
    assert clip_grad_norm_(give(param), 1) == pytorch_clip(twin, 1) == 5
    assert param.grad is grad and grad._version > version
    # PyTorch divides by way of a reciprocal.
    assert grad.tolist() == pytest.approx(twin.grad.tolist(), rel=gamma(5), abs=0)


@pytest.mark.parametrize("params", [[], [torch.ones(2)], holding(torch.ones(0))])
def test_no_gradients_have_a_norm_of_zero(params):
    assert contents(clip_grad_norm_(params, 1)) == contents(pytorch_clip(params, 1))


def test_a_used_up_iterator_is_refused():
    params = iter([ones()])
    clip_grad_norm_(params, 1)
    with pytest.raises(ValueError, match="used up"):
        clip_grad_norm_(params, 1)


@pytest.mark.parametrize("conjugate", [False, True])
def test_complex_gradients_are_clipped_by_their_modulus(conjugate):
    grad = torch.tensor([3 + 4j, 12j], dtype=torch.complex128)
    grad = grad.conj() if conjugate else grad
    # A clone has the conjugate written out, which PyTorch's clip needs.
    (twin,), (param,) = holding(grad.clone()), holding(grad)
    assert clip_grad_norm_(param, 1) == pytorch_clip(twin, 1) == 13
    assert param.grad.tolist() == pytest.approx(twin.grad.tolist(), rel=gamma(5), abs=0)


def test_autograds_zero_tensor_adds_nothing_to_the_norm():
    flat = torch.ones(3, requires_grad=True)
    flat.sgn().sum().backward()
    assert flat.grad._is_zerotensor() and clip_grad_norm_([flat, ones()], 1) == 2


@pytest.mark.parametrize(
    ("max_norm", "options"), [(1.0, {"fullgraph": True}), (torch.tensor(1.0), {})], ids=["whole", "broken"]
)
def test_it_clips_inside_a_compiled_function(max_norm, options):
    params, twins = ([ones(), torch.ones(1), ones((5,), torch.bfloat16)] for _ in range(2))
    norm = torch.compile(lambda: clip_grad_norm_(params, max_norm) + 1, backend="aot_eager", **options)()
    assert norm == clip_grad_norm_(twins, 1) + 1 == 4
    assert contents([param.grad for param in params]) == contents([twin.grad for twin in twins])


@pytest.mark.parametrize(
    ("error", "arguments"),
    [
        *((ValueError, {"max_norm": bad}) for bad in (0, -1, math.nan)),
        (TypeError, {"max_norm": None}),
        *((ValueError, {"norm_type": bad, "max_norm": 1}) for bad in (1, math.inf, "inf")),
    ],
    ids=str,
)
def test_a_bad_argument_is_refused(error, arguments):
    param = ones()
    with refused(error, next(iter(arguments)), unchanged=param.grad):
        clip_grad_norm_(param, **arguments)


def test_a_sparse_gradient_is_refused_before_any_is_clipped():
    params = holding(torch.ones(4), torch.ones(2).to_sparse())
    with refused(TypeError, "sparse", "[1]", unchanged=params[0].grad):
        clip_grad_norm_(params, 1)
