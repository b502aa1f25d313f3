"""`fusestep.jax.optimizer`: any rule, with all that `adamw` has."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import settings

import fusestep as fs
from examples.write_a_rule import ademamix, averaged_sgd
from fusestep.jax import adamw, optimizer
from fusestep.testing import assert_within, rule_bounds
from fusestep.testing._floats import BF16, F16, F32, F64
from support.random_rules import assert_within_bounds, inputs, random_rule
from xla.jax_support import assert_same_trees, draw, handlers_in, in_place, on_device, sizes_of

pytestmark = pytest.mark.usefixtures("quick_compiler")
ONE = {"w": ((5, 64), F32)}


def holding(tx, p, states, count):
    """A state of `tx` with these arrays."""
    state = tx.init(p)
    ((name, trees),) = state.arrays.items()
    return state._replace(count=jnp.int32(count), arrays={name: trees | states})


@pytest.mark.parametrize("seed", range(settings().max_examples // 50))
def test_a_random_rule_is_within_the_bounds_of_its_function(seed, stock_compiler):
    rule, dtype = random_rule(100 + seed), (F32, F64, F32, F32)[seed % 4]
    arrays, tx = inputs(seed, dtype), optimizer(rule, 0.03, x=0.4)
    with jax.enable_x64(dtype == F64):
        p, g, *states = map(jnp.asarray, arrays)
        step = jax.jit(tx.step)
        for count in (0, 6):
            new, state = step(p, g, holding(tx, p, dict(zip("abcd", states, strict=True)), count))
            assert_within_bounds([new, *tx.moments(state)], rule, arrays, step=count + 1, lr=0.03, x=0.4)


@pytest.mark.parametrize(
    ("rule", "hyper", "peer", "fields"),
    [
        (fs.rules.lion, {"weight_decay": 0.1}, optax.lion(0.01, weight_decay=0.1), ["mu"]),
        (ademamix, {"weight_decay": 0.1}, optax.contrib.ademamix(0.01, weight_decay=0.1), ["m1", "m2", "nu"]),
    ],
    ids=["lion", "ademamix"],
)
def test_lion_and_ademamix_follow_optax(rule, hyper, peer, fields):
    """At each step of optax's run, both are within the same bounds."""
    tx, p = optimizer(rule, 0.01, **hyper), jnp.asarray(draw(ONE, 0)["w"])
    theirs, step, update = peer.init(p), jax.jit(tx.step), jax.jit(peer.update)
    for count in range(12):
        g = jnp.asarray(draw(ONE, 1 + count)["w"]).at[0].set(0)
        before = [optax.tree.get(theirs, field) for field in fields]
        expected = rule_bounds(rule, p, g, *before, step=count + 1, lr=0.01, **hyper)
        named = {slot.name: x for slot, x in zip(rule._slots, before, strict=True)}
        ours, state = step(p, g, holding(tx, p, named, count))
        updates, theirs = update(g, theirs, p)
        p = optax.apply_updates(p, updates)
        for results in ([ours, *tx.moments(state)], [p, *(optax.tree.get(theirs, x) for x in fields)]):
            for result, bounded in zip(results, expected, strict=True):
                assert np.isfinite(bounded.error).all()
                assert_within(result, bounded)


def test_scalars_are_worked_out_in_float64():
    @fs.rules.define()
    def rule(p, g, *, step, beta=0.999999):
        return g / (1 - beta**step)

    tx, one = optimizer(rule, 1.0), jnp.ones(3)
    for step in (tx.step, jax.jit(tx.step)):
        np.testing.assert_allclose(step(one, one, tx.init(one))[0], 1e6, rtol=2**-23)


def test_clips_the_skip_accumulation_masks_and_masters_work_as_in_adamw():
    kinds = {"brain": ((7, 5), BF16), "half": ((33,), F16), "w": ((4,), F32)}
    mask = {"brain": True, "half": False, "w": True}
    options = {"clip_global_norm": 1.0, "accumulate_steps": 2, "mask": mask, "weight_decay": 0.5}
    tx, params = optimizer(fs.rules.sgd, 0.25, momentum=0.5, **options), on_device(draw(kinds, 0))
    first, second = (on_device(draw(kinds, seed)) for seed in (1, 2))
    step, start = jax.jit(tx.step), tx.init(params)
    waiting, state = step(params, first, start)
    assert_same_trees(waiting, params)
    skipped, skipped_state = step(params, second | {"w": second["w"] * jnp.nan}, state)
    assert_same_trees((skipped, skipped_state.arrays), (params, start.arrays))
    assert skipped_state.skipped and skipped_state.count == 0

    stepped, state = step(params, second, state)
    mean = {name: (np.float64(first[name]) + np.float64(second[name])) / 2 for name in kinds}
    norm = np.sqrt(sum(np.sum(g**2) for g in mean.values()))
    np.testing.assert_allclose(state.grad_norm, norm, rtol=1e-6)
    for name, master in tx.master_weights(stepped, state).items():
        p = np.float64(params[name])
        np.testing.assert_allclose(master, p - 0.25 * (mean[name] / norm + 0.5 * mask[name] * p), atol=1e-6)


