"""What the recorded cases leave open about the optimizer, its schedules and its configs."""

import copy
import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import fusestep as fs
from fusestep._engine.table import BoundTable
from fusestep.testing import assert_same_bits
from fusestep.testing._floats import BF16, F32, FLOATS, values
from support.snapshots import refused, snapshot


def variable(name="w", shape=(3, 2)):
    return fs.Variable(np.ones(shape, F32), name=name)


ONES = np.ones((3, 2), F32)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (None, None),
        ("clipvalue", "clip_value"),
        ("clipnorm", "clip_tensor_norm"),
        ("global_clipnorm", "clip_global_norm"),
    ],
)
def test_it_has_the_bits_of_adamw_with_keras_epsilon_in_every_dtype(ours, theirs, backend):
    rng = np.random.default_rng(0)
    params = [values(rng, (5, 7), dtype) for dtype in FLOATS]
    variables = [fs.Variable(param, name=param.dtype.name) for param in params]
    optimizer = fs.AdamWeightDecay(
        1e-3, 0.8, 0.9, 1e-3, True, 0.1, None, "^float16", backend=backend, **({ours: 0.5} if ours else {})
    )
    decays = [0.1 * (v.name != "float16") for v in variables]
    twin = fs.AdamW(
        params,
        1e-3,
        (0.8, 0.9),
        1e-3,
        decays,
        amsgrad=True,
        eps_style="keras",
        backend=backend,
        **({theirs: 0.5} if theirs else {}),
    )
    for _ in range(5):
        grads = [values(rng, (5, 7), dtype) for dtype in reversed(FLOATS)]
        with fs.enable_auto_cast_variables(BF16):
            result = optimizer.apply_gradients(zip(grads, map(fs.AutoCastVariable, variables), strict=True))
        assert result.grad_norm == twin.step(grads).grad_norm
    for v, param, m in zip(variables, params, twin.moments()[0], strict=True):
        assert_same_bits(v.numpy(), param)
        assert_same_bits(optimizer.get_slot(v, "m").numpy(), m)


def test_a_call_is_one_step_of_the_engine_whose_table_is_kept_while_the_list_repeats():
    a, b, optimizer = variable(), variable(), fs.AdamWeightDecay(clipvalue=1, global_clipnorm=1)
    sparse = fs.IndexedSlices(ONES, [2, 0, 2])
    with mock.patch.object(BoundTable, "step", autospec=True, side_effect=BoundTable.step) as step:
        for pairs in ([(ONES, a), (sparse, b)], [(sparse, a), (ONES, b)], [(ONES, b), (ONES, a)]):
            optimizer.apply_gradients(pairs)
    first, second, third = (call.args[0] for call in step.call_args_list)
    assert first is second is not third


def test_later_calls_may_bring_other_variables_which_share_the_count():
    early, late, optimizer = variable(), variable(), fs.AdamWeightDecay(0.1, epsilon=1e-15)
    for _ in range(9):
        optimizer.apply_gradients([(ONES, early), (None, late)])
    with refused(KeyError, "no slots"):
        optimizer.get_slot(late, "m")
    before = snapshot([early, optimizer.get_slot(early, "v")])
    optimizer.apply_gradients([(None, early), (ONES, late)])
    assert snapshot([early, optimizer.get_slot(early, "v")]) == before and optimizer.iterations == 10
    move = 0.1 * np.sqrt(1 - 0.999**10) / (1 - 0.9**10) * 0.1 / np.sqrt(0.001)
    np.testing.assert_allclose(late.numpy(), 1 - move, rtol=8 * 2.0**-24)


def test_slots_and_the_rate_can_be_set():
    w, optimizer = variable(), fs.AdamWeightDecay(0)
    optimizer.apply_gradients([(ONES, w)])
    assert (w == 1).all()
    optimizer.get_slot(w, "m").assign(-ONES)
    optimizer.learning_rate = schedule = mock.Mock(return_value=fs.Variable(0.1))
    optimizer.apply_gradients([(0 * ONES, w)])
    schedule.assert_called_once_with(1)
    assert (w > 1).all() and optimizer.learning_rate is schedule
    with refused(KeyError, "vhat"):
        optimizer.get_slot(w, "vhat")
    with refused(AttributeError, "lr"):
        optimizer.lr = 0.1
    with refused(TypeError, "get_config"):
        copy.deepcopy(optimizer)


@pytest.mark.parametrize("clip", ["clipvalue", "clipnorm", "global_clipnorm"])
def test_a_threshold_of_zero_leaves_only_the_decay(clip, backend):
    pairs = [(ONES, variable()), (0 * ONES, variable()), (fs.IndexedSlices(ONES, [0, 0, 1]), variable())]
    fs.AdamWeightDecay(0.5, weight_decay_rate=0.5, backend=backend, **{clip: 0}).apply_gradients(pairs)
    assert all((w == 0.75).all() for _, w in pairs)


