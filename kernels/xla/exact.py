"""Private: passes a Python float as an operand, with all its 64 bits, although JAX may have no float64.

Outside `jit`, a static setting would compile and keep a program for each value that it ever takes.
"""

from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from .protocol import Clipping, Step

T = TypeVar("T")

# Between these magnitudes, each part is zero or a normal float32. Any other float stays static.
_LOW, _HIGH = 2.0**-70, 2.0**100


class _Parts(NamedTuple):
    """Three float32 numbers, largest first, whose sum is the float."""

    parts: Any


def _split(scalar: Any) -> Any:
    if type(scalar) is not float or not _LOW < scalar < _HIGH:
        return scalar
    parts = []
    for _ in range(3):
        parts.append(np.float32(scalar))
        scalar -= float(parts[-1])
    return _Parts(np.array(parts))


def as_operands(step: Step) -> Step:
    """The betas stay static, since the jnp path takes their powers in Python's float64."""
    groups = (g._replace(eps=_split(g.eps), weight_decay=_split(g.weight_decay)) for g in step.groups)
    return step._replace(groups=tuple(groups), clipping=Clipping(*map(_split, step.clipping)))


def joined(request: T) -> T:
    """Undoes `as_operands`, in the widest float that JAX has at the moment."""

    def join(entry: Any) -> Any:
        if not isinstance(entry, _Parts):
            return entry
        high, middle, low = entry.parts.astype(float)
        return high + (middle + low)

    whole: T = jax.tree.map(join, request, is_leaf=lambda entry: isinstance(entry, _Parts))
    return whole
