"""Small optimizers to test, and a step that is checked against PyTorch's AdamW in float64."""

import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fusestep.kernels import reference
from fusestep.kernels.reference import arithmetic_dtype
from fusestep.testing import Arithmetic, Bounded, assert_same_bits, assert_within, exact
from fusestep.testing._floats import BF16, wide
from fusestep.torch import AdamW
from support import snapshots
from support.specification import bounded_factor, bounded_norm, clamped, expected_row

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
MOMENTS = {"m": "exp_avg", "v": "exp_avg_sq", "v_max": "max_exp_avg_sq"}
MASTERS = {torch.bfloat16: "residual", torch.float16: "master"}

each_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def array(tensor):
    """A NumPy copy with the same bits."""
    tensor = tensor.detach().clone()
    return tensor.view(torch.int16).numpy().view(BF16) if tensor.dtype == torch.bfloat16 else tensor.numpy()


def parameters(dtype=torch.float32, shapes=((3, 4), (37,), ())):
    generator = torch.Generator().manual_seed(0)
    return [torch.nn.Parameter(torch.randn(shape, generator=generator).to(dtype)) for shape in shapes]


def ones(shape=(4,), dtype=torch.float32):
    """A parameter of ones, with a gradient of ones."""
    param = torch.nn.Parameter(torch.ones(shape, dtype=dtype))
    param.grad = torch.ones_like(param)
    return param


def params_of(opt):
    return [param for group in opt.param_groups for param in group["params"]]


def give_gradients(params, seed=0):
    generator = torch.Generator().manual_seed(100 + seed)
    for param in params:
        param.grad = torch.randn(param.shape, generator=generator).to(param.dtype)


def train(opt, steps, step=lambda opt: opt.step()):
    """`steps` are the seeds of the gradients."""
    for seed in steps:
        give_gradients(params_of(opt), seed)
        step(opt)
    return opt


def trained(dtype=torch.float32, cls=AdamW, **options):
    """An optimizer that has taken two steps, with new gradients waiting, and its parameters."""
    params = parameters(dtype)
    opt = train(cls(params, **options), range(2))
    give_gradients(params, 2)
    return opt, params


def through_a_file(value, weights_only=True):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=weights_only)


def contents(x):
    """The values, dtypes and shapes in `x`, to compare with ==. An optimizer's include its parameters."""
    if isinstance(x, torch.optim.Optimizer):
        return contents([x.param_groups, [x.state.get(param) for param in params_of(x)]])
    if isinstance(x, dict):
        return {key: contents(entry) for key, entry in x.items()}
    if isinstance(x, list | tuple):
        return [contents(entry) for entry in x]
    if isinstance(x, torch.Tensor):
        return x.dtype, x.shape, None if x.is_meta else array(x.to_dense()).tobytes()
    return x


def assert_refused(opt, call, error, *fragments):
    """`call` must raise, and change no group, parameter, version counter or state."""
    before = contents(opt), len(opt.state)
    with snapshots.refused(error, *fragments, unchanged=[p for p in params_of(opt) if not p.is_complex()]):
        call()
    assert (contents(opt), len(opt.state)) == before


def _master(param, entry):
    """What the state says of a 16-bit parameter's low bits, or what a fresh state would."""
    if param.dtype not in MASTERS:
        return None
    if MASTERS[param.dtype] in entry:
        return array(entry[MASTERS[param.dtype]])
    return np.zeros(param.shape, np.int16 if param.dtype == torch.bfloat16 else np.float32)


def full_weight(opt, param):
    return reference.join_master(array(param), _master(param, opt.state.get(param, {})))


def _row(opt, group, param):
    entry, weight = opt.state.get(param, {}), array(param)
    moments = {
        name: wide(array(entry[key]) if key in entry else np.zeros(param.shape)).astype(
            arithmetic_dtype(weight.dtype)
        )
        for name, key in MOMENTS.items()
    }
    return SimpleNamespace(
        **moments | ({} if group["amsgrad"] else {"v_max": None}),
        tensor=param,
        param=weight,
        master=_master(param, entry),
        grad=array(-param.grad if group["maximize"] else param.grad),
        step=int(entry.get("step", 0)) + 1,
        lr=float(group["lr"]),
        weight_decay=float(group["weight_decay"]),
        betas=tuple(map(float, group["betas"])),
        eps=float(group["eps"]),
    )


def _unscaled(row, multiplier, clip_value):
    ops = Arithmetic(arithmetic_dtype(row.param.dtype))
    g = ops.multiply(ops.convert(exact(row.grad)), exact(multiplier))
    return clamped(ops, g, clip_value)


def _pytorch_step(row, grad):
    weight = torch.tensor(wide(reference.join_master(row.param, row.master)))
    weight.grad = torch.tensor(wide(grad))
    lr, amsgrad = float(reference.round_scalar(row.lr, row.param.dtype)), row.v_max is not None
    peer = torch.optim.AdamW([weight], lr, row.betas, row.eps, row.weight_decay, amsgrad)
    moments = {name: torch.tensor(wide(getattr(row, name))) for name in list(MOMENTS)[: 2 + amsgrad]}
    peer.state[weight] = {"step": torch.tensor(row.step - 1.0)} | {MOMENTS[k]: x for k, x in moments.items()}
    peer.step()
    return {name: x.numpy() for name, x in (moments | {"weight": weight}).items()}


@np.errstate(all="ignore")
def checked_step(opt, step=None, multiplier=1.0):
    """Steps, and compares with what PyTorch makes of the groups, state and gradients as they were before.

    The specification's bound is doubled, since PyTorch's float64 result may lie on the other side of it.
    """
    group_of = {param: group for group in opt.param_groups for param in group["params"]}
    rows = [_row(opt, group, param) for param, group in group_of.items() if param.grad is not None]
    idle = [param for param in group_of if param.grad is None]
    idle_before, grads_before = contents(idle), contents([row.tensor.grad for row in rows])
    clips = opt.defaults | opt.param_groups[0]
    max_norm = clips["clip_global_norm"] or clips["clip_tensor_norm"]
    grads = [_unscaled(row, multiplier, clips["clip_value"]) for row in rows]

    (step or opt.step)()

    assert rows and not opt.last_step.skipped
    assert contents(idle) == idle_before
    assert contents([row.tensor.grad for row in rows]) == grads_before
    if max_norm is not None:
        assert_within(opt.last_step.grad_norm, bounded_norm(grads), "grad_norm")
    for row, grad in zip(rows, grads, strict=True):
        factor = bounded_factor(bounded_norm([grad] if clips["clip_tensor_norm"] else grads), max_norm)
        problem = SimpleNamespace(
            betas=row.betas,
            eps=row.eps,
            eps_style="torch",
            grad_multiplier=multiplier,
            clip_value=clips["clip_value"],
        )
        bounds, entry = expected_row(problem, row, factor), opt.state[row.tensor]
        assert entry["step"].item() == row.step
        for name, value in _pytorch_step(row, grad.value * factor.value).items():
            ours = full_weight(opt, row.tensor) if name == "weight" else array(entry[MOMENTS[name]])
            assert np.isfinite(bounds[name].error).all()
            assert_within(ours, Bounded(value, 2 * bounds[name].error), name)
        if row.tensor.dtype == torch.float16:
            assert_same_bits(array(row.tensor), array(entry["master"].half()), "the visible weight")
