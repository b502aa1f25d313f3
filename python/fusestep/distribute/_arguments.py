"""Private: the arguments of a run, sorted into the program's operands and its fixed parts."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .._arrays import torch_tensors
from .._arrays.numpy_arrays import is_masked
from .._variables import values
from .._variables.variable import Variable
from . import _devices
from ._devices import Devices
from ._per_replica import PerReplica

NUMBERS = (int, float, complex)
_ARGUMENT = "an argument of run()"


def _checked_int(number: int) -> int:
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(int))
    if not limits.min <= number <= limits.max:
        raise ValueError(f"{_ARGUMENT} is out of range for {limits.dtype}")
    return number


def _static_key(leaf: Any) -> Any:
    """The type keeps `True` apart from an enum that equals it. A variable counts by its storage."""
    return type(leaf), leaf._serial if isinstance(leaf, Variable) else leaf


class Arguments:
    """Arrays and numbers are operands. The other leaves, `True` among them, are static.

    Attributes:
        own: The operands of which each replica gets its share.
        shared: The operands that every replica gets whole.
    """

    def __init__(self, devices: Devices, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        # JAX sorts a dict, but a function may look at the order of its keywords.
        self._keywords = tuple(kwargs)
        leaves, self._structure = jax.tree.flatten((*args, *kwargs.values()))
        self.own: list[Any] = []
        self.shared: list[Any] = []
        self._statics: list[Any] = []
        self._kinds: list[str] = []
        for leaf in leaves:
            kind, leaf = self._sort(devices, leaf)
            self._kinds.append(kind)
            getattr(self, kind).append(leaf)

    @staticmethod
    def _sort(devices: Devices, leaf: Any) -> tuple[str, Any]:
        if isinstance(leaf, PerReplica):
            return "own", leaf._on(devices)
        if type(leaf) in NUMBERS:
            return "shared", _checked_int(leaf) if type(leaf) is int else leaf
        if isinstance(leaf, jax.Array):
            return "shared", jax.device_put(leaf, devices.same)
        # A tensor would otherwise count by its identity, whatever it holds, and a mask would be dropped.
        if torch_tensors.is_tensor(leaf) or is_masked(leaf):
            leaf = values.as_array(_ARGUMENT, leaf)
        if isinstance(leaf, np.ndarray | np.generic):
            return "shared", _devices.narrowed(_ARGUMENT, np.asarray(leaf))
        return "_statics", leaf

    def signature(self) -> tuple[Any, ...]:
        """What `jax.jit` would trace again for: structure, shapes, dtypes and static arguments."""
        # jax.typeof is slow for a sharded array, which knows its own type.
        avals = [array.aval for array in self.own] + list(map(jax.typeof, self.shared))
        types = [(aval.shape, aval.dtype, aval.weak_type) for aval in avals]
        statics = tuple(map(_static_key, self._statics))
        try:
            hash(statics)
        except TypeError as error:
            raise TypeError(
                f"an argument of a strategy.function() that is not an array must be hashable, as for jax.jit "
                f"({error}); make it a pytree or a frozen dataclass, or use run()"
            ) from None
        return self._structure, self._keywords, *self._kinds, *types, statics

    def call(self, function: Any, own: Sequence[Any], shared: Sequence[Any]) -> Any:
        """Calls `function` with these stand-ins for the operands."""
        sources = {"own": iter(own), "shared": iter(shared), "_statics": iter(self._statics)}
        filled = jax.tree.unflatten(self._structure, [next(sources[kind]) for kind in self._kinds])
        split = len(filled) - len(self._keywords)
        return function(*filled[:split], **dict(zip(self._keywords, filled[split:], strict=True)))
