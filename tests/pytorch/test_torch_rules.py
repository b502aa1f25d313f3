"""Adam, SGD and any rule as PyTorch optimizers, against PyTorch's own classes and its catalogue of cases."""

import copy
import pickle
import warnings

import numpy as np
import pytest
import torch

import fusestep as fs
from examples.write_a_rule import ademamix, averaged_sgd
from fusestep.testing import Bounded, assert_within, rule_bounds
from fusestep.torch import SGD, Adam, AdamW, Optimizer
from pytorch.backward import networks
from pytorch.oracle import (
    MOMENTS,
    array,
    assert_refused,
    contents,
    full_weight,
    give_gradients,
    ones,
    parameters,
    params_of,
    through_a_file,
    train,
    trained,
)
from pytorch.test_torch_configurations import ACCEPTED, CATALOGUE, REWORDED, configurations_of, errors_of

STOCK = {Adam: torch.optim.Adam, SGD: torch.optim.SGD}
KEYS = {Adam: list(MOMENTS.values()), SGD: ["momentum_buffer"]}
INFOS = {cls: next(x for x in CATALOGUE.optim_db if x.optim_cls is stock) for cls, stock in STOCK.items()}
CASES = {
    f"{cls.__name__}-{kwargs}": (cls, kwargs)
    for cls, info in INFOS.items()
    for kwargs in configurations_of(info).values()
}


def bounds_for(opt, group, param, entry):
    is_adam = isinstance(opt, Adam)
    rule = (
        fs.rules.sgd if not is_adam else fs.rules.adamw if group["decoupled_weight_decay"] else fs.rules.adam
    )
    hyper = {key: group[key] for key in rule._defaults if key in group}
    hyper |= {"betas": tuple(map(float, group["betas"]))} if is_adam else {}
    p = full_weight(opt, param).astype(np.promote_types(array(param).dtype, np.float32))
    keys = KEYS[type(opt)][: len(rule._group(hyper).slots)]
    state = [array(entry[key]) if key in entry else np.zeros_like(p) for key in keys]
    g, step = array(-param.grad if group["maximize"] else param.grad), int(entry.get("step", 0)) + 1
    return keys, rule_bounds(rule, p, g, *state, step=step, lr=float(group["lr"]), **hyper)


def checked_step(opt):
    """Steps, and compares with what PyTorch's class makes of the same state in float64."""
    expected = []
    for group in opt.param_groups:
        for param in group["params"]:
            entry, twin = opt.state.get(param, {}), torch.tensor(full_weight(opt, param))
            twin.grad = param.grad.double()
            settings = {key: value for key, value in group.items() if key != "params"}
            settings |= {"lr": float(group["lr"]), "foreach": False, "fused": False, "capturable": False}
            settings |= {"betas": tuple(map(float, group["betas"]))} if "betas" in group else {}
            peer = STOCK[type(opt)]([{"params": [twin], **settings}])
            peer.state[twin] = {
                k: x.double().clone() for k, x in entry.items() if k in ("step", *KEYS[type(opt)])
            }
            peer.step()
            keys, bounds = bounds_for(opt, group, param, entry)
            expected.append((param, keys, [twin, *(peer.state[twin][key] for key in keys)], bounds))
    opt.step()
    for param, keys, theirs, bounds in expected:
        ours = [full_weight(opt, param), *(array(opt.state[param][key]) for key in keys)]
        for actual, value, (_, error) in zip(ours, theirs, bounds, strict=True):
            # PyTorch's float64 result may lie on the other side of the rule's.
            assert np.isfinite(error).all()
            assert_within(actual, Bounded(value.numpy(), 2 * error))


@pytest.mark.parametrize("name", CASES)
def test_a_configuration_steps_as_in_pytorch_and_is_restored(name):
    cls, kwargs = copy.deepcopy(CASES[name])
    params = [param for dtype in (torch.float32, torch.bfloat16) for param in parameters(dtype, [(5, 7)])]
    if kwargs.get("differentiable"):
        with pytest.raises(ValueError, match="differentiable"):
            cls(params, **kwargs)
        return
    opt = cls(params, **kwargs)
    assert isinstance(opt, STOCK[cls])
    assert (
        contents(opt.param_groups[0]).items()
        >= contents(STOCK[cls](params, **kwargs).param_groups[0]).items()
    )
    train(opt, range(2), checked_step)
    resumed = cls(copy.deepcopy(params))
    resumed.load_state_dict(through_a_file(opt.state_dict()))
    assert contents(train(resumed, [5])) == contents(train(opt, [5]))


@pytest.mark.parametrize(("cls", "case"), [(cls, case) for cls in INFOS for case in errors_of(INFOS[cls])])
def test_an_error_case_is_refused_as_in_pytorch_or_steps_rightly(cls, case):
    given = case.optimizer_error_input
    if case.error_regex.startswith(ACCEPTED):
        checked_step(cls([ones()], **given.kwargs))
        return
    reworded = REWORDED | {"Invalid momentum": "momentum must"}
    ours = [(ValueError, text) for start, text in reworded.items() if case.error_regex.startswith(start)]
    error, text = ours[0] if ours else (case.error_type, case.error_regex)
    with warnings.catch_warnings(action="error"), pytest.raises(error, match=text):
        cls([ones()] if given.params is None else given.params, **given.kwargs)


