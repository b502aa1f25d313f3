"""Compares fusestep.jax, on JAX's default device, with fusestep.AdamW on the CPU. It runs as a script too."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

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


def main():
    with jax.enable_x64(True):
        compare(micro_batches=1, exact_norms=False)
        compare(micro_batches=2, exact_norms=True)


if __name__ == "__main__":
    main()
