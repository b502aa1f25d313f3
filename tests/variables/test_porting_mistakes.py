"""Habits from TensorFlow and Python that could go wrong here without a sound."""

import copy
import pickle

import numpy as np
import pytest
import torch

import fusestep as fs
from support.snapshots import refused


def wrapped(x):
    return fs.create_autocast_variable(fs.Variable(x))


def test_an_operator_does_not_cut_a_pytorch_gradient():
    x, v = torch.ones(2, requires_grad=True), fs.Variable([3.0, 4.0])
    with refused(TypeError, "gradient"):
        v * x
    with pytest.raises(TypeError):
        x * v
    assert (v * x.detach()).tolist() == [3, 4]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_sum_in_a_scope_rounds_once(dtype):
    w = wrapped(np.ones((4096, 2), np.float32))
    with fs.enable_auto_cast_variables(dtype):
        total = np.sum(w, axis=0)
        assert total.dtype == dtype and total.tolist() == [4096, 4096] and np.sum(w) == 8192


@pytest.mark.parametrize(
    ("pattern", "excluded"),
    [
        ("bias:0", ["dense/bias", "old/bias:0"]),
        ("(?:bias|gamma):0$", ["dense/bias", "old/bias:0", "ln/gamma"]),
        (r"gamma:\d+", ["ln/gamma"]),
        ("bias$", ["dense/bias"]),
        (r"(?:0|1)$", ["old/bias:0", "layer_1"]),
    ],
)
def test_a_pattern_with_tensorflows_suffix_matches_as_it_does_there(pattern, excluded):
    names = ["dense/bias", "old/bias:0", "bias/kernel", "ln/gamma", "layer_1"]
    variables = [fs.Variable(1.0, name=name) for name in names]
    opt = fs.AdamWeightDecay(0.5, weight_decay_rate=1, exclude_from_weight_decay=[pattern])
    opt.apply_gradients([(0.0, v) for v in variables])
    assert [float(v) for v in variables] == [1 if name in excluded else 0.5 for name in names]


def test_a_copy_of_a_wrapper_has_its_own_storage():
    w = wrapped([1.0])
    twin = copy.copy(w)
    w.assign([0.0])
    assert twin == 1 and isinstance(twin, fs.AutoCastVariable)


def test_errors_name_what_the_caller_wrote():
    with refused(ValueError, "init_lr"):
        fs.create_optimizer(-1e-3, 100, 10)
    with refused(TypeError, "IndexedSlices"):
        fs.AdamWeightDecay().apply_gradients([(torch.ones(2).to_sparse(), fs.Variable([1.0, 2.0]))])


def test_a_complex_variable_converts():
    assert complex(fs.Variable(1 + 2j)) == 1 + 2j


class Subclass(fs.Variable):
    pass


def test_pickles_name_no_private_module():
    schedule = fs.WarmUp(0.1, fs.PolynomialDecay(0.1, 10), 2)
    enums = fs.VariableAggregation.SUM, fs.VariableSynchronization.ON_READ
    stored = pickle.dumps((schedule, enums, wrapped([1.0]), fs.IndexedSlices([1.0], [0]), Subclass(1)))
    assert b"fusestep._" not in stored
    assert pickle.loads(stored)[:2] == (schedule, enums)


def test_an_accumulator_refuses_pairs_and_copies():
    accumulator = fs.GradientAccumulator()
    with refused(TypeError, "gradients[0]", "pair"):
        accumulator([(np.ones(2), fs.Variable([1.0, 2.0]))])
    with refused(TypeError, "cannot be pickled or copied"):
        copy.copy(accumulator)


def test_a_clip_norm_is_not_taken_for_a_name():
    v = fs.Variable([1.0])
    with refused(TypeError, "name", "global_clipnorm", unchanged=[v]):
        fs.AdamWeightDecay().apply_gradients([([1.0], v)], 1.0)


def test_a_first_step_that_fails_in_the_schedule_leaves_no_slots():
    opt, v = fs.AdamWeightDecay(lambda step: 1 / step), fs.Variable([1.0])
    with pytest.raises(ZeroDivisionError):
        opt.apply_gradients([([1.0], v)])
    with pytest.raises(KeyError):
        opt.get_slot(v, "m")


def test_a_load_that_leaves_out_a_trained_variable_warns(tmp_path):
    opt, v, u = fs.AdamWeightDecay(), fs.Variable([1.0]), fs.Variable([1.0], name="u")
    opt.save(tmp_path / "file", [v])
    opt.apply_gradients([([1.0], u)])
    with pytest.warns(UserWarning, match=r"leaves out.*'u'"):
        opt.load(tmp_path / "file", [v])


def test_a_copy_keeps_a_subclass_and_its_attributes():
    class Tagged(fs.Variable):
        def __init__(self, tag):
            super().__init__([1.0])
            self.tag = tag

    v = Tagged("x")
    for twin in (copy.copy(v), copy.deepcopy(v)):
        twin.assign([2.0])
        assert (type(twin), twin.tag, twin == 2, v == 1) == (Tagged, "x", True, True)