@pytest.mark.parametrize(
    ("cls", "groups"),
    [
        (
            SGD,
            [{"momentum": 0.9, "dampening": 0.5}, {"weight_decay": 0.1}, {"momentum": 0.5, "nesterov": True}],
        ),
        (
            Adam,
            [{"weight_decay": 0.1}, {"weight_decay": 0.1, "decoupled_weight_decay": True}, {"amsgrad": True}],
        ),
    ],
)
def test_groups_differ_follow_a_scheduler_and_exchange_state_with_pytorch(cls, groups):
    def make(kind, params):
        return kind(
            [{"params": [param], **group} for param, group in zip(params, groups, strict=True)], lr=0.1
        )

    stock = train(make(STOCK[cls], parameters()), range(2))
    opt = make(cls, copy.deepcopy(params_of(stock)))
    opt.load_state_dict(through_a_file(stock.state_dict()))
    train(opt, [2], checked_step)
    back = make(STOCK[cls], copy.deepcopy(params_of(opt)))
    back.load_state_dict(through_a_file(opt.state_dict()))
    torch.testing.assert_close(params_of(train(back, [3])), params_of(train(stock, [2, 3])))

    scheduler = torch.optim.lr_scheduler.CyclicLR(opt, 0.01, 0.1, 2, cycle_momentum=cls is Adam)
    for seed in range(3):
        train(opt, [seed], checked_step)
        scheduler.step()


def test_a_buffer_starts_as_the_gradient_whenever_momentum_is_switched_on_or_it_is_reset():
    opt = train(SGD(params := parameters(), dampening=0.5), range(2))
    assert all(list(opt.state[param]) == ["step"] for param in params)
    opt.param_groups[0]["momentum"] = 0.9
    for _ in range(2):
        train(opt, [3])
        assert all(torch.equal(opt.state[param]["momentum_buffer"], param.grad) for param in params)
        train(opt, [4])
        for entry in opt.state.values():
            entry["momentum_buffer"] = None


def test_any_rule_has_the_bits_of_the_numpy_optimizer_and_is_saved_and_pickled():
    options = {"lr": 0.125, "momentum": 0.5, "clip_global_norm": 1.0, "moment_bits": 8}
    params = parameters(torch.bfloat16)
    opt, plain = (
        Optimizer(params, averaged_sgd, **options),
        fs.Optimizer(list(map(array, params)), averaged_sgd, **options),
    )
    for seed in range(2):
        give_gradients(params, seed)
        opt.step()
        plain.step([array(param.grad) for param in params])
    for param, master, average in zip(params, plain.master_weights(), plain.moments()[1], strict=True):
        assert opt.state[param].keys() == {"step", "m_codes", "m_scales", "average", "residual"}
        assert np.array_equal(full_weight(opt, param), master)
        assert np.array_equal(array(opt.state[param]["average"]), average)

    loaded = Optimizer(copy.deepcopy(params), averaged_sgd, moment_bits=8)
    loaded.load_state_dict(through_a_file(opt.state_dict()))
    copies = [loaded, pickle.loads(pickle.dumps(opt))]
    expected = contents(train(opt, [7]))
    assert all(contents(train(each, [7])) == expected for each in copies)


@networks.each_mode
@pytest.mark.parametrize(
    "options", [{"kind": SGD}, {"kind": Optimizer, "rule": averaged_sgd, "moment_bits": 8}]
)
def test_a_mode_inside_backward_gives_the_bits_of_an_ordinary_step(mode, options):
    def after_training(mode):
        model, optimizer, _ = networks.in_mode(
            mode, torch.bfloat16, momentum=0.5, clip_tensor_norm=1.0, **options
        )
        return contents(networks.train(model, optimizer, range(3))), networks.outcome(optimizer)

    assert after_training(mode) == after_training(None)


def test_sgd_steps_a_sparse_embedding_as_pytorch_does():
    weights = []
    for make in (torch.optim.SGD, lambda *arguments: SGD(*arguments, lazy_rows=True)):
        table = torch.nn.Embedding.from_pretrained(
            torch.arange(24.0).reshape(6, 4), freeze=False, sparse=True
        )
        table(torch.tensor([4, 1, 4])).square().sum().backward()
        make(table.parameters(), 0.125).step()
        weights.append(table.weight)
    assert torch.equal(*weights)


def test_sgd_goes_on_from_the_sparse_buffer_of_pytorch_s():
    def step(optimizer, rows):
        optimizer.zero_grad()
        (weight,) = optimizer.param_groups[0]["params"]
        torch.nn.functional.embedding(torch.tensor(rows), weight, sparse=True).sum().backward()
        optimizer.step()

    theirs = torch.optim.SGD([weight := torch.nn.Parameter(torch.zeros(6, 4))], lr=0.125, momentum=0.5)
    step(theirs, [4, 1, 4])
    assert theirs.state[weight]["momentum_buffer"].is_sparse
    ours = SGD([twin := copy.deepcopy(weight)])
    ours.load_state_dict(theirs.state_dict())
    for optimizer in (ours, theirs):
        step(optimizer, [1, 2])
    assert torch.equal(twin, weight)


MAKERS = {
    "AdamW": AdamW,
    "SGD": lambda params: SGD(params, momentum=0.9),
    "lion": lambda params: Optimizer(params, fs.rules.lion),
    "ademamix": lambda params: Optimizer(params, ademamix),
}


@pytest.mark.parametrize("saver", MAKERS)
def test_the_state_of_another_rule_is_refused(saver):
    saved = trained(cls=MAKERS[saver])[0].state_dict()
    for name in MAKERS.keys() - {saver}:
        opt = MAKERS[name](parameters())
        assert_refused(opt, lambda opt=opt: opt.load_state_dict(saved), ValueError, name)
