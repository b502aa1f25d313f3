"""The time to trace, lower and compile a clipped step for 1,000 leaves of different sizes.

optax runs under `optax.flatten`, as it does in the main race.
"""

import time
from functools import partial
from typing import Any

import jax

from bench.areas.jax_step import transformation
from bench.targets import Target
from fusestep._bench.runners import optax_peer
from fusestep._bench.workloads import Shape, small_shapes, step_workloads

TARGETS = {
    "jax_compile_over_optax": Target(
        "JAX step, 1,000 leaves, time of one compile over optax's", "x", at_most=1.0
    )
}


def _seconds(step: Any, donated: tuple[int, ...], *arguments: Any) -> float:
    jax.clear_caches()  # type: ignore[no-untyped-call]
    start = time.perf_counter()
    jax.jit(step, donate_argnums=donated).lower(*arguments).compile()
    return time.perf_counter() - start


def measure(rounds: int, shapes: tuple[Shape, ...] = small_shapes()) -> dict[str, float]:
    """Once, whatever `rounds` is, since optax takes half a minute."""
    (workload,) = (each for each in step_workloads((), shapes) if each.many_small)
    params = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]  # type: ignore[no-untyped-call]
    tx, peer = transformation(workload), optax_peer.optimizer_for(workload)
    state, peer_state = (jax.eval_shape(each.init, params) for each in (tx, peer))
    ours = _seconds(tx.step, (0, 2), params, params, state)
    peer_step = partial(optax_peer.traced_step, workload, peer)
    return {"jax_compile_over_optax": ours / _seconds(peer_step, (0, 2), params, [], peer_state, params)}
