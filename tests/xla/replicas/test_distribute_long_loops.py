"""A loop that never reads a result, and so could run far ahead of the devices."""

import pytest

from support.children import output_of

LOOP = """
import sys
from fusestep.distribute import MirroredStrategy, ReduceOp, get_replica_context

strategy = MirroredStrategy()
with strategy.scope():
    weights, optimizer = fs.Variable(np.ones(300_000, np.float32)), fs.AdamWeightDecay()

def train():
    optimizer.apply_gradients([(2 * weights, weights)])

def evaluate():
    return get_replica_context().all_reduce(ReduceOp.SUM, 2 * weights)

step = strategy.function(globals()[sys.argv[1]])
for _ in range(1000):
    step()
print(int(optimizer.iterations))
"""


@pytest.mark.parametrize(("function", "steps"), [("train", "1000"), ("evaluate", "0")])
def test_replicas_on_the_cpu_do_not_deadlock(function, steps):
    flags = "--xla_force_host_platform_device_count=2"
    assert output_of(LOOP, function, XLA_FLAGS=flags, JAX_PLATFORMS="cpu") == steps
