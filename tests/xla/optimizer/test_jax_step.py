"""What fusestep.jax.adamw computes."""

import math

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fusestep as fs
from fusestep.jax import adamw
from fusestep.testing import Bounded, assert_same_bits, assert_within
from fusestep.testing._bounds import roundoff
from fusestep.testing._floats import BF16, F16, F32, F64, wide
from xla.jax_support import MIXED, assert_same_trees, draw, in_place, on_device

U = roundoff(F32)
DECAYS = {name: name != "brain" for name in MIXED}
SMALL = {"w": ((5, 7), F32), "b": ((7,), F32)}


def rate(count):
    return 2.0**-6 / (1 + count)  # one division, which rounds alike in Python and in XLA


def follow_adamw(kinds, options, flavours, accumulate_steps=1, multiplier=1.0):
    """Takes the same steps with both optimizers, and compares all that they hold after each."""
    host = draw(kinds, 0)
    params, mask = on_device(host), {name: DECAYS.get(name, True) for name in kinds}
    opt = fs.AdamW(host, rate, (0.8, 0.99), 1e-6, {name: 0.1 * mask[name] for name in kinds}, **options)
    tx = adamw(
        rate, 0.8, 0.99, 1e-6, weight_decay=0.1, mask=mask, accumulate_steps=accumulate_steps, **options
    )
    state, step, seeds = tx.init(params), in_place(tx.step), iter(range(1, 1000))
    for flavour in flavours:
        for _ in range(accumulate_steps):
            grads = draw(kinds, next(seeds), flavour)
            params, state = step(params, grads, state, grad_multiplier=multiplier)
            opt.accumulate(grads)
        result = opt.step(grad_multiplier=multiplier / accumulate_steps)
        assert_same_trees(params, host)
        if "moment_bits" not in options:
            assert_same_trees((state.m, state.v), opt.moments())
        assert (state.count, state.skipped) == (opt.steps, result.skipped)
        if result.grad_norm is None:
            assert state.grad_norm is None
        else:
            with np.errstate(over="ignore"):
                assert_same_bits(state.grad_norm, np.array(result.grad_norm, state.grad_norm.dtype))
    return opt, state


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"clip_global_norm": 1.0},
        {"clip_tensor_norm": 2.0, "skip_nonfinite": True},
        {"clip_value": 0.1, "clip_global_norm": 3.0},
        {"clip_value": 0.1, "skip_nonfinite": True},
    ],
    ids="-".join,
)
@pytest.mark.parametrize(("accumulate_steps", "multiplier"), [(1, 0.3), (3, 0.5)])
def test_step_has_the_bits_of_adamw(options, accumulate_steps, multiplier):
    # Scaling the terms of a sum, or the sum, is the same only for a power of two and normal numbers.
    extreme = "any exponent" if accumulate_steps == 1 else "ordinary"
    flavours = ["ordinary", "tiny", extreme, "non-finite", "ordinary"]
    follow_adamw(MIXED, options, flavours, accumulate_steps, multiplier)


@pytest.mark.parametrize(
    "bits", [{"master_bits": 24, "moment_bits": 8}, {"master_bits": 16, "moment_bits": 16}]
)
def test_compact_state_has_the_bits_and_the_size_of_adamw(bits):
    kinds = {"brain": ((7, 5), BF16), "blocks": ((3, 64), BF16), "empty": ((0, 3), F32), "scalar": ((), F32)}
    options = {"clip_global_norm": 1.0, "seed": 2**63 + 5, **bits}
    opt, state = follow_adamw(kinds, options, ["ordinary", "non-finite", "ordinary", "tiny", "ordinary"])
    sums = 4 * sum(math.prod(shape) for shape, _ in kinds.values())
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(state[3:8])) == opt.state_nbytes - sums


@pytest.mark.parametrize("accumulate_steps", [1, 2])
def test_float64_leaves_have_the_bits_of_adamw(accumulate_steps):
    with jax.enable_x64(True):
        kinds = {"double": ((9, 4), F64), "single": ((5,), F32)}
        follow_adamw(kinds, {"clip_global_norm": 1.0}, ["ordinary"] * 3, accumulate_steps)


