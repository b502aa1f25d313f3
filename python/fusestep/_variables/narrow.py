"""Private: NumPy's functions on values that are read in 16 bits, where NumPy by itself goes wrong twice.

It sums 16-bit arrays in 16 bits, so that a thousand bfloat16 ones come to 256. And it promotes mixed dtypes,
so that a float32 result may hold rounded values, which must not be assigned to their variable's storage.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from . import values

# The serial numbers of the variables whose rounded values an array is made of.
Sources = frozenset[int]

_SUMMING_UFUNCS = (np.add, np.subtract, np.multiply, np.hypot, np.logaddexp, np.logaddexp2)
_SUMMING_METHODS = ("reduce", "reduceat", "accumulate")
_SUMMING_FUNCTIONS = frozenset(
    {"sum", "prod", "mean", "var", "std", "cumsum", "cumprod", "cumulative_sum", "cumulative_prod"}
    | {"nansum", "nanprod", "nanmean", "nanvar", "nanstd", "nancumsum", "nancumprod"}
    | {"average", "einsum", "trace", "trapezoid"}
)
# NumPy takes these in float64 for bfloat16, but squares float16 in float16, which overflows at 256.
_NORMS = frozenset({"norm", "vector_norm", "matrix_norm"})
# The results of these have the shape or the dtype of an array, but not its values.
_VALUELESS_SUFFIX = "_like"
_NO_SOURCES: Sources = frozenset()


class CastArray(np.ndarray[Any, Any]):
    """What an `AutoCastVariable` gives in a casting scope, and what is computed from that."""

    _sources = _NO_SOURCES

    def __array_finalize__(self, parent: Any) -> None:
        self._sources = getattr(parent, "_sources", _NO_SOURCES)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return call_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return call_function(function, types, args, kwargs)

    def astype(self, *args: Any, **kwargs: Any) -> Any:
        """Converting by name is how a caller says that the rounded values are meant."""
        converted = np.asarray(self).astype(*args, **kwargs)
        return marked(converted, self._sources) if is_narrow(converted.dtype) else converted

    # The methods of `np.ndarray` would bypass `__array_function__`.
    mean: Any = functools.partialmethod(np.mean)
    var: Any = functools.partialmethod(np.var)
    std: Any = functools.partialmethod(np.std)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def is_narrow(dtype: values.DType) -> bool:
    return dtype.itemsize == 2 and values.is_float(dtype)


def sources_of(value: Any) -> Sources | None:
    """None unless `value` is a `CastArray`, or a variable that reads as one."""
    sources: Sources | None = getattr(value, "_sources", None)
    return sources


def marked(result: Any, sources: Sources, scalars_too: bool = False) -> Any:
    """`result` with its float arrays as `CastArray`s, if they are narrow or have sources."""
    if type(result) in (tuple, list):
        return type(result)(marked(entry, sources, scalars_too) for entry in result)
    is_array = type(result) is np.ndarray or (scalars_too and sources and isinstance(result, np.generic))
    if not (is_array and values.is_float(result.dtype) and (sources or is_narrow(result.dtype))):
        return result
    array = np.asarray(result).view(CastArray)
    array._sources = sources
    return array


def _leaves(nest: Any) -> Iterator[Any]:
    if type(nest) in (tuple, list):
        for entry in nest:
            yield from _leaves(entry)
    else:
        yield nest


def _mapped(change: Callable[[Any], Any], nest: Any) -> Any:
    if type(nest) is dict:
        return {key: _mapped(change, entry) for key, entry in nest.items()}
    return type(nest)(_mapped(change, x) for x in nest) if type(nest) in (tuple, list) else change(nest)


def _plain(value: Any) -> Any:
    return np.asarray(value) if type(value) is CastArray else value


def _marked_like(result: Any, operands: Sequence[Any], keeps_values: bool) -> Any:
    """A sum or a product of matrices is a new quantity, such as a gradient, and no longer the variable."""
    cast = [(x, sources) for x in _leaves(operands) if (sources := sources_of(x)) is not None]
    if not cast:
        return result
    sources = _NO_SOURCES.union(*(sources for _, sources in cast if keeps_values))
    return marked(result, sources, scalars_too=all(x.ndim == 0 for x, _ in cast))


def call_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """For `__array_ufunc__`."""
    if any(hasattr(operand, "_read_dtype") for operand in (*inputs, *options.get("out", ()))):
        return NotImplemented  # NumPy then asks the variable, which reads itself and comes back here
    arrays, plain_options = _mapped(_plain, (tuple(inputs), dict(options)))
    call, dtype = getattr(ufunc, method), getattr(arrays[0], "dtype", None)
    keeps_values = method == "__call__" and ufunc.signature is None
    if outputs := options.get("out"):
        results = call(*arrays, **plain_options)
        for output in outputs:
            if keeps_values and type(output) is CastArray:
                output._sources = _NO_SOURCES.union(*filter(None, map(sources_of, inputs)))
        return outputs[0] if len(outputs) == 1 else results
    is_sum = method in _SUMMING_METHODS and ufunc in _SUMMING_UFUNCS and options.get("dtype") is None
    if is_sum and dtype is not None and is_narrow(dtype):
        result = call(*arrays, **plain_options | {"dtype": np.float32}).astype(dtype)
    else:
        result = call(*arrays, **plain_options)
    return _marked_like(result, tuple(inputs), keeps_values)


_signature = functools.cache(inspect.signature)


def _dtype_to_widen(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> values.DType | None:
    """The 16-bit dtype that `function` would sum in, unless its caller has chosen one."""
    name = function.__name__
    if name not in _SUMMING_FUNCTIONS and name not in _NORMS:
        return None
    given = {**kwargs, **_signature(function).bind(*args, **kwargs).arguments}
    if given.get("dtype") is not None or given.get("out") is not None:
        return None
    dtypes = (_read_dtype(operand) for operand in _leaves([*args, *kwargs.values()]))
    narrow = next((dtype for dtype in dtypes if dtype is not None and is_narrow(dtype)), None)
    return None if name in _NORMS and narrow != np.float16 else narrow


def _read_dtype(operand: Any) -> values.DType | None:
    dtype = getattr(operand, "_read_dtype", getattr(operand, "dtype", None))
    return dtype if isinstance(dtype, np.dtype) else None


def _widened(operand: Any) -> Any:
    dtype = _read_dtype(operand)
    return np.asarray(operand, np.float32) if dtype is not None and is_narrow(dtype) else _plain(operand)


def call_function(function: Any, types: Collection[type], args: Any, kwargs: dict[str, Any]) -> Any:
    """For `__array_function__`. NumPy reads a variable itself, and so never takes one for an output."""
    if not all(issubclass(kind, np.ndarray) or hasattr(kind, "_read_dtype") for kind in types):
        return NotImplemented
    operands, narrow = [*args, *kwargs.values()], _dtype_to_widen(function, args, kwargs)
    converted = _mapped(_plain if narrow is None else _widened, (tuple(args), kwargs))
    # NumPy's own implementation, with no further dispatch.
    result = np.empty(0).__array_function__(function, (np.ndarray,), *converted)
    if (out := kwargs.get("out")) is not None:
        return out
    dtypes = (dtype for dtype in map(_read_dtype, _leaves(operands)) if dtype is not None)
    if narrow is not None and all(dtype == narrow or dtype.kind == "b" for dtype in dtypes):
        result = _mapped(lambda array: array.astype(narrow), result)
    name = function.__name__
    is_new_quantity = name in _SUMMING_FUNCTIONS or name in _NORMS or "dot" in name
    return _marked_like(result, operands, not (is_new_quantity or name.endswith(_VALUELESS_SUFFIX)))
