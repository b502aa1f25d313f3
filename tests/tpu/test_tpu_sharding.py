"""Over a 2x2 topology, leaves are updated where they lie, with one small all-reduce for the norm."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType
from tpu_compiler import TOPOLOGIES, mesh
from tpu_steps import Step, tensors

from fusestep.jax import adamw
from fusestep.kernels.xla.protocol import MEASURE_COLUMNS

SPECS = {(8192, 6144): jax.P("x", "y"), (50257, 768): jax.P(None, "y"), (768,): jax.P()}
PARAMS = [*tensors(SPECS), *tensors([(8192, 6144)], jnp.bfloat16)]


def spec_of(leaf):
    return SPECS.get(leaf.shape, jax.P())


def assert_one_small_all_reduce(step):
    (collective,) = step.collectives()
    assert collective.opcode == "all-reduce" and collective.elements <= MEASURE_COLUMNS
    step.assert_in_place()


@pytest.mark.parametrize("generation", TOPOLOGIES)
def test_explicit_axes_get_the_kernels(generation):
    chips = mesh(generation, (2, 2), AxisType.Explicit)
    step = Step(adamw(1e-3, clip_global_norm=1.0), PARAMS, chips, spec_of=spec_of)
    assert len(step.kernels()) == 2 * len(PARAMS)
    assert_one_small_all_reduce(step)


def test_shard_map_gets_the_kernels():
    chips = mesh("v5e", (2, 2))

    def on_each_chip(step):
        def mapped(*arguments):
            specs = jax.tree.map(spec_of, arguments)
            return jax.shard_map(step, mesh=chips, in_specs=specs, out_specs=specs[:2])(*arguments)

        return mapped

    tx = adamw(1e-3, clip_global_norm=1.0, accumulate_steps=4)
    step = Step(tx, PARAMS, chips, spec_of=spec_of, wrap=on_each_chip)
    assert len(step.kernels("fusestep_update")) == len(PARAMS)
    assert_one_small_all_reduce(step)


def test_auto_axes_get_jnp_and_gather_nothing():
    step = Step(adamw(1e-3, clip_global_norm=1.0), PARAMS, mesh("v5e", (2, 2)), spec_of=spec_of)
    assert step.kernels() == []
    # XLA reduces once for each set of mesh axes and kind of reduction, but only scalars.
    assert {(x.opcode, x.elements) for x in step.collectives()} == {("all-reduce", 1)}
    step.assert_in_place()


def test_auto_axes_refuse_a_demand_for_the_kernels():
    with pytest.raises(ValueError, match="Auto mesh axes"):
        Step(adamw(1e-3, backend="custom_call"), PARAMS, mesh("v5e", (2, 2)), spec_of=spec_of)