@pytest.mark.parametrize(("backend", "accumulate_steps"), [(None, 1), (None, 2), ("jnp", 2)])
def test_a_hundred_steps_follow_optax(backend, accumulate_steps):
    """The gradients do not depend on the weights, so each side's errors add up and are not amplified.

    Relative to its terms' magnitudes, each side's update at step t is off by at most, in units of roundoff:
    n for a float32 norm of n squares, 6t for the two running averages, 3 / (1 - b) for each bias correction
    formed in float32, and 20 for the rest. A weight then rounds 4 times.
    """
    b1, b2, eps, decay, mask = 0.9, 0.99, 1e-8, 0.1, {"w": True, "b": False}
    schedule = lambda count: 1e-2 / (1 + count / 64)  # noqa: E731
    ours = adamw(
        schedule,
        b1,
        b2,
        eps,
        weight_decay=decay,
        mask=mask,
        clip_global_norm=5.0,
        accumulate_steps=accumulate_steps,
        backend=backend,
    )
    chain = optax.chain(
        optax.clip_by_global_norm(5.0), optax.adamw(schedule, b1, b2, eps, 0.0, None, decay, mask)
    )
    theirs = optax.MultiSteps(chain, accumulate_steps)

    @jax.jit
    def both(params, state, their_params, their_state, grads):
        updates, their_state = theirs.update(grads, their_state, their_params)
        return *ours.step(params, grads, state), optax.apply_updates(their_params, updates), their_state

    start = draw(SMALL, 0)
    carried = start, ours.init(start), start, theirs.init(start)
    flat = lambda tree: wide(np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]))  # noqa: E731
    magnitude = v = bound = 0
    for t in range(1, 101):
        # Of one sign, so that their mean does not cancel.
        signs = np.sign(flat(draw(SMALL, 1000 + t)))
        batches = [
            jax.tree.map(np.copysign, draw(SMALL, 2000 * t + i), draw(SMALL, 1000 + t))
            for i in range(accumulate_steps)
        ]
        for grads in batches:
            carried = both(*carried, grads)
        g = signs * np.mean([abs(flat(grads)) for grads in batches], axis=0)
        g *= min(1, 5 / np.linalg.norm(g))
        magnitude, v = b1 * magnitude + (1 - b1) * abs(g), b2 * v + (1 - b2) * g**2
        update = schedule(t - 1) * magnitude / (1 - b1**t) / np.sqrt(v / (1 - b2**t))
        relative = (g.size + 6 * t + 3 / (1 - b1) + 3 / (1 - b2) + 20) * U
        bound += 2 * (relative * update + 4 * U * abs(flat(carried[2])))
        assert_within(flat(carried[0]), Bounded(flat(carried[2]), bound), f"step {t}")
    assert carried[1].count == 100
    assert np.max(bound) < 1e-3  # a tenth of one step


def test_injected_hyperparameters_are_traced_and_can_change():
    settings = {"b1": 0.75, "b2": 0.875, "eps": 2.0**-20, "weight_decay": 0.125, "clip_global_norm": 1.0}
    settings |= {"moment_bits": 16, "seed": 3}
    injected = optax.inject_hyperparams(adamw, static_args="moment_bits")(learning_rate=1.0, **settings)
    params, grads = on_device(draw(SMALL, 0)), draw(SMALL, 1)
    for state in injected.init(params), jax.jit(injected.init)(params):
        state.hyperparams["learning_rate"] = jnp.float32(0.25)
        updates, state = jax.jit(injected.update)(grads, state, params)
        plain = adamw(0.25, **settings)
        expected, plain_state = plain.update(grads, plain.init(params), params)
        assert_same_trees((updates, state.inner_state.m), (expected, plain_state.m))
        assert state.inner_state.count == 1


def test_optax_can_map_over_the_state_of_a_masked_optimizer():
    tx, params = adamw(0.1, mask={"w": True, "b": False}), draw(SMALL, 0)
    names = {"w": "weight", "b": "bias"}
    named = optax.tree_utils.tree_map_params(
        tx, lambda x, name: None if x is None else name, tx.init(params), names, is_leaf=lambda x: x is None
    )
    assert named.m == named.v == names and named.master == dict.fromkeys(names) and named.count == 0


def test_a_mask_need_not_cover_the_leaves_of_a_model_that_are_not_arrays():
    arrays = {"w": jnp.ones((1, 2)), "b": jnp.ones(2), "activation": None, "rate": None}
    model, zeros = arrays | {"activation": jax.nn.relu, "rate": 0.5}, jax.tree.map(jnp.zeros_like, arrays)
    matrices = lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree)  # noqa: E731
    for mask in matrices, matrices(arrays):
        tx = adamw(0.5, weight_decay=1.0, mask=mask)
        new, _ = tx.step(model, zeros, tx.init(arrays))
        assert (new["w"][0, 0], new["b"][0], new["activation"], new["rate"]) == (0.5, 1, jax.nn.relu, 0.5)
    with pytest.raises(TypeError, match=r"mask\['b'\] must be True or False"):
        adamw(0.5, mask=matrices(arrays) | {"b": None}).init(arrays)


def test_weight_decay_may_be_a_schedule_and_the_mask_a_prefix_or_a_function():
    params = {"layer": {"w": jnp.ones(2), "b": jnp.ones(2)}, "norm": jnp.ones(2)}
    zeros = jax.tree.map(jnp.zeros_like, params)
    for mask in {"layer": True, "norm": False}, lambda tree: {name: name == "layer" for name in tree}:
        tx = adamw(0.5, weight_decay=lambda count: 1.0 + count, mask=mask)
        new, _ = tx.step(params, zeros, tx.init(params))
        assert [leaf[0] for leaf in jax.tree.leaves(new)] == [0.5, 0.5, 1.0]


