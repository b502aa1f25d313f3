"""States in every format, for Orbax, Flax and Equinox to store. As a script it writes them into a folder.

jax-0.1.0.tar.gz holds the script's output under release 0.1.0.
"""

import itertools
import sys
from pathlib import Path

import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx

from fusestep.jax import adamw

FORMATS = [f"{master}-{moment}" for master, moment in itertools.product((32, 24, 16), (32, 16, 8))]
# Those whose arrays Orbax would misread if it cast them, and which have key paths of their own.
CODED = [name for name in FORMATS if name.startswith("24") or name.endswith("-8")]
PLAIN = [name for name in FORMATS if name not in CODED]


def optimizer(name):
    master_bits, moment_bits = map(int, name.split("-"))
    return adamw(
        0.01, clip_global_norm=1.0, accumulate_steps=2, master_bits=master_bits, moment_bits=moment_bits
    )


def tree(seed):
    """From integers, since random streams may change."""
    spread = ((np.arange(64) * 7919 + seed * 104729) ** 2 % 2003 - 1001) / 1024
    return {
        "layers": [jnp.array(spread[:40], jnp.bfloat16)],
        "head": jnp.array(spread.reshape(2, 32), jnp.float32),
    }


def trained(name):
    """The parameters and the state after two steps and a half."""
    tx, params = optimizer(name), tree(0)
    state, step = tx.init(params), jax.jit(tx.step)
    for seed in range(1, 6):
        params, state = step(params, tree(seed), state)
    return params, state


class Model(nnx.Module):
    def __init__(self, weights):
        self.layers, self.head = nnx.List([nnx.Param(weights["layers"][0])]), nnx.Param(weights["head"])


def nnx_optimizer(name, steps):
    model = Model(tree(0))
    opt = nnx.Optimizer(model, optimizer(name), wrt=nnx.Param)
    for seed in range(1, steps + 1):
        opt.update(model, nnx.state(Model(tree(seed))))
    return model, opt


def save_with_orbax(path, item):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path.absolute(), item)


def main(folder):
    folder.mkdir()
    states = {name: trained(name)[1] for name in FORMATS}
    (folder / "flax.msgpack").write_bytes(flax.serialization.to_bytes(states))
    eqx.tree_serialise_leaves(folder / "equinox.eqx", states)
    for kind, names in ("plain", PLAIN), ("coded", CODED):
        save_with_orbax(folder / f"orbax-{kind}", {name: states[name] for name in names})
    save_with_orbax(folder / "orbax-nnx-plain", nnx.state(nnx_optimizer("32-32", 2)[1]))
    save_with_orbax(folder / "orbax-nnx-coded", nnx.state(nnx_optimizer("24-8", 2)[1]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