def test_gradients_may_be_numbers_variables_or_other_libraries_arrays():
    import jax.numpy as jnp
    import torch

    forms = [
        ONES.tolist(),
        [[1, 1]] * 3,
        -fs.IndexedSlices([[-1, -1]] * 3, [2, 0, 1]),
        variable(),
        jnp.ones((3, 2), jnp.bfloat16),
        torch.ones(3, 2, dtype=torch.bfloat16, requires_grad=True),
        fs.IndexedSlices(torch.ones(3, 1, 2), jnp.array([[2], [0], [1]])),
    ]
    expected, *variables = (variable() for _ in range(1 + len(forms)))
    fs.AdamWeightDecay().apply_gradients([(ONES, expected), *zip(forms, variables, strict=True)])
    assert snapshot(variables) == snapshot([expected] * len(forms)) and (expected < 1).all()


BAD_PAIRS = {
    "not a pair": (lambda w: ONES, TypeError, "zip("),
    "swapped": (lambda w: (variable(), ONES), TypeError, "variable 1 must be a fusestep.Variable"),
    "twice": (lambda w: (ONES, fs.AutoCastVariable(w)), ValueError, "twice, at 0 and at 1"),
    "integer variable": (lambda w: (1.0, fs.Variable(1)), TypeError, "only floats"),
    "integer gradient": (lambda w: (ONES.astype(int), variable("x")), TypeError, "gradient of pair 1 ('x')"),
    "integer rows": (
        lambda w: (fs.IndexedSlices(ONES.astype(int), [0, 1, 2]), variable()),
        TypeError,
        "int64",
    ),
    "shape": (lambda w: (ONES.T, variable("x")), ValueError, "gradient of pair 1 ('x') has shape (2, 3)"),
    "row": (lambda w: (fs.IndexedSlices(ONES, [0, 1, 3]), variable("x")), IndexError, "3 is out of range"),
    "width": (lambda w: (fs.IndexedSlices(ONES.T, [0, 1]), variable("x")), ValueError, "need (2, 2)"),
    "dense_shape": (lambda w: (fs.IndexedSlices(ONES, [0, 1, 2], (9, 2)), variable()), ValueError, "(9, 2)"),
}


@pytest.mark.parametrize(("make", "error", "fragment"), BAD_PAIRS.values(), ids=BAD_PAIRS)
def test_a_bad_pair_changes_nothing(make, error, fragment):
    w, optimizer = variable(), fs.AdamWeightDecay(weight_decay_rate=0.1)
    with refused(error, fragment, unchanged=[w, optimizer.iterations]):
        optimizer.apply_gradients([(ONES, w), make(w)])
    with refused(KeyError, "no slots"):
        optimizer.get_slot(w, "m")


@pytest.mark.parametrize(
    ("rate", "count", "fragment"), [(np.nan, 0, "learning_rate(0)"), (1, -1, "iterations")]
)
def test_a_bad_rate_or_count_changes_nothing(rate, count, fragment):
    w, optimizer = variable(), fs.AdamWeightDecay(lambda _: rate)
    with refused(ValueError, fragment, unchanged=[w, optimizer.iterations.assign(count)]):
        optimizer.apply_gradients([(ONES, w)])


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("learning_rate", -1, ValueError),
        ("learning_rate", "0.1", TypeError),
        ("beta_1", 1, ValueError),
        ("beta_2", np.nan, ValueError),
        ("epsilon", -1e-7, ValueError),
        ("epsilon", 0, ValueError),
        ("decay", 1e39, ValueError),
        ("skip_nonfinite", "no", TypeError),
        ("exclude_from_weight_decay", [""], ValueError),
        ("include_in_weight_decay", "", ValueError),
        ("exclude_from_weight_decay", iter([]), ValueError),
        ("weight_decay_rate", np.inf, ValueError),
        ("decay", -0.1, ValueError),
        ("global_clipnorm", np.nan, ValueError),
        ("amsgrad", "no", TypeError),
        ("include_in_weight_decay", [3], TypeError),
        ("exclude_from_weight_decay", "(", ValueError),
        ("name", None, TypeError),
    ],
)
def test_a_bad_hyper_parameter_is_named(name, value, error):
    with refused(error, name):
        fs.AdamWeightDecay(**{name: value})


def test_no_pairs_are_no_step():
    optimizer = fs.AdamWeightDecay()
    assert optimizer.apply_gradients([]).grad_norm is None and optimizer.iterations == 0


