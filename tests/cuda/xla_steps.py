"""Compares fusestep.jax, on JAX's default device, with the CPU and optax. As a script it runs one check."""

import sys

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax

import fusestep as fs
from fusestep.jax import adamw

KINDS = [((130, 129), np.float64), ((7, 35), ml_dtypes.bfloat16), ((), np.float32), ((0, 3), np.float32)]


def draw(seed, exact):
    """The squares of `exact` values have one sum in any order."""
    rng = np.random.default_rng(seed)
    return [
        np.array(rng.integers(-40, 40, shape) / 16 if exact else rng.normal(size=shape)).astype(dtype)
        for shape, dtype in KINDS
    ]


def compare(micro_batches, exact_norms):
    """A GPU adds squares in another order, which shows in a float64 norm's last bits, and through the clip
    factor in the weights'. So either the norms are exact, or the clip only measures."""
    clip = 1.0 if exact_norms else np.inf
    weights = draw(0, exact=False)
    opt = fs.AdamW(weights, 0.125, weight_decay=0.25, clip_global_norm=clip)
    tx = adamw(
        0.125, weight_decay=0.25, clip_global_norm=clip, accumulate_steps=micro_batches, backend="custom_call"
    )
    params = jax.tree.map(jnp.array, weights)
    state, step = tx.init(params), jax.jit(tx.step, donate_argnums=(0, 2))
    # Two orders of adding n non-negative terms differ by at most 2n roundings.
    tolerance = 0 if exact_norms else sum(x.size for x in weights) * np.finfo(np.float64).eps
    for number in range(3):
        for micro_batch in range(micro_batches):
            grads = draw([number, micro_batch], exact_norms)
            grads[1][0, 0] = np.inf if number == 1 else 1
            params, state = step(params, grads, state)
            opt.accumulate(grads)
        result = opt.step(grad_multiplier=1 / micro_batches)
        assert (state.count, state.skipped) == (opt.steps, result.skipped) and result.skipped == (number == 1)
        np.testing.assert_allclose(state.grad_norm, result.grad_norm, rtol=tolerance)
        m, v = opt.moments()
        for actual, expected in zip([*params, *state.m, *state.v], [*weights, *m, *v], strict=True):
            assert np.asarray(actual).tobytes() == expected.tobytes()


def compare_out_of_range(method, backend, cases):
    """Only the CPU raises for a traced scalar that is out of range. Here it is used as optax uses it.

    The settings that are not in `cases` stay static, as the custom call needs all but two of them.
    """
    good = {"learning_rate": 0.125, "b1": 0.5, "b2": 0.75, "weight_decay": 0.5, "multiplier": 1.0}
    weights, grads = jnp.array([1.0, -2.0]), jnp.array([3.0, -4.0])

    def updated(tx, **keywords):
        updates, state = tx.update(grads, tx.init(weights), weights, **keywords)
        return optax.apply_updates(weights, updates), state

    @jax.jit
    def both(traced):
        settings = good | traced
        multiplier = settings.pop("multiplier")
        tx = adamw(**settings, clip_global_norm=2.0, backend=backend)
        peer = optax.chain(optax.scale(multiplier), optax.clip_by_global_norm(2.0), optax.adamw(**settings))
        if method == "step":
            return tx.step(weights, grads, tx.init(weights), grad_multiplier=multiplier), updated(peer)[0]
        return updated(tx, grad_multiplier=multiplier), updated(peer)[0]

    for name, value in cases:
        (params, state), expected = both({each: good[each] for each, _ in cases} | {name: value})
        assert state.count == 1 and not state.skipped, (name, value)
        # Each side rounds a few times, at the size of the weights.
        np.testing.assert_allclose(params, expected, rtol=2.0**-21, err_msg=f"{name} = {value}")


def traced_ranges():
    rates = [("learning_rate", x) for x in (-0.125, -5e-11, np.nan)] + [("multiplier", np.nan)]
    compare_out_of_range("step", "custom_call", rates)
    compare_out_of_range("update", None, rates)


def traced_settings():
    """On a GPU these take the jnp path."""
    compare_out_of_range("step", None, [("weight_decay", -0.5), ("b1", -0.5), ("b2", 1.0)])


def same_bits():
    with jax.enable_x64(True):
        compare(micro_batches=1, exact_norms=False)
        compare(micro_batches=2, exact_norms=True)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
