"""Input that is unusual but valid, from NumPy, PyTorch, JAX and other DLPack producers."""

import ctypes
import pickle
import sys

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import fusestep as fs
from fusestep._arrays.dlpack import capsule_pointer
from fusestep.testing import assert_same_bits
from fusestep.testing._floats import BF16, F32, FLOATS, values
from support.problems import Problem, assert_same_problem, make_row, run_function
from support.producers import Exporter, LegacyExporter
from support.snapshots import refused, snapshot


def random(shape, seed=0, dtype=F32):
    return values(np.random.default_rng(seed), shape, dtype)


def dense_step(param, grad):
    """What one default step makes of dense NumPy copies."""
    param = np.array(param, order="C")
    fs.AdamW(param).step(np.array(grad, order="C"))
    return param


def test_interleaved_views_of_one_buffer_do_not_overlap(backend):
    problem = Problem([make_row(np.random.default_rng(0), (5, 7))])
    apart, together = problem.placed(), problem.placed()
    records = np.stack(list(problem.rows[0].arrays().values()), axis=-1)
    row = together.rows[0]
    row.param, row.grad, row.m, row.v = np.moveaxis(records, -1, 0)
    for each in (apart, together):
        run_function(each, backend)
    assert_same_problem(together, apart)


def test_column_blocks_of_one_matrix_are_separate_parameters():
    fused, grad = random((40, 96)), random((40, 96), 1)
    expected = dense_step(fused, grad)
    fs.AdamW(np.split(fused, 3, axis=1)).step(np.split(grad, 3, axis=1))
    assert_same_bits(fused, expected)


@pytest.mark.parametrize("stride", [0, 4, -12, 10**12])
def test_the_stride_of_an_axis_of_length_one_is_ignored(stride):
    p, grad = random((3, 1, 4)), random((3, 1, 4), 1)
    expected = dense_step(p, grad)
    fs.AdamW(np.lib.stride_tricks.as_strided(p, strides=(16, stride, 4))).step(grad)
    assert_same_bits(p, expected)


@pytest.mark.parametrize("shape", [(4, 3, 5, 5), (4, 3, 1, 1), (4, 1, 5, 5)], ids=str)
def test_a_channels_last_parameter_takes_a_dense_gradient(shape):
    p, grad = random(shape), random(shape, 1)
    param = torch.tensor(p).to(memory_format=torch.channels_last)
    fs.AdamW(param).step(torch.tensor(grad))
    assert_same_bits(param.numpy(), dense_step(p, grad))


def test_gradients_may_be_read_only_and_alias_each_other(backend):
    params, grad = [random((4, 4), seed) for seed in range(3)], random((4, 4), 3)
    grad.flags.writeable = False
    grads = [grad, grad, grad.T]
    twins = [p.copy() for p in params]
    fs.AdamW(params, backend=backend).step(grads)
    fs.AdamW(twins, backend=backend).step([g.copy() for g in grads])
    assert snapshot(params) == snapshot(twins)


def test_a_numpy_scalar_serves_as_a_gradient_but_not_as_a_parameter():
    p = np.ones((), F32)
    fs.AdamW(p).step(np.float32(2))
    assert_same_bits(p, dense_step(np.float32(1), np.float32(2)))
    with refused(ValueError, "params", "read-only"):
        fs.AdamW(np.float32(1))


def test_the_most_axes_that_numpy_allows(backend):
    shape = (2, 3) + (1,) * 61 + (2,)
    p, grad = random(shape), random(shape, 1)
    flat = p.flatten()
    fs.AdamW(p, backend=backend).step(grad)
    fs.AdamW(flat, backend=backend).step(grad.ravel())
    assert_same_bits(p.ravel(), flat)


def test_memory_mapped_arrays_are_updated_in_their_file(tmp_path):
    p, grad = random((30, 7)), random((30, 7), 1)
    np.save(tmp_path / "p.npy", p)
    np.save(tmp_path / "grad.npy", grad)
    read_only = np.load(tmp_path / "grad.npy", "r")
    fs.AdamW(np.load(tmp_path / "p.npy", "r+")).step(read_only)
    assert_same_bits(np.load(tmp_path / "p.npy"), dense_step(p, grad))
    with refused(ValueError, "read-only"):
        fs.AdamW(read_only)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_unpickled_arrays_whose_dtype_is_a_new_object_are_ordinary(dtype):
    p, grad = pickle.loads(pickle.dumps([random(9, 0, dtype), random(9, 1, dtype)]))
    expected = dense_step(p, grad)
    fs.AdamW(p).step(grad)
    assert_same_bits(p, expected)


