"""Training on four replicas. As a script it is one of two processes, with two of them."""

import sys

import jax.numpy as jnp
import numpy as np
import pytest

import fusestep as fs
from xla.jax_support import join_processes


def train(strategy, steps, replicas=range(4), seed=0):
    """`replicas` are this process's."""
    rng = np.random.default_rng(seed)
    with strategy.scope():
        w = fs.Variable(rng.normal(size=(5, 3)), dtype="float32", name="kernel")
        b = fs.Variable(np.zeros(3, "bfloat16"), name="bias")
        table = fs.Variable(np.ones((4, 2), np.float32), name="table")
        seen = fs.Variable(0.0, synchronization="on_read", aggregation="sum")
        optimizer = fs.create_optimizer(0.01, 200, 2, global_clipnorm=1.0)

    @strategy.function
    def step(x, rows):
        loss, grads = fs.distribute.value_and_grad(lambda: (jnp.tanh(x @ w + b.value()) ** 2).sum(), [w, b])
        optimizer.apply_gradients(zip([*grads, rows], [w, b, table], strict=True))
        seen.assign_add(loss)

    def batch(at, replica):
        own = np.random.default_rng([at, replica])
        return own.normal(size=(2, 5)), fs.IndexedSlices(
            own.normal(size=(replica, 2)), own.integers(4, size=replica)
        )

    for at in range(steps):
        step(*strategy.per_replica(batch(at, replica) for replica in replicas))
    slots = [optimizer.get_slot(v, name) for v in (w, b, table) for name in "mv"]
    return [w, b, table, *slots, optimizer.iterations], seen


def refuses_to_diverge(strategy, rank):
    """Each process has Python values of its own, which must not set a mirrored variable's copies apart."""
    with strategy.scope():
        v, optimizer = fs.Variable(1.0), fs.AdamWeightDecay(0.1 + rank)
    with pytest.raises(ValueError, match="different values"):
        strategy.run(v.assign, (float(rank),))
    with pytest.raises(ValueError, match="different learning rates"):
        strategy.run(lambda: optimizer.apply_gradients([(1.0, v)]))
    v.assign(rank)
    with pytest.raises(ValueError, match="different writes"):
        strategy.run(v.value)
    v.assign(2)
    assert strategy.local_results(strategy.run(v.value)) == (2, 2)


def main(rank, port, path):
    join_processes(rank, port)
    rank = int(rank)
    strategy = fs.distribute.MirroredStrategy()
    # The second process draws another initial value, which must not count.
    mirrored, seen = train(strategy, 3, range(2 * rank, 2 * rank + 2), seed=rank)
    assert len(strategy.local_results(seen)) == 2
    # Only the second process has a bad index, and both must hear of it.
    indices = strategy.per_replica([0, 0, 0, 9])
    with pytest.raises(IndexError):
        strategy.run(lambda at: seen.assign_add(mirrored[0].sparse_read(at).sum()), (indices,))
    refuses_to_diverge(strategy, rank)
    np.savez(path, *(v.numpy().astype(np.float64) for v in (*mirrored, seen)))


if __name__ == "__main__":
    main(*sys.argv[1:])
