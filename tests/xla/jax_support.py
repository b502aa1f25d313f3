"""What the tests of fusestep.jax share."""

import math
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from fusestep.testing import assert_same_bits
from fusestep.testing._floats import BF16, F16, F32, values
from support import children

QUICK_OPTIONS = {"xla_backend_optimization_level": 0}
# Later releases have only the slower emitters, and refuse this option.
if jax.__version_info__ < (0, 11):
    QUICK_OPTIONS["xla_cpu_use_fusion_emitters"] = False

# The first is long enough for several threads.
MIXED = {
    "big": ((300, 501), F32),
    "brain": ((7, 5), BF16),
    "empty": ((0, 3), F32),
    "half": ((33,), F16),
    "scalar": ((), F32),
}


def draw(kinds, seed, flavour="ordinary"):
    rng = np.random.default_rng(seed)
    return {name: values(rng, shape, dtype, flavour) for name, (shape, dtype) in kinds.items()}


def on_device(tree):
    return jax.tree.map(jnp.array, tree)


def in_place(step):
    return jax.jit(step, donate_argnums=(0, 2))


def assert_same_trees(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, leaf), other in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        assert_same_bits(np.asarray(leaf), np.asarray(other), jax.tree_util.keystr(path))


def in_two_processes(script, folder):
    """Runs it twice at once, with a rank, a port and a file to write. Returns the two files."""
    paths = [folder / f"{rank}.npz" for rank in range(2)]
    flags = " ".join(f"--{name}={str(value).lower()}" for name, value in QUICK_OPTIONS.items())

    def process(rank):
        tests = str(Path(__file__).parent.parent)
        return children.python(script, rank, port, paths[rank], PYTHONPATH=tests, XLA_FLAGS=flags)

    with socket.socket() as reservation, ThreadPoolExecutor(2) as pool:
        # While this socket is bound but not listening, rank 0 can listen on its port and no stranger gets it.
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        port = reservation.getsockname()[1]
        for child in pool.map(process, range(2)):
            assert child.returncode == 0, child.stderr
    return paths


def join_processes(rank, port):
    """In each of those, which gets two of the four devices."""
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, int(rank), cluster_detection_method="deactivate", coordinator_bind_address=address
    )


def sizes_of(hlo, operation):
    """The elements in each result of the instructions that match this pattern."""
    results = re.findall(rf"= (.*?) (?:{operation})\(", hlo)
    shapes = [shape for result in results for shape in re.findall(r"\w\[([\d,]*)\]", result)]
    return [math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes]


def handlers_in(hlo):
    return re.findall(r'custom_call_target="fusestep_(\w+)"', hlo)


def assert_works_in_place(compiled, donated, smallest_leaf, *, temporaries=False):
    """Every donated byte is aliased, and nothing as large as a leaf is copied, moved or made."""
    hlo, memory = compiled.as_text(), compiled.memory_analysis()
    assert max(sizes_of(hlo, "copy|transpose"), default=0) < smallest_leaf
    assert sizes_of(hlo, "all-gather|all-to-all|collective-permute|reduce-scatter") == []
    local_bytes = sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(donated))
    assert local_bytes - smallest_leaf < memory.alias_size_in_bytes <= local_bytes
    assert temporaries or memory.temp_size_in_bytes < 2 * smallest_leaf
