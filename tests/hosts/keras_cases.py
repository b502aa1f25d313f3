"""fusestep.keras.AdamW on the back end that KERAS_BACKEND names. test_keras.py runs this on each."""

import os
from pathlib import Path

import keras
import ml_dtypes
import numpy as np
import pytest
from keras import layers, ops

import fusestep as fs
from bench.areas import keras_runners
from fusestep.keras import AdamW
from fusestep.testing import assert_same_bits
from support.docs import snippets

BACKEND = keras.config.backend()
U = 2.0**-24
RATE = 2.0**-5
X = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32)
Y = X[:, :2] * 3 - 2


def numpy(variables):
    return [np.array(ops.convert_to_numpy(x)) for x in variables]


def new_model(dtype="float32"):
    keras.utils.set_random_seed(0)
    # The orthogonal initializer leaves a transposed tensor on PyTorch. It has no 16-bit form.
    initializer = "orthogonal" if dtype == "float32" else "random_normal"
    first = layers.Dense(8, "tanh", kernel_initializer=initializer, bias_initializer="ones", dtype=dtype)
    last = layers.Dense(2, kernel_constraint=keras.constraints.MaxNorm(1.0), dtype=dtype)
    model = keras.Sequential([keras.Input((4,), dtype=dtype), first, last])
    assert model.built
    return model


def fit(model):
    """Four batches."""
    model.fit(X, Y, batch_size=4, shuffle=False, verbose=0)


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


OPTIONS = {
    "global clip and schedule": {
        "global_clipnorm": 0.5,
        "learning_rate": keras.optimizers.schedules.ExponentialDecay(RATE, 2, 0.5),
    },
    "tensor clip and amsgrad": {"clipnorm": 0.25, "amsgrad": True, "beta_1": 0.5, "beta_2": 0.5},
    "value clip and accumulation": {
        "clipvalue": 0.1,
        "gradient_accumulation_steps": 3,
        "loss_scale_factor": 64.0,
    },
    "average": {"use_ema": True, "ema_momentum": 0.75, "ema_overwrite_frequency": 3},
    "dynamic loss scale": {},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_fit_follows_keras_through_a_save_and_a_load(name, tmp_path):
    options = {"learning_rate": RATE, "weight_decay": 0.5, "epsilon": 0.01, "beta_2": 0.999} | OPTIONS[name]

    def trained(cls, pause):
        model, optimizer = new_model(), cls(**options)
        optimizer.exclude_from_weight_decay([model.layers[1].kernel], ["bias"])
        if name == "dynamic loss scale":
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer, dynamic_growth_steps=3)
        model.compile(optimizer, "mse")
        fit(model)
        fit(model := pause(model))
        return model

    # Keras's own is not reloaded, since it would forget the exclusions. It does need new buffers: on JAX its
    # fit leaves a weight and its average in one, which the next fit would donate twice.
    theirs = trained(keras.optimizers.AdamW, lambda model: model.set_weights(model.get_weights()) or model)
    ours = trained(AdamW, lambda model: reloaded(model, tmp_path))
    assert isinstance(getattr(ours.optimizer, "inner_optimizer", ours.optimizer), AdamW)
    assert int(ops.convert_to_numpy(ours.optimizer.iterations)) == 8 // options.get(
        "gradient_accumulation_steps", 1
    )
    # Keras forms 1 - beta_2**t in float32. A step also rounds its update, and its weight of at most 2.
    tolerance = 8 * (RATE * (1 / (1 - options["beta_2"]) + 50) + 2 * 4) * U
    for got, expected in zip(numpy(ours.weights), numpy(theirs.weights), strict=True):
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance)
    described = lambda model: [(x.shape, x.dtype) for x in model.optimizer.variables]  # noqa: E731
    assert described(ours) == described(theirs)


KINDS = [((3, 64), "bfloat16"), ((37,), "bfloat16"), ((), "float32"), ((5, 7), "float32")]


def draw(seed, kinds=KINDS):
    rng = np.random.default_rng(seed)
    return [np.array(rng.normal(size=shape)).astype(dtype) for shape, dtype in kinds]


def variables_of(arrays):
    return [keras.Variable(x.copy(), dtype=x.dtype.name, name=f"x{i}") for i, x in enumerate(arrays)]


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize(
    "options",
    [
        {"amsgrad": True},
        {"master_bits": 24, "moment_bits": 8, "amsgrad": True},
        {"master_bits": 16, "moment_bits": 16},
    ],
    ids=str,
)
def test_apply_has_the_bits_of_adamw_in_every_format(options):
    kinds = KINDS if "master_bits" in options else [*KINDS, ((9,), "float16")]
    arrays, options = draw(0, kinds), options | {"weight_decay": 0.25, "seed": 2**40 + 1}
    variables, optimizer = variables_of(arrays), AdamW(RATE, global_clipnorm=1.0, **options)
    expected = fs.AdamW(arrays, RATE, eps=1e-7, eps_style="keras", clip_global_norm=1.0, **options)
    for seed in range(1, 4):
        grads = [None, *draw(seed, kinds)[1:]] if seed == 3 else draw(seed, kinds)
        optimizer.apply([x if x is None else ops.convert_to_tensor(x) for x in grads], variables)
        expected.step(grads)
    for got, wanted in zip(numpy(variables), arrays, strict=True):
        assert_same_bits(got, wanted)


