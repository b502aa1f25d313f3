"""Private: the reads of any kind of variable, with its operators and NumPy's protocols."""

import abc
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from . import narrow, values
from .slices import coordinates_in
from .values import DType, Shape

T = TypeVar("T")
Binary = Callable[[Any, Any], Any]

# `array + variable` reaches the variable as one of these ufuncs. `_operators` lists them.
_OPERATORS: dict[np.ufunc, Binary] = {}


def _operators(function: Binary, ufunc: np.ufunc) -> tuple[Binary, Binary]:
    """The methods for a variable on the left of an operator, and on its right."""
    _OPERATORS[ufunc] = function
    return (
        lambda self, other: self._operate(function, other, reflected=False),
        lambda self, other: self._operate(function, other, reflected=True),
    )


def _of_value(function: Callable[[Any], T]) -> Callable[[Any], T]:
    return lambda self: function(self.value())


def _refusal(symbol: str, method: str | None = None) -> Binary:
    """Python would otherwise take `v -= x` for `v = v - x`, which writes nothing and loses the variable."""
    cure = f"v.{method}(x)" if method else f"v.assign(v {symbol} x)"

    def refuse(self: "Reads", other: Any) -> Any:
        raise TypeError(
            f"`v {symbol}= x` is not supported for {self._label}: write to it with {cure}, or get a new "
            f"array with `v = v {symbol} x`"
        )

    return refuse


def read_if_variable(value: Any) -> Any:
    return value.value() if isinstance(value, Reads) else value