def test_a_module_trains_through_its_parameters_and_their_grads():
    layer = torch.nn.Linear(3, 2)
    opt = fs.AdamW(layer.parameters())
    layer(torch.ones(3)).square().sum().backward()
    expected = [dense_step(p.detach().numpy(), p.grad.numpy()) for p in layer.parameters()]
    opt.step(p.grad for p in layer.parameters())
    for p, wanted in zip(layer.parameters(), expected, strict=True):
        assert p.is_leaf and p.requires_grad
        assert_same_bits(p.detach().numpy(), wanted)


class Tagged(torch.Tensor):
    """A subclass that is plain memory underneath."""


def inference_tensor(x):
    with torch.inference_mode():
        return torch.tensor(x)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: torch.tensor(x).as_subclass(Tagged),
        lambda x: torch.tensor(x).share_memory_(),
        lambda x: torch.tensor(x, requires_grad=True) * 1,
        inference_tensor,
    ],
    ids=["subclass", "shared memory", "not a leaf", "inference"],
)
def test_other_sorts_of_pytorch_tensor_are_ordinary(make):
    p, grad = random(9), random(9, 1)
    fs.AdamW(param := make(p)).step(make(grad))
    assert_same_bits(param.detach().numpy(), dense_step(p, grad))


def test_writing_a_lazy_clone_leaves_the_tensor_it_came_from():
    original = torch.ones(9)
    clone = original._lazy_clone()
    fs.clip_by_value_(clone, 0.5)
    assert (original == 1).all() and (clone == 0.5).all()


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_jax_arrays_are_read_but_never_written(dtype):
    p, grad = random((4, 5), 0, dtype), random((4, 5), 1, dtype)
    expected, immutable = dense_step(p, grad), jnp.asarray(grad)
    fs.AdamW(p).step(immutable)
    assert_same_bits(p, expected)
    for call in (
        lambda: fs.AdamW(immutable),
        lambda: fs.clip_by_value_(immutable, 0.1),
        lambda: fs.cast(p, dtype, out=immutable),
    ):
        with refused(ValueError, "read-only"):
            call()
    assert_same_bits(np.asarray(immutable), grad)


def test_a_deleted_jax_array_is_refused():
    (x := jnp.ones(3)).delete()
    with refused((TypeError, ValueError), "grads[0]"):
        fs.global_norm([x])


class CopyingExporter(Exporter):
    def __dlpack__(self, **options):
        return super().__dlpack__(**options | {"copy": True})


@pytest.mark.parametrize("export", [lambda x: Exporter(np.broadcast_to(x, x.shape)), CopyingExporter])
def test_an_export_that_is_read_only_or_a_copy_is_read_but_never_written(export):
    x = np.array([3, 4], F32)
    assert fs.global_norm(export(x)) == 5
    with refused(ValueError, "grads", "read-only", unchanged=x):
        fs.clip_by_value_(export(x), 1)


class TerseExporter(LegacyExporter):
    """Leaves the strides out and moves part of the address into the byte offset, as DLPack permits."""

    def __dlpack__(self, stream=None):
        capsule = super().__dlpack__()
        words = (ctypes.c_uint64 * 6).from_address(capsule_pointer(capsule, b"dltensor"))
        words[0], words[4], words[5] = words[0] - 256, 0, 256
        return capsule


def test_an_export_with_a_byte_offset_and_no_strides():
    p, grad = random((2, 3, 4)), random((4, 3, 2), 1).T
    expected = dense_step(p, grad)
    fs.AdamW(TerseExporter(p)).step(grad)
    assert_same_bits(p, expected)


@pytest.mark.parametrize("export", [Exporter, LegacyExporter, lambda x: x])
def test_no_reference_to_a_gradient_outlives_the_call(export):
    opt, grad = fs.AdamW(np.ones(3, F32)), np.ones(3, F32)
    exported = export(grad)
    before = sys.getrefcount(grad)
    opt.step(exported)
    opt.accumulate(exported)
    fs.global_norm(exported)
    assert sys.getrefcount(grad) == before


def test_hyper_parameters_may_be_numpy_or_pytorch_scalars():
    plain = Problem([make_row(np.random.default_rng(0), (9,), lr=0.5, step=3)], clip_global_norm=2)
    wrapped = plain.placed()
    wrapped.rows[0].lr, wrapped.rows[0].step = torch.tensor(0.5), np.int32(3)
    wrapped.betas, wrapped.clip_global_norm = np.array(plain.betas), BF16.type(2)
    wrapped.skip_nonfinite, wrapped.grad_multiplier = np.True_, jnp.ones(())
    for each in (plain, wrapped):
        run_function(each)
    assert_same_problem(wrapped, plain)