def warnings_of(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    assert all(warning.filename == __file__ for warning in caught)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("rate", "patterns", "warns"),
    [(0.1, ["bias"], True), (0, ["bias"], False), (0.1, ["bias", "w"], False), (0.1, [], False)],
)
@pytest.mark.parametrize("argument", ["include_in_weight_decay", "exclude_from_weight_decay"])
def test_patterns_that_match_nothing_give_one_warning(argument, rate, patterns, warns):
    optimizer = fs.AdamWeightDecay(weight_decay_rate=rate, **{argument: patterns})
    messages = warnings_of(lambda: [optimizer.apply_gradients([(ONES, variable())]) for _ in range(2)])
    assert [argument in message for message in messages] == [True] * warns


def test_endless_skips_give_one_warning():
    optimizer, pairs = fs.AdamWeightDecay(clipnorm=1), [(ONES * np.inf, variable())]
    (message,) = warnings_of(lambda: [optimizer.apply_gradients(pairs) for _ in range(40)])
    assert "32 steps in a row" in message


def test_missing_gradients_are_logged_by_name_once_while_the_list_repeats(caplog):
    optimizer, pairs = fs.AdamWeightDecay(), [(ONES, variable()), (None, fs.Variable(1, name="frozen"))]
    for _ in range(2):
        optimizer.apply_gradients(pairs)
    assert caplog.messages == ["these variables have no gradient: ['frozen']"]


def test_threads_may_share_an_optimizer():
    optimizer, variables = fs.AdamWeightDecay(), [variable() for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda w: optimizer.apply_gradients([(ONES, w)]), variables * 25))
    assert optimizer.iterations == 100
    assert snapshot([optimizer.get_slot(w, "m") for w in variables]) == snapshot(
        [optimizer.get_slot(variables[0], "m")] * 4
    )


def test_a_config_survives_json_with_its_patterns_and_nested_schedules():
    optimizer = fs.create_optimizer(
        np.float32(0.5),
        np.int64(20),
        5,
        power=2,
        include_in_weight_decay="head",
        clipvalue=0,
        decay=0.1,
    )
    config = json.loads(json.dumps(optimizer.get_config(), allow_nan=False))
    decay = {
        "initial_learning_rate": 0.5,
        "decay_steps": 15,
        "end_learning_rate": 0,
        "power": 2,
        "cycle": False,
        "name": None,
    }
    warm_up = {
        "initial_learning_rate": 0.5,
        "decay_schedule_fn": {"class_name": "PolynomialDecay", "config": decay},
        "warmup_steps": 5,
        "power": 1,
        "name": None,
        "offset_decay": True,
    }
    assert config == {
        "name": "AdamWeightDecay",
        "learning_rate": {"class_name": "WarmUp", "config": warm_up},
        "decay": 0.1,
        "beta_1": 0.9,
        "beta_2": 0.999,
        "epsilon": 1e-6,
        "amsgrad": False,
        "weight_decay_rate": 0.01,
        "include_in_weight_decay": ["head"],
        "exclude_from_weight_decay": ["LayerNorm", "layer_norm", "bias"],
        "clipvalue": 0,
    }
    again = fs.AdamWeightDecay.from_config(config)
    assert again.get_config() == config and again.learning_rate == optimizer.learning_rate


class InverseRoot:
    def __call__(self, step):
        return step**-0.5

    def get_config(self):
        return {}

    @classmethod
    def from_config(cls, config):
        return cls(**config)


def test_a_schedule_of_ones_own_need_not_exist_during_the_warm_up_and_reloads_by_name():
    config = fs.AdamWeightDecay(fs.WarmUp(0.5, InverseRoot(), 4)).get_config()
    with refused(ValueError, "InverseRoot", "custom_objects"):
        fs.AdamWeightDecay.from_config(config)
    schedule = fs.AdamWeightDecay.from_config(config, {"InverseRoot": InverseRoot}).learning_rate
    assert [schedule(step) for step in (0, fs.Variable(2), 16)] == [0, 0.25, 0.25]
    with refused(TypeError, "learning_rate has no config"):
        fs.AdamWeightDecay(lambda _: 0.1).get_config()


@pytest.mark.parametrize(
    ("make", "error", "fragment"),
    [
        (lambda: fs.PolynomialDecay(1, 5)(-1), ValueError, "negative"),
        (lambda: fs.PolynomialDecay(np.nan, 5), ValueError, "initial_learning_rate"),
        (lambda: fs.WarmUp(1, 0.1, 5), TypeError, "callable"),
        (lambda: fs.WarmUp(1, abs, -1), ValueError, "warmup_steps"),
        (lambda: fs.create_optimizer(1, 0, 0), ValueError, "num_train_steps"),
        (lambda: fs.make_gradient_clipnorm_fn(-1), ValueError, "clipnorm"),
    ],
)
def test_a_bad_schedule_or_threshold_is_refused(make, error, fragment):
    with refused(error, fragment):
        make()