class Reads(abc.ABC):
    """Every read is a snapshot in the read dtype, taken by `_read`."""

    __slots__ = ("__weakref__", "_backend", "_dtype", "_name", "_shape")

    _backend: str | None
    _dtype: DType
    _name: str
    _shape: Shape

    @abc.abstractmethod
    def _read(self, dtype: DType, key: Any = ..., coordinates: Any = None) -> Any:
        """The part at `key`, or one for each row of leading `coordinates`, which are in range or traced."""

    @property
    def _read_dtype(self) -> DType:
        return self._dtype

    @property
    def _label(self) -> str:
        return f"the variable {self._name!r}"

    @property
    def name(self) -> str:
        """The name as it was given, which need not be unique."""
        return self._name

    @property
    def dtype(self) -> DType:
        """The dtype of the storage."""
        return self._dtype

    @property
    def shape(self) -> Shape:
        """A tuple, which no write changes."""
        return self._shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._shape)

    def get_shape(self) -> Shape:
        """The same as `shape`."""
        return self._shape

    def value(self) -> Any:
        """A snapshot, which later writes do not change."""
        return self._read(self._read_dtype)

    def read_value(self) -> Any:
        """The same as `value`."""
        return self.value()

    def numpy(self) -> Any:
        """A snapshot in the storage dtype, whatever the autocast scope."""
        return np.require(np.asarray(self._read(self._dtype)), requirements="W")

    def gather_nd(self, indices: Any, name: str | None = None) -> Any:
        """The parts whose leading coordinates are along the last axis of `indices`."""
        indices = values.as_indices(read_if_variable(indices))
        parts = self._read(self._read_dtype, coordinates=coordinates_in(self._label, indices, self._shape))
        return parts.reshape(indices.shape[:-1] + parts.shape[1:])

    def sparse_read(self, indices: Any, name: str | None = None) -> Any:
        """The rows at `indices`, along axis 0. A negative index is an error."""
        return self.gather_nd(values.as_indices(read_if_variable(indices))[..., None])

    def __getitem__(self, key: Any) -> Any:
        key = tuple(map(read_if_variable, key)) if isinstance(key, tuple) else read_if_variable(key)
        return self._read(self._read_dtype, key)

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError(f"{self._label} is a scalar, which has no length")
        return self._shape[0]

    def __iter__(self) -> Iterator[Any]:
        rows: Iterator[Any] = iter(self.value())
        return rows

    def __format__(self, spec: str) -> str:
        return format(self.value(), spec) if spec else str(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if copy is False:
            raise ValueError(f"{self._label} cannot be read without a copy; write to it with assign()")
        return np.require(np.asarray(self.value(), dtype), requirements="W")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        written = inputs[:1] if method == "at" else options.get("out", ())
        if any(isinstance(target, Reads) for target in written):
            raise TypeError("NumPy cannot write to a variable; use its assign and scatter methods")
        if method == "__call__" and not options and ufunc in _OPERATORS:
            reflected = inputs[0] is not self
            return self._operate(_OPERATORS[ufunc], inputs[0 if reflected else 1], reflected)
        options = {name: read_if_variable(option) for name, option in options.items()}
        return narrow.call_ufunc(ufunc, method, [read_if_variable(x) for x in inputs], options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return narrow.call_function(function, types, args, kwargs)

    def _operate(self, function: Binary, other: Any, reflected: bool) -> Any:
        other, dtype = read_if_variable(other), self._read_dtype
        if getattr(other, "requires_grad", False):
            raise TypeError(
                f"an operator on {self._label} gives a NumPy array, which would cut the other operand's "
                "gradient; use torch.from_numpy(variable.value())"
            )
        try:
            operand = values.as_array("the operand", other)
        except TypeError:
            return NotImplemented
        if values.is_float(dtype) and operand.dtype.kind != "c":
            operand = values.convert("the operand", operand, dtype, self._backend)
        elif isinstance(other, int | float | complex):
            operand = other  # NumPy keeps the variable's width for a Python number
        operands = (operand, self.value()) if reflected else (self.value(), operand)
        if (
            function is operator.matmul
            and narrow.is_narrow(dtype)
            and all(_is_numpy(x, dtype) for x in operands)
        ):
            # NumPy has no fast product of float16 matrices, and one of bfloat16 would be float32.
            left, right = (values.copy_as(np.asarray(x), np.dtype("f4"), self._backend) for x in operands)
            return narrow.marked(values.copy_as(left @ right, dtype, self._backend), frozenset())
        return function(*operands)

    def __pos__(self) -> Any:
        return self.value()

    __bool__, __int__, __index__ = _of_value(bool), _of_value(int), _of_value(operator.index)
    __float__, __complex__ = _of_value(float), _of_value(complex)
    __neg__, __abs__ = _of_value(operator.neg), _of_value(operator.abs)
    __add__, __radd__ = _operators(operator.add, np.add)
    __sub__, __rsub__ = _operators(operator.sub, np.subtract)
    __mul__, __rmul__ = _operators(operator.mul, np.multiply)
    __truediv__, __rtruediv__ = _operators(operator.truediv, np.true_divide)
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv, np.floor_divide)
    __mod__, __rmod__ = _operators(operator.mod, np.remainder)
    __pow__, __rpow__ = _operators(operator.pow, np.power)
    __matmul__, __rmatmul__ = _operators(operator.matmul, np.matmul)
    __iadd__, __isub__ = _refusal("+", "assign_add"), _refusal("-", "assign_sub")
    __imul__, __itruediv__, __ifloordiv__ = _refusal("*"), _refusal("/"), _refusal("//")
    __imod__, __ipow__, __imatmul__ = _refusal("%"), _refusal("**"), _refusal("@")
    __lt__, __le__ = _operators(operator.lt, np.less)[0], _operators(operator.le, np.less_equal)[0]
    __gt__, __ge__ = _operators(operator.gt, np.greater)[0], _operators(operator.ge, np.greater_equal)[0]
    # Comparing element by element also makes variables unhashable.
    __eq__, __ne__ = _operators(operator.eq, np.equal)[0], _operators(operator.ne, np.not_equal)[0]


def _is_numpy(array: Any, dtype: DType) -> bool:
    return isinstance(array, np.ndarray) and array.dtype == dtype
