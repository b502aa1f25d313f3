"""Runs a `Problem` through the jnp path or the Pallas kernels, on JAX's default device."""

import functools
from types import SimpleNamespace

import jax
import numpy as np

from fusestep.kernels import reference
from fusestep.kernels.reference import arithmetic_dtype
from fusestep.kernels.xla import portable
from fusestep.kernels.xla.protocol import XlaClipping, XlaGroup, XlaStep, adamw_leaf
from fusestep.testing._floats import F32, F64
from support import portable_bounds, specification

ON_TPU = jax.default_backend() == "tpu"
PATHS = {"jnp": portable.JNP, "pallas": portable.PortablePath(has_kernels=True, interpret=not ON_TPU)}


@functools.cache
def _compiled(method, tree, static):
    def run(arrays):
        operands = iter(arrays)
        return method(tree.unflatten(next(operands) if x is None else x for x in static))

    return jax.jit(run)


def call(method, request):
    """Under jit, with the request's NumPy values as operands. Requests of one kind share a compilation."""
    leaves, tree = jax.tree.flatten(request)
    static = tuple(None if isinstance(x, np.ndarray | np.generic) else x for x in leaves)
    arrays = [x for x, known in zip(leaves, static, strict=True) if known is None]
    return jax.tree.map(np.array, _compiled(method, tree, static)(arrays))


def as_step(problem, *, traced=False):
    """The rate and the multiplier are always operands, and the other scalars if `traced`."""
    real = F64 if any(row.param.dtype == F64 for row in problem.rows) else F32

    def scalar(x):
        return real.type(x) if traced and x is not None else x

    (steps,) = {row.step - 1 for row in problem.rows}
    settings = [(row.lr, row.weight_decay) for row in problem.rows]
    groups = list(dict.fromkeys(settings))
    shared = map(scalar, (*problem.betas, problem.eps))
    shared, keras = list(shared), problem.eps_style == "keras"
    return XlaStep(
        leaves=tuple(adamw_leaf(row.param, row.m, row.v, row.v_max, row.master) for row in problem.rows),
        grads=tuple(problem.column("grad")),
        groups=tuple(XlaGroup(real.type(lr), *shared, scalar(decay), keras) for lr, decay in groups),
        group_of=tuple(map(groups.index, settings)),
        steps=np.int32(steps),
        clipping=XlaClipping(
            *map(scalar, (problem.clip_value, problem.clip_tensor_norm, problem.clip_global_norm))
        ),
        skip_nonfinite=problem.skip_nonfinite,
        grad_multiplier=real.type(problem.grad_multiplier),
    )


def run(path, problem, *, traced=False, **fields):
    """The problem after a step, and the step's `Outcome`. `fields` replace those of the `XlaStep`."""
    outcome = call(path.update, as_step(problem, traced=traced)._replace(**fields))
    after = problem.map(np.copy)
    for row, leaf in zip(after.rows, outcome.leaves, strict=True):
        vars(row).update(
            zip(("m", "v", "v_max"), leaf.slots, strict=False), param=leaf.param, master=leaf.master
        )
    return after, outcome


def check(path, problem, *, traced=False):
    """Like `run`, and holds every element to the specification."""
    after, outcome = run(path, problem, traced=traced)
    verify(problem, after, outcome, traced=traced)
    return after, outcome


def verify(problem, after, outcome, *, traced=False):
    clips = (problem.clip_global_norm or problem.clip_tensor_norm) is not None
    assert outcome.steps == problem.rows[0].step - outcome.skipped
    norm = float(outcome.grad_norm) if clips else None
    if norm == np.inf and not outcome.skipped:
        # The clip uses the whole norm, but its report is a float32.
        norm = abs(problem.grad_multiplier) * reference.global_norm(problem.column("grad"))
        assert norm > float(np.finfo(F32).max)
    result = SimpleNamespace(skipped=bool(outcome.skipped), grad_norm=norm)
    narrowest = min(
        (arithmetic_dtype(row.param.dtype) for row in problem.rows), key=lambda dtype: dtype.itemsize
    )
    with portable_bounds.error_model(narrowest, traced=traced):
        specification.check_step(problem, after, result)