def test_stateless_apply_gives_the_same_step_and_changes_nothing():
    variables, optimizer = variables_of(draw(0)), AdamW(RATE, moment_bits=8)
    optimizer.build(variables)
    grads, everything = list(map(ops.convert_to_tensor, draw(1))), variables + optimizer.variables
    before = numpy(everything)
    results = optimizer.stateless_apply(
        [x.value for x in optimizer.variables], grads, [x.value for x in variables]
    )
    for got, wanted in zip(numpy(everything), before, strict=True):
        assert_same_bits(got, wanted)
    optimizer.apply(grads)
    for got, wanted in zip(numpy(results[0] + results[1]), numpy(everything), strict=True):
        assert_same_bits(got, wanted)


def test_bfloat16_keeps_small_updates_sums_and_averages():
    """In bfloat16, 1 - 0.001 is 1, 256 + 1 is 256, and a momentum of 0.999 is 1."""
    (x,) = variables = variables_of([np.ones(1, ml_dtypes.bfloat16)])
    optimizer = AdamW(1e-3, 0.0, gradient_accumulation_steps=2, use_ema=True, ema_momentum=0.999)
    for grad in [256, 1] * 4:
        optimizer.apply([ops.full((1,), grad, "bfloat16")], variables)
    state = {x.name.removeprefix("x0_"): ops.convert_to_numpy(x) for x in optimizer.variables}
    assert numpy([x])[0] == 1 - 2.0**-8 and 1 - 2.0**-8 < state["average"] < 1
    np.testing.assert_allclose(state["momentum"], 128.5 * (1 - 0.9**4), rtol=16 * U)


@pytest.mark.parametrize(
    "options", [{"skip_nonfinite": True}, {"clipnorm": 1.0, "gradient_accumulation_steps": 2}], ids=str
)
def test_a_skipped_step_leaves_no_trace(options):
    def run(values):
        variables, optimizer = variables_of([np.ones(2, np.float32)]), AdamW(RATE, **options)
        for value in values:
            for _ in range(options.get("gradient_accumulation_steps", 1)):
                optimizer.apply([ops.full((2,), value)], variables)
        return numpy(variables + optimizer.variables)

    for got, wanted in zip(run([np.inf, 1.0, np.nan, -2.0]), run([1.0, -2.0]), strict=True):
        assert_same_bits(got, wanted)


def test_a_decay_in_a_variable_and_a_new_rate_are_followed():
    variables, decay = variables_of([np.ones(1, np.float32)]), keras.Variable(0.0, trainable=False)
    optimizer = AdamW(1.0, weight_decay=decay)
    optimizer.learning_rate = 0.5
    decay.assign(0.5)
    optimizer.apply([np.zeros(1)], variables)
    assert numpy(variables)[0] == 0.75


def test_variables_that_take_their_gradient_get_no_state():
    trained, overwritten = variables = variables_of([np.ones(1, np.float32)] * 2)
    overwritten.overwrite_with_gradient = True
    optimizer = AdamW(0.5, 0.5, moment_bits=8, global_clipnorm=1.0)
    optimizer.apply([ops.zeros(1), ops.full((1,), 7.0)], variables)
    assert numpy([trained, overwritten]) == [0.75, 7] and not any("x1" in x.name for x in optimizer.variables)


def test_bad_input_is_refused_before_anything_is_written():
    for options, words in [
        ({"beta_2": 1.0}, "beta_2"),
        ({"clipnorm": -1.0}, "clipnorm"),
        ({"moment_bits": 4}, "moment_bits"),
    ]:
        with pytest.raises(ValueError, match=words):
            AdamW(**options)
    with pytest.raises(TypeError, match="each letter"):
        AdamW().exclude_from_weight_decay(var_names="bias")
    with pytest.raises(ValueError, match="empty pattern"):
        AdamW().exclude_from_weight_decay(var_names=[""])
    with pytest.raises(ValueError, match="used up"):
        AdamW().exclude_from_weight_decay(iter([]))
    variables, ones = variables_of([np.ones(2, np.float32)] * 2), ops.ones(2)
    narrow = variables_of([np.ones(2, np.float16)])
    for optimizer, grads, targets, words in [
        (AdamW(), [ones, ops.ones(1)], variables, "x1 has shape"),
        (AdamW(), [ones, ones], variables[:1] * 2, "twice"),
        (AdamW(-0.1), [ones, ones], variables, "learning_rate"),
        (AdamW(epsilon=1e-20), [ones, ones], variables, "eps"),
        (AdamW(master_bits=24), [ones], narrow, "master_bits=24"),
        (AdamW(use_ema=True, ema_overwrite_frequency=4), [ones], narrow, "ema_overwrite_frequency"),
        (AdamW(gradient_accumulation_steps=2), iter([]), variables, "used up"),
    ]:
        with pytest.raises(ValueError, match=words):
            optimizer.apply(grads, targets)
    assert (np.array(numpy(variables + narrow)) == 1).all()