@pytest.mark.parametrize("backend", [None, "jnp"])
@pytest.mark.parametrize("accumulate_steps", [1, 2])
def test_norms_neither_overflow_nor_underflow(backend, accumulate_steps):
    tx = adamw(1e-3, clip_global_norm=1.0, accumulate_steps=accumulate_steps, backend=backend)
    step = jax.jit(tx.step)
    for size in 1e19, 1e-30:
        params, state = jnp.ones(2), tx.init(jnp.ones(2))
        for _ in range(accumulate_steps):
            params, state = step(params, np.array([3 * size, 4 * size], F32), state)
        assert state.count == 1
        assert float(state.grad_norm) == pytest.approx(5 * size, rel=4 * U, abs=0)


def test_a_skipped_step_does_not_advance_the_schedule():
    tx = adamw(lambda count: 1e-3 * (count < 2), weight_decay=0.0, skip_nonfinite=True)
    params, step, skips = [jnp.ones(2), jnp.ones(3)], jax.jit(tx.step), []
    state = tx.init(params)
    for last in 1.0, np.inf, np.nan, 1.0:
        params, state = step(params, [jnp.ones(2), jnp.array([1, 1, last])], state)
        skips.append(bool(state.skipped))
    assert skips == [False, True, True, False] and state.count == 2
    np.testing.assert_allclose(np.concatenate(params), 0.998, rtol=4 * U)


def test_bfloat16_weights_keep_updates_below_their_spacing():
    tx, one = adamw(1e-4, weight_decay=0.0), jnp.ones(3, BF16)
    loop = jax.jit(lambda *start: jax.lax.fori_loop(0, 1000, lambda _, c: tx.step(c[0], one, c[1]), start))
    params, state = loop(one, tx.init(one))
    assert params[0] == 0.8984375 and state.count == 1000


def test_micro_batches_are_summed_in_float32_and_change_nothing_until_the_last():
    tx = adamw(0.1, accumulate_steps=257, clip_global_norm=np.inf)
    start = jnp.ones((), BF16)

    def micro_step(carried, grad):
        params, state = tx.step(carried[0], grad, carried[1])
        return (params, state), (params, state.count, state.skipped, state.grad_norm)

    grads = jnp.array([256] + [1] * 257, BF16)
    _, (params, counts, skips, norms) = jax.lax.scan(micro_step, (start, tx.init(start)), grads)
    assert (params[:256] == 1).all() and params[256] == params[257] < 1
    assert counts.tolist() == [0] * 256 + [1, 1] and not skips.any()
    assert norms[256] == norms[257] == pytest.approx(512 / 257, rel=2 * U)
    assert adamw(0.1).init(start).sums is None


def test_each_micro_batch_has_its_own_loss_scale():
    tx = adamw(0.1, accumulate_steps=2, clip_global_norm=np.inf)
    params, state = jnp.ones((), F16), tx.init(jnp.ones((), F16))
    for scale in 1024.0, 4.0:
        params, state = tx.step(params, jnp.array(3 * scale, F16), state, grad_multiplier=1 / scale)
    assert state.grad_norm == 3


def test_a_checkpoint_in_mid_accumulation_resumes_with_the_same_bits():
    tx = adamw(0.1, accumulate_steps=2, clip_global_norm=1.0)
    step, params = jax.jit(tx.step), on_device(draw(MIXED, 0))
    state = fresh = tx.init(params)
    for seed in 1, 2, 3:
        params, state = step(params, draw(MIXED, seed), state)
    loaded = flax.serialization.from_bytes(fresh, flax.serialization.to_bytes(state))
    assert_same_trees(tx.step(params, draw(MIXED, 4), loaded), step(params, draw(MIXED, 4), state))
    layout = "count grad_norm skipped m v master m_scales v_scales sums micro_batches"
    assert list(flax.serialization.to_state_dict(state)) == layout.split()


def test_the_count_stops_at_its_largest_value():
    tx, top = adamw(0.1), np.int32(2**31 - 1)
    params, state = tx.step(jnp.ones(2), jnp.ones(2), tx.init(jnp.ones(2))._replace(count=top))
    assert state.count == top and (params < 1).all()


def test_trees_may_hold_none_or_nothing():
    tx = adamw(0.1)
    params = {"frozen": None, "w": jnp.ones(2)}
    new, _ = tx.step(params, params, tx.init(params))
    assert new["frozen"] is None and (new["w"] < 1).all()
    assert tx.step({}, {}, tx.init({}))[0] == {}
