"""Reading masters and moments, and taking over a state of another format or of optax's."""

import itertools
import pickle

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fusestep as fs
from fusestep.jax import adamw
from fusestep.testing._bounds import roundoff
from fusestep.testing._floats import BF16, F16, F32
from xla.jax_support import assert_same_trees, draw, on_device

pytestmark = pytest.mark.usefixtures("quick_compiler")

KINDS = {"brain": ((40,), BF16), "single": ((2, 32), F32)}
FORMATS = [{}, {"master_bits": 24, "moment_bits": 8}, {"master_bits": 16, "moment_bits": 16}]
SMALL = {"w": ((3, 2), F32), "b": ((2,), F32)}


def trained(kinds=KINDS, **options):
    """The same two steps in JAX and on the host."""
    host = draw(kinds, 0)
    tx, opt, params = (
        adamw(0.01, weight_decay=0.0, **options),
        fs.AdamW(host, 0.01, weight_decay=0.0, **options),
        on_device(host),
    )
    state = tx.init(params)
    for seed in 1, 2:
        params, state = tx.step(params, draw(kinds, seed), state)
        opt.step(draw(kinds, seed))
    return tx, params, state, opt, host


@pytest.mark.parametrize(("source", "target"), list(itertools.product(FORMATS, repeat=2)), ids=str)
def test_readers_and_conversions_have_the_bits_of_adamw(source, target):
    _, params, state, opt, host = trained(**source)
    tx, loaded = adamw(0.01, **target), fs.AdamW(host, **target)
    loaded.load_state_dict(opt.state_dict())
    converted = tx.convert(state, params)
    assert_same_trees(tx.moments(converted), loaded.moments())
    assert_same_trees(tx.master_weights(params, converted), loaded.master_weights())
    assert converted.count == 2 and jax.tree.structure(converted) == jax.tree.structure(tx.init(params))
    if source != target:
        with pytest.raises((TypeError, ValueError), match=r"call tx\.convert"):
            tx.step(params, params, state)


def test_float16_masters_and_copies_that_outlive_a_donation():
    tx, params, state, opt, _ = trained({"half": ((5,), F16), "single": ((5,), F32)})
    copies = tx.master_weights(params, state), tx.moments(state), tx.convert(state, params)
    jax.jit(tx.step, donate_argnums=(0, 2))(params, on_device(params), state)
    assert_same_trees(copies[:2], (opt.master_weights(), opt.moments()))
    assert_same_trees(tx.moments(copies[2]), opt.moments())


def test_each_format_of_codes_has_key_paths_of_its_own_and_survives_a_pickle():
    paths = set()
    for master_bits, moment_bits in itertools.product((32, 24), (32, 8)):
        state = adamw(0.1, master_bits=master_bits, moment_bits=moment_bits).init(jnp.ones(2, BF16))
        paths.add(tuple(path for path, _ in jax.tree.leaves_with_path(state) if "scales" not in str(path)))
        assert_same_trees(pickle.loads(pickle.dumps(state)), state)
        assert optax.tree.get(optax.tree.set((state,), count=7), "count") == 7
    assert len(paths) == 4


def test_a_state_without_its_classes_is_matched_by_its_paths():
    tx, params = adamw(0.1, moment_bits=8), [{"value": jnp.full(3, i + 1.0)} for i in range(11)]
    _, state = tx.step(params, params, tx.init(params))
    raw = flax.serialization.msgpack_restore(flax.serialization.to_bytes(state))
    assert_same_trees(tx.convert(raw, jax.eval_shape(lambda: params)), state)
    with pytest.raises(ValueError, match="has an array at '10', where params have none"):
        tx.convert(raw, params[:10])
    with pytest.raises(ValueError, match=r"state\.m\[11\]\['value'\] is missing"):
        tx.convert(raw, params + params[:1])
    with pytest.raises(TypeError, match=r"tx\.from_optax"):
        tx.convert(optax.adam(0.1).init(params), params)


def test_moments_that_no_step_can_have_written_are_refused():
    tx, ones = adamw(0.1), np.ones(2, F32)
    negative = tx.init(ones)._replace(v=-ones)
    for take_up in (
        lambda: tx.step(ones, ones, negative),
        lambda: tx.convert(on_device(negative), ones),
        lambda: tx.from_optax(optax.ScaleByAdamState(np.int32(1), ones, -ones), ones),
    ):
        with pytest.raises(ValueError, match=r"state\.v holds a negative number"):
            take_up()


def test_micro_batches_are_never_dropped():
    tx, ones = adamw(0.1, accumulate_steps=2), jnp.ones(2)
    _, state = tx.step(ones, ones, tx.init(ones))
    assert_same_trees(adamw(0.1, accumulate_steps=2, moment_bits=8).convert(state, ones).sums, ones)
    with pytest.raises(ValueError, match="holds 1 micro-batches"):
        adamw(0.1).convert(state, ones)
    assert adamw(0.1).convert(tx.step(ones, ones, state)[1], ones).count == 1


ADAM = {"learning_rate": 2.0**-6, "b1": 0.5, "b2": 0.75, "weight_decay": 0.125}


@pytest.mark.parametrize(
    ("theirs", "options"),
    [
        (optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(**ADAM)), {"clip_global_norm": 1.0}),
        (optax.apply_if_finite(optax.inject_hyperparams(optax.adamw)(**ADAM), 3), {}),
        (optax.MultiSteps(optax.adamw(**ADAM), 3), {"accumulate_steps": 3}),
    ],
    ids=["chain", "wrapped", "in mid accumulation"],
)
def test_training_goes_on_from_optax(theirs, options):
    params, ours, update = draw(SMALL, 0), adamw(**ADAM, **options), jax.jit(theirs.update)
    state = theirs.init(params)
    for seed in range(1, 6):
        updates, state = update(draw(SMALL, seed), state, params)
        params = optax.apply_updates(params, updates)
    expected, _ = update(draw(SMALL, 6), state, params)
    for stored in state, flax.serialization.to_state_dict(state):
        updates, _ = ours.update(draw(SMALL, 6), ours.from_optax(stored, params), params)
        for name in SMALL:
            # Each side rounds an update, which is at most twice the rate, at most 20 times.
            tolerance = 2 * 20 * roundoff(F32) * 2 * ADAM["learning_rate"]
            np.testing.assert_allclose(updates[name], expected[name], rtol=0, atol=tolerance)


def test_optax_s_bfloat16_moments_are_widened():
    params, theirs, ours = jnp.ones(2, BF16), optax.adam(0.1, 0.5, 0.75), adamw(0.1)
    state = ours.from_optax(theirs.update(params, theirs.init(params))[1], params)
    assert_same_trees(ours.moments(state), (np.full(2, 0.5, F32), np.full(2, 0.25, F32)))


def test_from_optax_needs_exactly_one_adam_for_every_leaf():
    params, ours = draw(SMALL, 0), adamw(0.1)
    for theirs, words in [
        (optax.sgd(0.1), "holds 0"),
        (optax.amsgrad(0.1), "holds 0"),
        (optax.partition(dict.fromkeys("wb", optax.adam(0.1)), {"w": "w", "b": "b"}), "holds 2"),
        (masked := optax.masked(optax.adam(0.1), {"w": True, "b": False}), r"no moments for params\['b'\]"),
    ]:
        with pytest.raises(ValueError, match=words):
            ours.from_optax(theirs.init(params), params)
    assert ours.from_optax(masked.init(params), params | {"b": None}).m["b"] is None
