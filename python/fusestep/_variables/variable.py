"""Private module: Variable, whose own storage is one NumPy array."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from .._engine import options as _options
from .._engine.engine import Engine
from ..kernels.tables import Array
from . import jitted, locks, replicas, storage, values
from .enums import VariableAggregation, VariableSynchronization, member
from .reads import read_if_variable
from .replicas import Write
from .values import DType
from .writes import Writes

_serials = itertools.count()


class Variable(Writes):
    """A named array of fixed shape and dtype. Every read is a snapshot, and every write is checked first.

    Any thread may use a variable. Each read, write and optimizer step happens as if at one instant.

    Args:
        initial_value: Numbers, an array or a function that returns them. They are copied. Python floats
            become float32, and Python ints int32.
        name: For messages, and for the patterns of `AdamWeightDecay`.
        dtype: What to store it as. Floats may be rounded, but nothing is truncated or wrapped around.
        trainable: A note for the training loop; true by default, unless `synchronization` is "on_read".
        synchronization: When copies are combined, for a variable made in a strategy's scope.
        aggregation: How they are combined.
        backend: Runs its casts, gathers and scatters, as in `fusestep.AdamW`.
    """

    __module__ = "fusestep"  # what pickles name, so that this file may move
    __slots__ = (
        "_aggregation",
        "_array",
        "_is_count",
        "_lock",
        "_placement",
        "_synchronization",
        "_trainable",
    )

    def __new__(cls, *_: Any, **options: Any) -> Self:
        kind: Any = cls
        if cls is Variable and (placement := replicas.current.placement) is not None:
            given = options.get("synchronization")
            kind = placement.variable_class(member("synchronization", given, VariableSynchronization.AUTO))
        variable: Self = object.__new__(kind)
        return variable

    def __init__(
        self,
        initial_value: Any,
        *,
        name: str | None = "Variable",
        dtype: Any = None,
        trainable: bool | None = None,
        synchronization: VariableSynchronization | str | None = "auto",
        aggregation: VariableAggregation | str | None = "none",
        backend: str | None = None,
    ) -> None:
        if not isinstance(name, str | None):
            raise TypeError(f"name must be a string, not {type(name).__name__}")
        self._name = "Variable" if name is None else name
        self._synchronization = member("synchronization", synchronization, VariableSynchronization.AUTO)
        self._aggregation = member("aggregation", aggregation, VariableAggregation.NONE)
        self._trainable = (
            self._synchronization != VariableSynchronization.ON_READ
            if trainable is None
            else _options.flag("trainable", trainable)
        )
        Engine(backend)  # refuses a wrong name now, and not at the first read
        self._backend = backend
        self._serial, self._lock = next(_serials), locks.new_variable_lock()
        self._placement: replicas.Placement | None = None
        # An optimizer's count of steps, which on replicas must never be negative.
        self._is_count = False

        value = read_if_variable(initial_value() if callable(initial_value) else initial_value)
        if values.is_traced(value):
            replicas.refuse_in_run("a variable that is made in run() needs an initial_value from NumPy")
        given = values.on_host("initial_value", values.as_array("initial_value", value))
        self._dtype = values.default_dtype(value, given) if dtype is None else values.as_dtype(dtype)
        if not values.is_supported(self._dtype):
            raise TypeError(f"a variable cannot have the dtype {self._dtype}")
        self._shape = given.shape
        array = values.convert("initial_value", given, self._dtype, backend)
        self._initialize(values.copy_as(array, self._dtype, backend) if array is given else array)

    @staticmethod
    def _over(array: Array, name: str, backend: str | None) -> "Variable":
        """A host variable that is not trainable, stored in `array` itself, even in a strategy's scope."""
        variable = object.__new__(Variable)
        Variable.__init__(variable, False, name=name, trainable=False, backend=backend)
        variable._array, variable._dtype, variable._shape = array, array.dtype, array.shape
        return variable

    def _initialize(self, array: Array) -> None:
        """Takes over the initial value, which is dense and nobody else's."""
        self._array = array

    def _read(self, dtype: DType, key: Any = ..., coordinates: Any = None) -> Any:
        if (trace := replicas.current.trace) is None:
            jitted.note_read(self)
        elif trace.stands_in_for(self):
            return trace.read(self, dtype, key, coordinates)
        with self._lock:
            if coordinates is None:
                return values.copy_as(np.asarray(self._host_array()[key]), dtype, self._backend)
            coordinates = values.on_host("an index", coordinates)
            return storage.gather(self._host_array(), coordinates, dtype, self._backend)

    def _write(self, write: Write) -> None:
        trace = replicas.current.trace
        if trace is not None and trace.stands_in_for(self):
            return trace.write(self, write)
        values.on_host(f"the value for {self._label}", write.updates)
        values.on_host("an index", write.coordinates)
        if trace is None:
            jitted.refuse_if_compiling(f"a write to {self._label}")
        jitted.before_write([self])
        with self._lock:
            self._store(write)

    # A distributed variable overrides the next three methods.

    def _host_array(self) -> Array:
        """The value as a NumPy array, which is good only while `_lock` is held."""
        return self._array

    def _store(self, write: Write) -> None:
        """Carries out a write outside `run`, with `_lock` held."""
        storage.write(self._label, self._array, write, self._backend)

    def _staged(self, value: Array) -> Callable[[], object]:
        """A call that assigns `value`, of this dtype and shape. It runs in C, and cannot fail."""
        jitted.before_write([self])
        return functools.partial(operator.setitem, self._array, ..., value)

    @property
    def _unwrapped(self) -> "Variable":
        """The variable that owns the storage."""
        return self

    @property
    def device(self) -> Any:
        """Where the value lies: "cpu", unless the variable is distributed."""
        return "cpu"

    @property
    def trainable(self) -> bool:
        """A note for the training loop. Optimizers train whatever they are given."""
        return self._trainable

    @property
    def synchronization(self) -> VariableSynchronization:
        """When the copies of a distributed variable are combined."""
        return self._synchronization

    @property
    def aggregation(self) -> VariableAggregation:
        """How the copies of a distributed variable are combined."""
        return self._aggregation

    def __reduce__(self) -> tuple[Any, ...]:
        options = {
            "name": self._name,
            "trainable": self._trainable,
            "synchronization": str(self._synchronization),
            "aggregation": str(self._aggregation),
            "backend": self._backend,
        }
        if type(self) is Variable or self._placement is not None:
            make, value = functools.partial(Variable, **options), self.numpy()  # type: ignore[arg-type]
            # In a strategy's scope each copy starts at the initial value, so a sum must be assigned again.
            is_sum = (self._synchronization, self._aggregation) == ("on_read", "sum")
            return make, (value,), value if is_sum else None
        # A user's subclass, whose constructor may take anything.
        return object.__new__, (type(self),), (self.numpy(), options, getattr(self, "__dict__", {}))

    def __setstate__(self, state: Array | tuple[Array, dict[str, Any], dict[str, Any]]) -> None:
        if not isinstance(state, tuple):
            return self.load(state)
        value, options, attributes = state
        Variable.__init__(self, value, **options)
        getattr(self, "__dict__", {}).update(attributes)

    def __repr__(self) -> str:
        return f"<Variable {self._name!r} shape={self._shape} dtype={self._dtype}, numpy={self.numpy()!r}>"


def unwrap(label: str, variable: object) -> Variable:
    if not isinstance(variable, Variable):
        raise TypeError(f"{label} must be a fusestep.Variable, not {type(variable).__name__}")
    return variable._unwrapped


def check_trainable(variable: Variable) -> None:
    if not values.is_float(variable.dtype):
        raise TypeError(f"{variable._label} is {variable.dtype}, but only floats have gradients")


def distinct(variables: Any) -> list[Variable]:
    """The unwrapped variables, of which none may be there twice."""
    listed = values.as_list("variables", variables)
    unwrapped = [unwrap(f"variable {position}", variable) for position, variable in enumerate(listed)]
    first: dict[int, int] = {}
    for position, variable in enumerate(unwrapped):
        if (earlier := first.setdefault(id(variable), position)) != position:
            raise ValueError(f"{variable._label} is listed twice, at {earlier} and at {position}")
    return unwrapped