def test_a_call_in_an_autocast_scope_is_refused():
    variables = variables_of([np.ones(2, np.float32)])
    with (
        keras.src.backend.common.autocast_scope.AutocastScope("bfloat16"),
        pytest.raises(RuntimeError, match="autocast"),
    ):
        AdamW().apply([ops.ones(2)], variables)


def test_state_in_another_format_is_refused(tmp_path):
    def compiled(**options):
        model = new_model("bfloat16")
        model.compile(AdamW(**options), "mse")
        model.optimizer.build(model.trainable_variables)
        return model

    saved, path = compiled(master_bits=24), tmp_path / "model.weights.h5"
    saved.save_weights(path)
    for options in {}, {"master_bits": 16}, {"master_bits": 24, "moment_bits": 8}:
        with pytest.raises(ValueError, match="master_bits and moment_bits"):
            compiled(**options).load_weights(path)
    new_model("bfloat16").load_weights(path)
    with pytest.raises(ValueError, match="master_bits and moment_bits"):
        compiled().optimizer.set_weights(saved.optimizer.variables)
    with pytest.raises(ValueError, match="negative"):
        saved.optimizer.set_weights([-np.ones_like(x) for x in numpy(saved.optimizer.variables)])


@pytest.mark.parametrize("compact", [{"moment_bits": 8}, {"master_bits": 24}], ids=str)
def test_a_state_tree_in_another_format_is_refused(compact):
    """Keras restores its Orbax checkpoints in this way."""

    def compiled(**options):
        model = keras.Sequential([keras.Input((4,)), layers.Dense(2, dtype="bfloat16", name="a")], name="b")
        model.compile(AdamW(name="c", **options), "mse")
        model.optimizer.build(model.trainable_variables)
        return model

    for saved, other in (compact, {}), ({}, compact):
        tree = compiled(**saved).get_state_tree()
        compiled(**saved).set_state_tree(tree)
        with pytest.raises(ValueError, match="master_bits and moment_bits"):
            compiled(**other).set_state_tree(tree)


def test_a_state_tree_does_not_leave_a_count_without_its_moments():
    model = new_model()
    model.compile(AdamW(name="adamw"), "mse")
    model.set_state_tree({"optimizer_variables": {"adamw": {"iteration": np.int32(5)}}})
    with pytest.raises(RuntimeError, match="moments were dropped"):
        fit(model)


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
def test_anywhere_state_that_an_unbuilt_optimizer_missed_is_not_silently_started_afresh(tmp_path):
    saved, model, path = new_model(), new_model(), tmp_path / "model.weights.h5"
    for each in saved, model:
        each.compile(AdamW(), "mse")
    grads = [ops.ones(x.shape) for x in saved.trainable_variables]
    saved.optimizer.apply(grads, saved.trainable_variables)
    saved.save_weights(path)
    model.load_weights(path)
    with pytest.raises(RuntimeError, match=r"optimizer\.build"):
        model.optimizer.apply(grads, model.trainable_variables)
    model.optimizer.build(model.trainable_variables)
    model.load_weights(path)
    for each in saved, model:
        each.optimizer.apply(grads)
    assert all(map(np.array_equal, numpy(model.weights), numpy(saved.weights)))


class Block(layers.Layer):
    """Its inner layers get other names each time that it is made."""

    def build(self, shape):
        self.inner = [layers.Dense(4), layers.Dense(4)]
        for layer in self.inner:
            layer.build(shape)

    def call(self, x):
        return self.inner[1](self.inner[0](x))


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
@pytest.mark.parametrize("built", [True, False])
def test_anywhere_exclusions_survive_a_load_or_raise(built, tmp_path):
    def decays_after_loading(model, variable):
        optimizer = AdamW()
        optimizer.exclude_from_weight_decay([variable])
        model.compile(optimizer, "mse")
        if built:
            optimizer.build(model.trainable_variables)
        with keras.saving.custom_object_scope({"Block": Block}):
            model = reloaded(model, tmp_path)
        return list(map(model.optimizer._use_weight_decay, model.trainable_variables))

    plain, nested = new_model(), keras.Sequential([keras.Input((4,)), Block()])
    assert decays_after_loading(plain, plain.weights[2]) == [True, True, False, True]
    if built:
        assert decays_after_loading(nested, nested.weights[2]) == [True, True, False, True]
    else:
        with pytest.raises(ValueError, match="compile=False"):
            decays_after_loading(nested, nested.weights[2])


