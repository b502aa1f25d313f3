"""The step compiles to our kernels for each TPU, and runs in place."""

import itertools
import random
import subprocess
import sys

import jax
import jax.numpy as jnp
import libtpu_offline
import numpy as np
import pytest
from tpu_compiler import TOPOLOGIES, devices, mesh
from tpu_steps import TENSOR_ELEMENTS, Step, tensors

from fusestep._bench.workloads import gpt2_shapes
from fusestep.jax import adamw
from fusestep.kernels.xla import operations
from fusestep.kernels.xla.portable import tiling
from fusestep.kernels.xla.protocol import XlaClipping, XlaGroup, XlaStep, adamw_leaf

GPT2 = list(dict.fromkeys(gpt2_shapes()))
# Stored in another order of axes, ragged, very wide, of high rank, or tiny.
AWKWARD = [
    (768, 50257),
    (100000, 64),
    (768, 12, 64),
    (512, 512, 3, 3),
    (1000003,),
    (5, 70000),
    (3, 5, 7, 11, 13),
    (8,),
]
LEFT_TO_JNP = [
    *tensors([(), (1,), (0, 3)]),
    *tensors([(2, 1)], jnp.bfloat16),
    *tensors([(1000, 3000)], jnp.float16),
]

each_tpu = pytest.mark.parametrize("generation", TOPOLOGIES)


def assert_kernels(step, updates, norms):
    assert (len(step.kernels("fusestep_update")), len(step.kernels("fusestep_norm"))) == (updates, norms)


def test_this_interpreter_starts_with_libtpu_offline():
    code = f"import os; print([os.environ.get(name) for name in {list(libtpu_offline.SETTINGS)}])"
    child = subprocess.run([sys.executable, "-c", code], env={}, capture_output=True, text=True, check=True)
    assert child.stdout.strip() == str(list(libtpu_offline.SETTINGS.values()))


@each_tpu
def test_our_stored_order_is_the_compilers(generation):
    sizes = [1, 2, 3, 4, 5, 8, 9, 12, 17, 64, 100, 128, 129, 256, 768, 1000]
    rng, device = random.Random(0), devices(generation)[0]
    shapes = [
        *itertools.product([*sizes, 50257], repeat=2),
        *(rng.choices(sizes, k=3 + i % 3) for i in range(600)),
    ]
    for shape, dtype in itertools.product(
        map(tuple, shapes), map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.int16))
    ):
        layout = device.client.get_default_layout(dtype, shape, device)._xla_layout()
        assert tiling.stored_order(shape, dtype.itemsize) == tuple(layout.minor_to_major())[::-1], (
            shape,
            dtype,
        )


@each_tpu
def test_gpt2s_leaves_run_in_place(generation):
    params = [*tensors(GPT2), *tensors([GPT2[0], (768,)], jnp.bfloat16)]
    step = Step(adamw(1e-3, clip_global_norm=1.0), params, mesh(generation))
    assert_kernels(step, len(params), len(params))
    step.assert_in_place()


@each_tpu
def test_awkward_leaves_run_in_place(generation):
    # Each TPU gets every shape, and each shape gets both dtypes.
    turn = list(TOPOLOGIES).index(generation)
    params = [
        jax.ShapeDtypeStruct(shape, (jnp.float32, jnp.bfloat16)[(i + turn) % 2])
        for i, shape in enumerate(AWKWARD)
    ]
    tx = adamw(1e-3, clip_value=1.0, clip_tensor_norm=1.0, skip_nonfinite=True, backend="custom_call")
    step = Step(tx, params + LEFT_TO_JNP, mesh(generation))
    # The bfloat16 leaf is stored unlike its moments, which does not concern its norm.
    assert_kernels(step, len(params), len(params) + 1)
    step.assert_in_place()


@each_tpu
def test_the_largest_kernel_fits_in_fast_memory(generation):
    """AMSGrad beside a split master, in the widest, the tallest and a vector's block."""

    class Amsgrad:
        def init(self, params):
            return [[jnp.zeros(p.shape, dtype) for dtype in (*[jnp.float32] * 3, jnp.int16)] for p in params]

        def step(self, params, grads, state):
            leaves = tuple(adamw_leaf(param, *rest) for param, rest in zip(params, state, strict=True))
            group, clipping = XlaGroup(1e-3, 0.9, 0.999, 1e-8, 0.1), XlaClipping(value=1.0)
            request = XlaStep(leaves, tuple(grads), (group,), (0,) * len(leaves), jnp.int32(0), clipping)
            leaves = operations.update(request).leaves
            return [leaf.param for leaf in leaves], [[*leaf.slots, leaf.master] for leaf in leaves]

    step = Step(Amsgrad(), tensors([(1024, 16384), (65536, 128), (2**20,)], jnp.bfloat16), mesh(generation))
    assert_kernels(step, 3, 0)
    step.assert_in_place()


@pytest.mark.parametrize("generation", ["v4", "v6e"])
def test_the_jnp_path_has_no_kernels_and_no_copies(generation):
    params = [*tensors(AWKWARD[:1]), *tensors(GPT2[:1], jnp.bfloat16), *tensors(AWKWARD[3:4], jnp.float16)]
    step = Step(adamw(1e-3, clip_global_norm=1.0, backend="jnp"), params, mesh(generation))
    assert step.kernels() == []
    step.assert_in_place()


def test_a_loop_of_steps_runs_in_place():
    def three_times(step):
        return lambda params, state, grads: jax.lax.fori_loop(
            0, 3, lambda _, x: step(*x, grads), (params, state)
        )

    step = Step(adamw(1e-3, clip_global_norm=1.0), tensors(AWKWARD[:1]), mesh("v5e"), wrap=three_times)
    assert_kernels(step, 1, 1)
    step.assert_in_place()


@pytest.mark.parametrize("fault", ["no donation", "row-major order"])
def test_hidden_copies_would_be_found(fault, monkeypatch):
    if fault == "row-major order":
        monkeypatch.setattr(tiling, "stored_order", lambda shape, itemsize: tuple(range(len(shape))))
    step = Step(adamw(1e-3), tensors([(640, 50257)]), mesh("v5e"), donate=fault != "no donation")
    assert step.kernels() and step.copies(at_least=TENSOR_ELEMENTS)
    with pytest.raises(AssertionError):
        step.assert_in_place()


def test_compact_leaves_compile_and_take_jnp_for_their_update():
    tx = adamw(1e-3, clip_global_norm=1.0, master_bits=24, moment_bits=8)
    assert_kernels(Step(tx, tensors([(768, 3072), (1001,)], jnp.bfloat16), mesh("v5e")), 0, 2)
