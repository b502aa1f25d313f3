"""Private: the kernels mix dtypes and ranks on purpose, whatever rules the user's own code is held to."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """Also a decorator. Tracing, lowering and partitioning each need it, as JAX calls them separately."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
