"""A whole training step under `TPUStrategy`, compiled for a 2x2 topology."""

import pytest
from tpu_compiler import TOPOLOGIES, Program, devices

# isort: split
import jax
import numpy as np

import fusestep as fs
from fusestep.distribute import TPUStrategy, examples
from fusestep.distribute._arguments import Arguments
from fusestep.distribute._lowering import TracedFunction
from fusestep.distribute._per_replica import PerReplica


class Run(Program):
    """With one per-replica argument. The variables must be lazy, since no array can reach these devices."""

    def __init__(self, strategy, function, shape):
        chips = strategy._devices
        stand_in = jax.ShapeDtypeStruct((chips.count, *shape), "float32", sharding=chips.each)
        arguments = Arguments(chips, (PerReplica(chips, stand_in),), {})
        compiled = TracedFunction(strategy._placement, function, arguments, is_kept=False).lower().compile()
        self.text, self.memory = compiled.as_text(), compiled.memory_analysis()


@pytest.mark.parametrize("generation", TOPOLOGIES)
def test_the_batch_normalization_example_has_our_kernels_and_one_all_reduce(generation):
    strategy = TPUStrategy(devices(generation))
    with strategy.scope(lazy=True):
        model_fn, _, _ = examples.batchnorm_example(
            lambda: fs.AdamWeightDecay(global_clipnorm=1.0), renorm=True
        )
    step = Run(strategy, model_fn, (16, 8))
    assert len(step.kernels("fusestep_update")) == 3  # gamma, beta and the kernel
    assert [collective.opcode for collective in step.collectives()] == ["all-reduce"]


@pytest.mark.parametrize("shape", [(2048, 1024), (768, 5027), (1 << 20,)], ids=str)
def test_the_replica_axis_costs_no_copy(shape):
    strategy = TPUStrategy(devices("v5e"))
    with strategy.scope(lazy=True):
        v, optimizer = fs.Variable(np.zeros(shape, np.float32)), fs.AdamWeightDecay()
    step = Run(strategy, lambda grad: optimizer.apply_gradients([(grad, v)]), shape)
    assert len(step.kernels("fusestep_update")) == 1
    assert step.copies(at_least=v.size) == []
    assert step.memory.alias_size_in_bytes >= 3 * 4 * v.size
