"""JAX lowers the step for each TPU, which needs no libtpu. `make check-tpu` goes on to compile it."""

import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from fusestep.jax import adamw

# Ordinary, stored in another order of axes, ragged, and of high rank.
SHAPES = [(768, 3072), (768, 50257), (1000003,), (512, 512, 3, 3)]


def lowered_for(kind, tx, params):
    mesh = AbstractMesh((1,), ("x",), abstract_device=AbstractDevice(kind, 1, "tpu"))
    with jax.sharding.use_abstract_mesh(mesh):
        traced = jax.jit(tx.step).trace(params, params, jax.eval_shape(tx.init, params))
        return traced.lower(lowering_platforms=("tpu",)).as_text()


def kernels_in(text):
    assert set(re.findall(r"custom_call @(\w+)", text)) <= {"tpu_custom_call"}
    return Counter(re.findall(r'kernel_name = "(\w+)"', text))


@pytest.mark.parametrize("turn, kind", list(enumerate(["TPU v4", "TPU v5 lite", "TPU v5", "TPU v6 lite"])))
def test_each_leaf_gets_both_kernels_and_is_updated_in_place(turn, kind):
    dtypes = jnp.float32, jnp.bfloat16
    params = [jax.ShapeDtypeStruct(shape, dtypes[(i + turn) % 2]) for i, shape in enumerate(SHAPES)]
    text = lowered_for(kind, adamw(1e-3, clip_global_norm=1.0), params)
    assert kernels_in(text) == {"fusestep_update": len(SHAPES), "fusestep_norm": len(SHAPES)}
    # The weight and both moments, and a bfloat16 weight's residual.
    assert text.count("#stablehlo.output_operand_alias") == sum(3 + (p.dtype == dtypes[1]) for p in params)


def test_compact_leaves_take_jnp_for_their_update():
    tx = adamw(1e-3, clip_global_norm=1.0, master_bits=24, moment_bits=8)
    text = lowered_for("TPU v5 lite", tx, [jax.ShapeDtypeStruct(SHAPES[0], jnp.bfloat16)])
    assert kernels_in(text) == {"fusestep_norm": 1}


def test_the_checks_that_need_libtpu_still_import():
    folder = Path(__file__).parents[2] / "tpu"
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", f"--confcutdir={folder}", folder]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
