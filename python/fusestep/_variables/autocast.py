"""Private module: variables that are read in the dtype of a scope."""

import contextlib
import copy
import functools
import threading
from collections.abc import Callable
from typing import Any, Self

from . import jitted, narrow, values
from .replicas import Write
from .values import DType
from .variable import Variable

# A wrapper copies these attributes, which are fixed when a float variable is made.
_SHARED = (
    "_aggregation",
    "_backend",
    "_dtype",
    "_name",
    "_placement",
    "_serial",
    "_shape",
    "_synchronization",
    "_trainable",
)


class _Scopes(threading.local):
    def __init__(self) -> None:
        self.dtypes: list[DType | None] = [None]
        self.exits: list[contextlib.ExitStack] = []


_scopes = _Scopes()


def scope_dtype() -> DType | None:
    """What this thread reads wrapped variables as, or None if it does not cast them."""
    return _scopes.dtypes[-1]


class enable_auto_cast_variables(contextlib.ContextDecorator):
    """A scope in which this thread reads every `AutoCastVariable` as `dtype`.

    The innermost scope decides. None, or a dtype that is not a float, switches casting off.
    """

    def __init__(self, dtype: Any) -> None:
        named = None if dtype is None else values.as_dtype(dtype)
        if named is not None and named.kind in "fV" and not values.is_float(named):
            raise TypeError(f"variables can be read as float32, float64, float16 or bfloat16, not {named}")
        self._dtype = named if named is not None and values.is_float(named) else None

    def __enter__(self) -> None:
        _scopes.exits.append(exits := contextlib.ExitStack())
        exits.enter_context(jitted.traced_apart(None if self._dtype is None else self._dtype.name))
        _scopes.dtypes.append(self._dtype)

    def __exit__(self, *_: object) -> None:
        _scopes.dtypes.pop()
        _scopes.exits.pop().close()


class AutoCastVariable(Variable):
    """Wraps a float variable, so that reads and operators use the dtype of `enable_auto_cast_variables`.

    Writes, `numpy()` and `dtype` stay with the storage, which it shares with `variable`.
    """

    __module__ = "fusestep"  # what pickles name, so that this file may move

    def __new__(cls, variable: Variable) -> Self:
        if not isinstance(variable, Variable):
            raise ValueError(f"variable must be a fusestep.Variable, not {type(variable).__name__}")
        if not values.is_float(variable.dtype):
            raise ValueError(f"only a float variable can be cast, but {variable._label} is {variable.dtype}")
        wrapped: Any = type(variable._unwrapped)
        wrapper: Self = object.__new__(
            _wrapper_class(wrapped) if cls is AutoCastVariable and wrapped is not Variable else cls
        )
        return wrapper

    def __init__(self, variable: Variable) -> None:
        self._variable = variable._unwrapped
        for name in _SHARED:
            setattr(self, name, getattr(self._variable, name))

    @property
    def _read_dtype(self) -> DType:
        dtype = scope_dtype()
        return self._dtype if dtype is None else dtype

    @property
    def _sources(self) -> narrow.Sources | None:
        return frozenset([self._serial]) if values.is_rounding(self._dtype, self._read_dtype) else None

    def _read(self, dtype: DType, key: Any = ..., coordinates: Any = None) -> Any:
        array = self._variable._read(dtype, key, coordinates)
        is_rounded = values.is_rounding(self._dtype, dtype)
        return narrow.marked(array, frozenset([self._serial])) if is_rounded else array

    def _write(self, write: Write) -> None:
        self._variable._write(write)

    def _after_assignment(self) -> Self:
        return type(self)(self._variable)

    @property
    def _unwrapped(self) -> Variable:
        return self._variable

    @property
    def device(self) -> Any:
        """The device of the wrapped variable."""
        return self._variable.device

    @property
    def true_dtype(self) -> DType:
        """The same as `dtype`."""
        return self._dtype

    def __reduce__(self) -> tuple[Callable[..., Variable], tuple[Any, ...]]:
        return AutoCastVariable, (self._variable,)

    def __copy__(self) -> Variable:
        return AutoCastVariable(copy.copy(self._variable))

    def __deepcopy__(self, memo: dict[int, Any]) -> Variable:
        return AutoCastVariable(copy.deepcopy(self._variable, memo))

    def __repr__(self) -> str:
        dtypes = f"dtype={self._dtype} dtype_to_cast_to={self._read_dtype}"
        if self._placement is not None:
            return f"<AutoCastDistributedVariable {dtypes} inner_variable={self._variable!r}>"
        return f"<AutoCastVariable {self._name!r} shape={self._shape} {dtypes}, numpy={self.value()!r}>"


def _forward(wrapper: AutoCastVariable, name: str) -> Any:
    return getattr(object.__getattribute__(wrapper, "_variable"), name)


@functools.cache
def _wrapper_class(wrapped: type[Variable]) -> Any:
    """A wrapper remains an instance of the subclass that it wraps, and forwards that one's attributes."""
    return type(f"AutoCast{wrapped.__name__}", (AutoCastVariable, wrapped), {"__getattr__": _forward})


def create_autocast_variable(variable: Variable) -> AutoCastVariable:
    """Wraps a float variable, distributed or not, in an `AutoCastVariable`."""
    return AutoCastVariable(variable)
