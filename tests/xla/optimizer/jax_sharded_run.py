"""Steps on sharded leaves. As a script, it is one of two processes, given a rank, a port and a file."""

import contextlib
import sys

import jax
import numpy as np
from jax import P
from jax.sharding import AxisType

from fusestep.jax import adamw
from fusestep.testing._floats import BF16, F32
from xla.jax_support import draw, in_place, join_processes

KINDS = {
    "both": ((128, 256), F32),
    "columns": ((64, 256), F32),
    "rows": ((256, 64), BF16),
    "whole": ((8192,), F32),
}
SPECS = {"both": P("x", "y"), "columns": P(None, "y"), "rows": P("x"), "whole": P()}
SHARD = 8192  # elements of each leaf on each device
STEPS = 4
MODES = ("auto", "explicit", "shard_map")


def mesh_for(mode):
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    return jax.make_mesh((2, 2), ("x", "y"), axis_types=(kind, kind))


def place(tree, mesh, specs=SPECS):
    return {
        name: jax.make_array_from_callback(
            x.shape, jax.NamedSharding(mesh, specs[name]), lambda i, x=x: x[i].copy()
        )
        for name, x in tree.items()
    }


def gradients(step):
    """Multiples of 1/8 up to 1, whose sums of squares are exact in float32 in any order, even as averages."""
    drawn = draw(KINDS, 1 + step)
    grads = {name: (np.clip(np.round(4 * x), -4, 4) / 8).astype(x.dtype) for name, x in drawn.items()}
    if step == 1:
        grads["both"][-1, -1] = np.inf  # on the last device alone
    return grads


def run(mode, **options):
    """The parameters, the state and the program. A mode of None is one device."""
    tx, mesh = adamw(0.01, **options), mesh_for(mode)
    put = (lambda tree: place(tree, mesh)) if mode else jax.device_put
    with jax.set_mesh(mesh) if mode == "explicit" else contextlib.nullcontext():
        params = put(draw(KINDS, 0))
        state, step = tx.init(params), tx.step
        if mode == "shard_map":
            held = jax.tree.map(lambda x: x.sharding.spec, state)
            step = jax.shard_map(step, mesh=mesh, in_specs=(SPECS, SPECS, held), out_specs=(SPECS, held))
        compiled = in_place(step).lower(params, put(gradients(0)), state).compile()
        for index in range(STEPS):
            params, state = compiled(params, put(gradients(index)), state)
    return params, state, compiled


def main(rank, port, path):
    from jax.experimental.multihost_utils import process_allgather

    join_processes(rank, port)
    results = {}
    for mode in MODES:
        params, state, _ = run(mode, clip_global_norm=1.0)
        for index, leaf in enumerate(jax.tree.leaves(process_allgather((params, state), tiled=True))):
            results[f"{mode}{index}"] = np.frombuffer(leaf.tobytes(), np.uint8)
    np.savez(path, **results)


if __name__ == "__main__":
    main(*sys.argv[1:])
