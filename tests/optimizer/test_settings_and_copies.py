"""Hyper-parameters that change between steps, numbers in any library's arrays, and pickles of optimizers."""

import copy
import pickle

import numpy as np
import pytest
import torch

import fusestep as fs
from fusestep.testing._floats import BF16, F32
from support.producers import Exporter
from support.snapshots import refused, snapshot

CHANGES = {"betas": (0.5, 0.7), "eps": 0.25, "weight_decay": {"b": 0.0, "w": 0.5}}


def parameters():
    return {"b": np.linspace(1, 2, 5, dtype=F32), "w": np.linspace(-1, 1, 70).astype(BF16).reshape(7, 10).T}


def gradients(seed):
    rng = np.random.default_rng(seed)
    return {"b": rng.normal(size=5).astype(F32), "w": rng.normal(size=(10, 7)).astype(F32)}


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("accumulates", [False, True])
def test_a_setting_that_is_set_acts_like_the_constructors(name, accumulates):
    def step(opt, seed):
        return (opt.accumulate(gradients(seed)), opt.step()) if accumulates else opt.step(gradients(seed))

    step(changed := fs.AdamW(ours := parameters(), 0.1), 0)
    fresh = fs.AdamW(theirs := copy.deepcopy(ours), 0.1, **{name: CHANGES[name]})
    fresh.load_state_dict(changed.state_dict())
    setattr(changed, name, CHANGES[name])
    step(changed, 1), step(fresh, 1)
    assert snapshot([ours, changed]) == snapshot([theirs, fresh])
    assert getattr(changed, name) == CHANGES[name]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("betas", (0.9, 1)),
        ("betas", 0.9),
        ("eps", -1),
        ("eps", 1e-30),
        ("weight_decay", {"b": 0.1}),
        ("weight_decay", 1e300),
    ],
)
def test_a_bad_setting_is_refused_and_the_old_one_stays(name, value):
    opt, twin = fs.AdamW(parameters()), fs.AdamW(parameters())
    with refused(ValueError, name):
        setattr(opt, name, value)
    opt.step(gradients(0)), twin.step(gradients(0))
    assert getattr(opt, name) == getattr(twin, name) and snapshot(opt) == snapshot(twin)


def test_the_decays_that_are_read_or_were_given_are_copies():
    opt = fs.AdamW([np.ones(1), np.ones(1)], weight_decay=(given := [0.1, 0.2]))
    given[0] = opt.weight_decay[1] = 9
    assert opt.weight_decay == [0.1, 0.2]


def test_a_rate_in_an_array_is_read_at_each_step():
    opt = fs.AdamW(p := np.ones(1), lr := np.array(0.5), weight_decay=0)
    lr[...] = 0.25
    opt.step(np.ones(1))
    assert p[0] == pytest.approx(0.75)


class ArrayLike:
    """Like TensorFlow's tensors and Keras's variables, it has no `item`."""

    def __init__(self, value):
        self._value, self.shape = np.array(value), ()

    def __array__(self, dtype=None, copy=None):
        return self._value

    def __iter__(self):
        raise TypeError("a scalar cannot be iterated over")


@pytest.mark.parametrize("wrap", [ArrayLike, lambda x: Exporter(np.array(float(x))), torch.tensor, np.array])
def test_any_array_of_no_axes_is_a_number(wrap):
    def run(number):
        opt = fs.AdamW(
            p := np.ones(3),
            number(0.5),
            (number(0.5), 0.75),
            number(0.125),
            number(0.25),
            clip_value=number(0.5),
        )
        opt.step(np.arange(3.0), grad_multiplier=number(0.25))
        fs.adamw_update(
            p, np.ones(3), np.ones(3), np.ones(3), step=2, lr=number(0.5), weight_decay=number(0.5)
        )
        return p.tolist()

    assert run(wrap) == run(float)


def halving(steps):
    return 0.1 / 2**steps


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize(
    "options", [{}, {"amsgrad": True, "moment_bits": 8, "master_bits": 24, "seed": 5}], ids=str
)
def test_a_copy_takes_its_parameters_along_and_goes_on_alike(duplicate, options):
    opt = fs.AdamW(params := parameters(), halving, lr_scale={"b": 2, "w": 1}, clip_global_norm=1, **options)
    opt.betas = (0.5, 0.7)
    opt.step(gradients(0)), opt.accumulate(gradients(1))
    new_opt, new_params = duplicate((opt, params))
    before = snapshot([params, opt])
    new_opt.step(), new_opt.step(gradients(2))
    assert snapshot([params, opt]) == before
    opt.step(), opt.step(gradients(2))
    assert snapshot([new_params, new_opt]) == snapshot([params, opt])


def test_a_pickle_names_no_private_module():
    assert b"fusestep._" not in pickle.dumps(fs.AdamW({"a": [np.ones(2)]}))


def test_parameters_that_are_unpickled_read_only_are_refused_only_by_a_step():
    buffers = []
    saved = pickle.dumps(fs.AdamW(np.ones(3)), 5, buffer_callback=buffers.append)
    opt = pickle.loads(saved, buffers=map(bytes, buffers))
    assert opt.master_weights().tolist() == [1, 1, 1]
    with refused(ValueError, "read-only", unchanged=opt):
        opt.step(np.ones(3))


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
@pytest.mark.parametrize(
    ("param", "cause"), [(np.ones(9)[2:], "view of a larger array"), (torch.ones(3), "Tensor")]
)
def test_a_parameter_whose_copy_would_lose_its_link_is_refused(duplicate, param, cause):
    with refused(TypeError, "params[1]", cause, "state_dict"):
        duplicate(fs.AdamW([np.ones(1), param]))


def test_a_shallow_copy_is_refused():
    with refused(TypeError, "deepcopy"):
        copy.copy(fs.AdamW(np.ones(1)))