def test_compact_state_leaves_exact_state_alone_and_converts():
    kinds = {"w": ((3, 64), BF16)}
    params, grads = on_device(draw(kinds, 0)), on_device(draw(kinds, 1))
    full, compact = (
        optimizer(averaged_sgd, 0.1, **bits) for bits in ({}, {"master_bits": 24, "moment_bits": 8})
    )
    (_, wide), (new, narrow) = (jax.jit(tx.step)(params, grads, tx.init(params)) for tx in (full, compact))
    stored = {
        key: str(tree["w"].dtype)
        for key, tree in narrow.arrays["averaged_sgd"].items()
        if tree["w"] is not None
    }
    assert stored == {"m_8bit": "int8", "m_scales": "uint8", "average": "float32", "master_24bit": "int8"}
    (m, average), (narrow_m, narrow_average) = full.moments(wide), compact.moments(narrow)
    assert_same_trees(narrow_average, average)
    np.testing.assert_allclose(narrow_m["w"], m["w"], rtol=2**-3, atol=2**-14)
    restored = pickle.loads(pickle.dumps(jax.device_get(narrow)))._asdict()
    assert_same_trees(full.moments(full.convert(restored, new)), (narrow_m, average))


def test_a_state_of_another_rule_is_refused():
    p = jnp.ones(3)
    lion, sgd = optimizer(fs.rules.lion, 0.1), optimizer(fs.rules.sgd, 0.1, momentum=0.9)
    for call in (lambda state: sgd.step(p, p, state), lambda state: sgd.convert(state, p)):
        with pytest.raises(
            ValueError, match=r"of the rule fusestep\.rules\.lion, but .* fusestep\.rules\.sgd"
        ):
            call(lion.init(p))
        with pytest.raises(TypeError, match="state must"):
            call(adamw(0.1).init(p))


def test_adamw_as_a_rule_runs_the_kernels_and_adam_goes_on_from_optax():
    p = jnp.ones(3)
    tx = optimizer(fs.rules.adamw, 0.1, betas=(0.5, 0.6))
    assert handlers_in(jax.jit(tx.step).lower(p, p, tx.init(p)).compile().as_text()) == ["update"]
    peer, adam = optax.adam(0.1), optimizer(fs.rules.adam, 0.1)
    state = adam.from_optax(theirs := peer.update(p, peer.init(p))[1], p)
    assert_same_trees((state.count, adam.moments(state)), (theirs[0].count, (theirs[0].mu, theirs[0].nu)))


def test_hyper_parameters_may_be_scheduled_traced_and_differentiated():
    @fs.rules.define()
    def rule(p, g, *, step, lr, pair=(1.0, 1.0)):
        return p - lr * pair[0] * g + pair[1] ** (step + 1) / 2

    def stepped(shift):
        tx = optimizer(rule, 0.5, pair=(lambda count: count + 3.0, shift))
        updates, _ = tx.update(jnp.ones(()), tx.init(jnp.zeros(())), jnp.zeros(()))
        return updates**2

    assert tuple(map(float, jax.jit(jax.value_and_grad(stepped))(2.0))) == (0.25, 2.0)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: optimizer(fs.rules.sgd, 0.1, momentum=lambda count: 0.9), TypeError, "branches on momentum"),
        (lambda: optimizer(fs.rules.lion, 0.1, b1=0.9), TypeError, "no hyper-parameter 'b1'"),
        (lambda: optimizer(fs.rules.lion, 0.1, betas=(0.9, 1)), ValueError, r"betas\[1\]"),
        (lambda: optimizer(fs.rules.lion, 0.1, backend="custom_call"), ValueError, "no kernel"),
        (lambda: optimizer(averaged_sgd, 0.1, mask=True), ValueError, "no weight_decay"),
        (lambda: optimizer(np.add, 0.1), TypeError, "define"),
    ],
)
def test_what_cannot_work_is_refused_at_once(make, error, words):
    with pytest.raises(error, match=words):
        make()


def test_a_traced_beta_out_of_range_raises():
    @jax.jit
    def stepped(beta):
        tx, p = optimizer(fs.rules.lion, 0.1, betas=(beta, 0.9)), jnp.ones(3)
        return tx.step(p, p, tx.init(p))

    with pytest.raises(Exception, match="betas must be at least 0 and below 1"):
        jax.block_until_ready(stepped(1.5))


def test_a_sharded_step_gathers_nothing_and_reuses_its_buffers(stock_compiler):
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Explicit,))
    tx, kinds = optimizer(fs.rules.lion, 0.5, clip_global_norm=1.0), {"w": ((64, 256), F32)}
    params, grads = (jax.device_put(draw(kinds, n), jax.NamedSharding(mesh, jax.P("x"))) for n in (0, 1))
    state, expected = tx.init(params), np.asarray(params["w"]) - np.sign(np.asarray(grads["w"])) / 2
    compiled = in_place(tx.step).lower(params, grads, state).compile()
    assert sizes_of(compiled.as_text(), "all-gather|all-to-all|collective-permute") == []
    assert compiled.memory_analysis().alias_size_in_bytes >= 2 * 16 * 256 * 4
    assert_same_trees(compiled(params, grads, state)[0], {"w": expected})
