"""Private: passes a Python float as an operand, with all its 64 bits, although JAX may have no float64.

Outside `jit`, a static setting would compile and keep a program for each value that it ever takes.
"""

from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from .protocol import XlaClipping, XlaGroup, XlaStep, XlaTracedGroup

T = TypeVar("T")

# Between these magnitudes, each part is zero or a normal float32. Any other float stays static.
_LOW, _HIGH = 2.0**-70, 2.0**100


class _Parts(NamedTuple):
    """Three float32 numbers, largest first, whose sum is the float."""

    parts: Any


def _split(scalar: Any) -> Any:
    if type(scalar) is not float or not _LOW < abs(scalar) < _HIGH:
        return scalar
    parts = []
    for _ in range(3):
        parts.append(np.float32(scalar))
        scalar -= float(parts[-1])
    return _Parts(np.array(parts))


def _split_group(group: XlaGroup | XlaTracedGroup) -> XlaGroup | XlaTracedGroup:
    if isinstance(group, XlaTracedGroup):
        return group._replace(values=tuple(map(_split, group.values)))
    # The betas stay static, since the jnp path takes their powers in Python's float64.
    return group._replace(eps=_split(group.eps), weight_decay=_split(group.weight_decay))


def as_operands(step: XlaStep) -> XlaStep:
    groups = tuple(map(_split_group, step.groups))
    return step._replace(groups=groups, clipping=XlaClipping(*map(_split, step.clipping)))


def whole(scalar: Any) -> Any:
    """The float that `scalar` stands for, in the widest float that JAX has at the moment."""
    if not isinstance(scalar, _Parts):
        return scalar
    high, middle, low = scalar.parts.astype(float)
    return high + (middle + low)


def joined(request: T) -> T:
    """Undoes `as_operands`, except in a traced rule's groups, whose reader joins them in float64."""
    found: T = jax.tree.map(whole, request, is_leaf=lambda entry: isinstance(entry, _Parts | XlaTracedGroup))
    return found
