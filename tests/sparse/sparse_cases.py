"""What the tests of sparse gradients share."""

import numpy as np

import fusestep as fs
from fusestep.kernels.reference import arithmetic_dtype


def random_slices(rng, shape, count, dtype=np.float32):
    """Rows in any order, with repeats. Their magnitudes differ, so that the order of a sum shows."""
    values = rng.standard_normal((count, *shape[1:])) * 2.0 ** rng.integers(-6, 3, (count, *shape[1:]))
    return fs.IndexedSlices(values.astype(dtype), rng.integers(0, shape[0], count), shape)


def dense_form(slices):
    dense = np.zeros(slices.dense_shape, arithmetic_dtype(slices.dtype))
    np.add.at(dense, slices.indices, slices.values.astype(dense.dtype))
    return dense


def everything(opt, params):
    """Copies of the parameters, a dict of them, and of all their state."""
    return opt.state_dict() | {f"param/{name}": param.copy() for name, param in params.items()}
