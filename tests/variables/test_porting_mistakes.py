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


@pytest.mark.parametrize(
    ("warm_up", "options", "rates"),
    [
        (300, {}, [299 / 300, 1, 699 / 700, 0]),
        (300, {"offset_decay": False}, [299 / 300, 0.7, 0.699, 0]),
        (1000, {}, [0.299, 0.3, 0.301, 0]),
    ],
)
def test_create_optimizer_reaches_its_rate_and_a_config_keeps_its_meaning(warm_up, options, rates):
    optimizer = fs.create_optimizer(1.0, 1000, warm_up, **options)
    for each in optimizer, fs.AdamWeightDecay.from_config(optimizer.get_config()):
        # Two roundings of numbers up to 1.
        assert each.learning_rate([299, 300, 301, 1000]).tolist() == pytest.approx(rates, abs=2**-23)


def test_create_optimizer_decays_no_norm_or_bias_and_ignores_no_argument():
    variables = [fs.Variable(1.0, name=name) for name in ("LayerNorm/gamma", "layer_norm", "bias", "kernel")]
    fs.create_optimizer(1.0, 10, 0, weight_decay_rate=0.5).apply_gradients([(0.0, v) for v in variables])
    assert list(map(float, variables)) == [1, 1, 1, 0.5]
    with refused(ValueError, "lamb", "adamw"):
        fs.create_optimizer(1.0, 10, 0, optimizer_type="lamb")
    with refused(TypeError, "learning_rate"):
        fs.create_optimizer(1.0, 10, 0, learning_rate=0.1)


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_a_rate_in_an_array_is_followed(make):
    v, optimizer = fs.Variable(1.0), fs.AdamWeightDecay(rate := make(0.5), weight_decay_rate=1)
    rate[...] = 0.25
    optimizer.apply_gradients([(0.0, v)])
    assert v == 0.75 and optimizer.get_config()["learning_rate"] == 0.25


def test_a_schedule_that_ends_a_rounding_error_below_zero_trains_on():
    v, optimizer = fs.Variable(1.0), fs.AdamWeightDecay(lambda _: np.float32(-4.7e-11))
    optimizer.apply_gradients([(1.0, v)])
    assert v == 1 and optimizer.iterations == 1


@pytest.mark.parametrize(
    "call",
    [
        fs.AdamWeightDecay().apply_gradients,
        fs.GradientAccumulator(),
        fs.filter_empty_gradients,
        fs.all_reduce_sum_gradients,
        fs.make_gradient_clipvalue_fn(1),
        fs.make_gradient_clipnorm_fn(1),
        fs.make_global_gradient_clipnorm_fn(1),
        lambda variables: fs.AdamWeightDecay().load("unopened", variables),
    ],
)
def test_a_used_up_iterator_is_refused(call):
    with refused(ValueError, "used up"):
        call(zip([], [], strict=True))


@pytest.mark.parametrize(
    ("start", "write"),
    [
        (np.int8([127]), lambda v: v.assign_add([1])),
        (np.uint8([0]), lambda v: v.assign_sub([1])),
        (np.int64([2**62]), lambda v: v.scatter_mul(fs.IndexedSlices(2, [0]))),
        (np.int32([0]), lambda v: v.scatter_add(fs.IndexedSlices(2**30, [0, 0]))),
        (np.int8([-128]), lambda v: v.scatter_div(fs.IndexedSlices(-1, [0]))),
    ],
)
def test_integers_do_not_wrap_around(start, write):
    v = fs.Variable(start)
    with refused(ValueError, "wrap around", unchanged=v):
        write(v)


def test_skip_nonfinite_and_a_multiplier_undo_a_loss_scale():
    v, optimizer = fs.Variable(1.0), fs.AdamWeightDecay(beta_1=0, skip_nonfinite=True)
    assert optimizer.apply_gradients([(np.inf, v)], grad_multiplier=2**-10).skipped and v == 1
    assert not optimizer.apply_gradients([(3072.0, v)], grad_multiplier=2**-10).skipped
    assert optimizer.get_slot(v, "m") == 3 and optimizer.iterations == 1
    assert fs.AdamWeightDecay.from_config(optimizer.get_config()).apply_gradients([(np.nan, v)]).skipped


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


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
def test_errors_name_what_the_caller_wrote():
    with refused(ValueError, "init_lr"):
        fs.create_optimizer(-1e-3, 100, 10)
    with refused(TypeError, "IndexedSlices"):
        fs.AdamWeightDecay().apply_gradients([(torch.ones(1, 2).to_sparse_csr(), fs.Variable([[1.0, 2.0]]))])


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


def test_a_copy_keeps_a_subclass_and_its_attributes():
    class Tagged(fs.Variable):
        def __init__(self, tag):
            super().__init__([1.0])
            self.tag = tag

    v = Tagged("x")
    for twin in (copy.copy(v), copy.deepcopy(v)):
        twin.assign([2.0])
        assert (type(twin), twin.tag, twin == 2, v == 1) == (Tagged, "x", True, True)
