"""Private: what a function refers to, as a key. With the same key, its trace would be the same.

The walk follows closures, defaults, the globals that the code loads, containers, and of any other object the
attributes that some of the code names. Numbers, strings and NumPy arrays count by value, the rest by id.
"""

import dataclasses
import dis
import functools
import hashlib
import sys
import types
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from .._variables.accumulator import GradientAccumulator
from .._variables.adam import AdamWeightDecay
from .._variables.slices import IndexedSlices
from .._variables.variable import Variable

# Their code is taken to depend on nothing but its arguments.
_LIBRARIES = sys.stdlib_module_names | {"flax", "fusestep", "jax", "jaxlib", "ml_dtypes", "numpy", "optax"}
# These are immutable, or tell the trace themselves what it depends on.
_OPAQUE = (Variable, AdamWeightDecay, GradientAccumulator, jax.Array, jax.core.Tracer)
# Code uses these without naming them. __eq__ is left out, since a dataclass's names every field.
_OPERATORS = "add and floordiv matmul mod mul or pow sub truediv xor"
_PROTOCOLS = (
    "abs array bool call contains enter exit float ge get getattr getitem gt index int invert iter jax_array "
    "le len lt neg next wrapped"
)
_IMPLICIT = frozenset(
    [f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r", "i")]
    + [f"__{name}__" for name in _PROTOCOLS.split()]
    + ["apply_gradients"]  # which the example models call
)
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")


class Fingerprint(NamedTuple):
    parts: tuple[Any, ...]
    # Those whose ids are among the parts, which therefore mean nothing once one of these has died.
    objects: list[Any]


def _is_library(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


@functools.lru_cache(4096)
def _names_in(code: types.CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """The globals that it loads, and the attributes. Nested functions are included."""
    instructions = list(dis.get_instructions(code))
    loaded = [x.argval for x in instructions if x.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    attributes = {
        x.argval for x in instructions if x.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
    }
    if "getattr" in loaded or "hasattr" in loaded:
        attributes.update(x for x in code.co_consts if isinstance(x, str))
    for nested in code.co_consts:
        if isinstance(nested, types.CodeType):
            more_loaded, more_attributes = _names_in(nested)
            loaded += more_loaded
            attributes |= more_attributes
    return tuple(dict.fromkeys(loaded)), frozenset(attributes)


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return types.CellType


class _Walk:
    def __init__(self) -> None:
        self.parts: list[Any] = []
        self.objects: list[Any] = []
        self._queue: deque[Any] = deque()
        # Holds each object, so that its id is not reused during the walk.
        self._seen: dict[int, tuple[int, Any]] = {}
        self._names = set(_IMPLICIT)
        self._classes: set[type] = set()
        # For each object with attributes, those that no code has named so far.
        self._unnamed: list[dict[str, Any]] = []

    def run(self, root: Any) -> None:
        queue, parts, seen = self._queue, self.parts, self._seen
        queue.append(root)
        while queue:
            while queue:
                value = queue.popleft()
                kind: Any = type(value)
                visit = _visitor(kind)
                if visit is None:
                    parts += kind, value
                elif visit is not _Walk._number and (earlier := seen.get(id(value))):
                    parts.append(earlier[0])
                else:
                    seen[id(value)] = len(seen), value
                    visit(self, value)
            for attributes in self._unnamed:
                for name in sorted(self._names.intersection(attributes)):
                    parts.append(name)
                    queue.append(attributes.pop(name))

    def _follow(self, tag: Any, *more: Any) -> None:
        self.parts += tag, len(more)
        self._queue.extend(more)

    def _number(self, value: Any) -> None:
        self.parts += type(value), repr(value)  # by which NaN equals itself, and -0.0 differs from 0.0

    def _identity(self, value: Any) -> None:
        self.parts.append(id(value))
        self.objects.append(value)

    def _array(self, array: Any) -> None:
        if array.dtype.hasobject:
            return self._follow(array.shape, *array.flat)
        self.parts += array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()

    def _slices(self, slices: IndexedSlices) -> None:
        self._follow(slices.dense_shape, slices.values, slices.indices)

    def _items(self, items: Any) -> None:
        self._follow(type(items), *items)
        self._attributes_of_subclass(items)

    def _dict(self, mapping: dict[Any, Any]) -> None:
        self._follow(type(mapping), *mapping, *mapping.values())
        self._attributes_of_subclass(mapping)

    def _method(self, method: types.MethodType) -> None:
        self._follow(types.MethodType, method.__func__, method.__self__)

    def _builtin(self, method: Any) -> None:
        self._follow(method.__qualname__, method.__self__)

    def _partial(self, partial: functools.partial[Any]) -> None:
        self._follow(type(partial), partial.func, partial.args, partial.keywords)

    def _property(self, member: property) -> None:
        self._follow(property, member.fget)

    def _cached_property(self, member: functools.cached_property[Any]) -> None:
        self._follow(type(member), member.func)

    def _custom_derivative(self, function: Any) -> None:
        self._identity(function)
        self._follow(type(function), *map(vars(function).get, ("fun", "fwd", "bwd", "jvp")))

    def _wrapper(self, wrapper: Any) -> None:
        self._follow(type(wrapper), wrapper.__wrapped__)

    def _frozen(self, value: Any) -> None:
        self._follow(
            "frozen", type(value), *(getattr(value, x.name, None) for x in dataclasses.fields(value))
        )

    def _function(self, function: types.FunctionType) -> None:
        if function.__dict__:
            self._unnamed.append(dict(function.__dict__))
        cells = map(_content, function.__closure__ or ())
        if _is_library(module := function.__globals__.get("__name__")):
            if module == "fusestep.distribute.examples":  # whose models close over the user's optimizer
                self._follow(module, *cells)
            return self._identity(function)
        loaded, attributes = _names_in(function.__code__)
        self._names |= attributes
        self._identity(function.__code__)
        self._follow(
            types.FunctionType,
            function.__defaults__,
            function.__kwdefaults__,
            *cells,
            *map(function.__globals__.get, loaded),
        )

    def _module(self, module: types.ModuleType) -> None:
        self._identity(module)
        if not _is_library(module.__name__):
            self._unnamed.append(dict(vars(module)))

    def _class(self, kind: type) -> None:
        """Code that refers to the class itself may call it."""
        self._members(kind)
        if not _is_library(kind.__module__):
            self._follow(type, *(getattr(kind, name, None) for name in _CONSTRUCTORS))

    def _members(self, kind: type) -> None:
        self._identity(kind)
        if kind not in self._classes:
            self._classes.add(kind)
            self._unnamed += (dict(vars(base)) for base in kind.__mro__ if not _is_library(base.__module__))

    def _instance(self, value: Any) -> None:
        self._identity(value)
        self._attributes(value)

    def _attributes_of_subclass(self, container: Any) -> None:
        if not _is_library(type(container).__module__):
            self._attributes(container)

    def _attributes(self, value: Any) -> None:
        attributes = dict(getattr(value, "__dict__", ()))
        kind: Any = type(value)
        self._unnamed.append(attributes | {name: getattr(value, name, None) for name in _slots(kind)})
        self._members(kind)


@functools.lru_cache(1024)
def _slots(kind: type) -> tuple[str, ...]:
    members = (
        item for base in kind.__mro__ if not _is_library(base.__module__) for item in vars(base).items()
    )
    return tuple(name for name, member in members if isinstance(member, types.MemberDescriptorType))


_VISITORS: dict[Any, Callable[[_Walk, Any], None] | None] = {
    (type(None), int, str, bytes, range, np.dtype): None,
    (float, complex, np.generic): _Walk._number,
    np.ndarray: _Walk._array,
    _OPAQUE: _Walk._identity,
    IndexedSlices: _Walk._slices,
    (list, tuple, set, frozenset, deque, UserList): _Walk._items,
    (dict, UserDict, ChainMap, types.MappingProxyType): _Walk._dict,
    types.FunctionType: _Walk._function,
    types.MethodType: _Walk._method,
    types.BuiltinMethodType: _Walk._builtin,
    functools.partial: _Walk._partial,
    property: _Walk._property,
    functools.cached_property: _Walk._cached_property,
    (jax.custom_jvp, jax.custom_vjp): _Walk._custom_derivative,
    (staticmethod, classmethod): _Walk._wrapper,
    types.ModuleType: _Walk._module,
    type: _Walk._class,
}


@functools.lru_cache(1024)
def _visitor(kind: type) -> Callable[[_Walk, Any], None] | None:
    """None for what is a part as it is."""
    for kinds, visit in _VISITORS.items():
        if issubclass(kind, kinds):
            return visit
    is_frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
    return _Walk._frozen if is_frozen else _Walk._instance


def fingerprint(root: Any) -> Fingerprint:
    walk = _Walk()
    walk.run(root)
    return Fingerprint(tuple(walk.parts), walk.objects)