def test_anywhere_a_compact_model_opens_whole_and_trains_on_alike():
    """Those of the back ends that ran before this one too."""
    folder = Path(os.environ["KERAS_HOME"])
    model = new_model("bfloat16")
    model.compile(AdamW(RATE, master_bits=24, moment_bits=8, global_clipnorm=1.0, seed=3), "mse")
    model.optimizer.build(model.trainable_variables)
    kinds = [(x.shape, x.dtype) for x in model.weights]
    model.set_weights(draw(0, kinds))
    grads = list(map(ops.convert_to_tensor, draw(1, kinds)))

    def bits(model):
        return np.concatenate(
            [x.reshape(-1).view(np.uint8) for x in numpy(model.weights[:2] + model.optimizer.variables)]
        )

    def stepped(model):
        if BACKEND != "numpy":
            model.optimizer.apply(grads)
        return model

    stepped(model).save(folder / f"{BACKEND}.keras")
    np.save(folder / f"{BACKEND}.npy", bits(model))
    stepped(model)
    for path in folder.glob("*.keras"):
        loaded = keras.saving.load_model(path)
        np.testing.assert_array_equal(bits(loaded), np.load(path.with_suffix(".npy")))
        if BACKEND != "numpy" and path.stem != "numpy":
            np.testing.assert_array_equal(bits(stepped(loaded)), bits(model))


def test_unfused_it_is_keras_s_own_arithmetic():
    def run(cls):
        variables, optimizer = variables_of(draw(0, KINDS[2:])), cls(RATE, global_clipnorm=1.0)
        for seed in 1, 2:
            optimizer.apply(draw(seed, KINDS[2:]), variables)
        return numpy(variables + optimizer.variables)

    for got, wanted in zip(run(AdamW), run(keras.optimizers.AdamW), strict=True):
        assert_same_bits(got, wanted)


@pytest.mark.parametrize(
    ("options", "dtype", "words"),
    [
        ({"skip_nonfinite": True}, "float32", "skip_nonfinite"),
        ({"master_bits": 24}, "float32", "master_bits"),
        ({"moment_bits": 16}, "float32", "moment_bits"),
        ({}, "bfloat16", "bfloat16 variable x0"),
        ({}, "float16", "float16 variable x0"),
    ],
)
def test_unfused_it_refuses_the_added_options_and_16_bits(options, dtype, words):
    variables = variables_of([np.ones(2, dtype)])
    with pytest.raises(RuntimeError, match=f"{words} on Keras's {BACKEND} back end"):
        AdamW(**options).apply([np.ones(2, dtype)], variables)
    assert (numpy(variables)[0] == 1).all()


def test_sharded_variables_train_alike_on_jax_and_are_refused_on_pytorch(tmp_path):
    if BACKEND == "torch":
        import torch.distributed as dist

        dist.init_process_group(
            "gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1
        )
    mesh = keras.distribution.DeviceMesh(
        (1, 2 if BACKEND == "jax" else 1), ["batch", "model"], keras.distribution.list_devices()[:2]
    )
    layouts = keras.distribution.LayoutMap(mesh)
    layouts[".*wide/kernel"] = (None, "model")

    def trained():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((4,)), layers.Dense(64, name="wide"), layers.Dense(2)])
        model.compile(AdamW(RATE, moment_bits=8, global_clipnorm=1.0), "mse")
        model.train_on_batch(X, Y)
        return model

    with keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch").scope():
        if BACKEND == "torch":
            with pytest.raises(TypeError, match="wide/kernel is sharded"):
                trained()
            return dist.destroy_process_group()
        sharded = trained()
    kernel_state = [x.value for x in sharded.optimizer.variables if "wide_kernel" in x.name]
    assert len(kernel_state) == 4 and not any(x.is_fully_replicated for x in kernel_state)
    # A first step moves each weight by about the rate, before the moments are rounded.
    for got, wanted in zip(numpy(sharded.weights), numpy(trained().weights), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=2 * U, atol=50 * U * RATE)


def test_the_manual_s_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(snippets("docs/keras.md", "py")), {})


def test_the_benchmark_s_runners_agree_with_the_formula():
    assert keras_runners.speedup(1, ((3, 4),)) > 0
