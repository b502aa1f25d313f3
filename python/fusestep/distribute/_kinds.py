"""Private: which code the key of a program trusts, and where an object keeps its state."""

import array
import contextvars
import ctypes
import functools
import sys
import threading
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from .._variables.slices import IndexedSlices

# Their functions are taken to depend on their arguments and closures, and on no global.
_LIBRARIES = {
    *sys.stdlib_module_names,
    "flax",
    "fusestep",
    "jax",
    "jaxlib",
    "ml_dtypes",
    "numpy",
    "optax",
    "torch",
}
# Their objects' private attributes are caches, or state that a program gets as an operand.
_SEALED = ("fusestep", "jax", "jaxlib")
# Cython's and nanobind's, which are no more than a builtin function.
_COMPILED_FUNCTIONS = ("cython_function_or_method", "fused_cython_function", "nb_func")
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # CPython's Py_TPFLAGS

MISSING: Any = object()

_DICT_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_BUFFERS = (bytearray, memoryview, array.array, ctypes.Array.__base__)
# Kinds that are no more than what they hold. The first that fits counts.
CONTENTS: dict[Any, Callable[[Any], Iterable[Any]]] = {
    (list, tuple, set, frozenset, deque, *_DICT_VIEWS): iter,
    defaultdict: lambda x: (x.default_factory, *x, *x.values()),
    (dict, types.MappingProxyType): lambda x: (*x, *x.values()),
    IndexedSlices: lambda x: (x.values, x.indices, x.dense_shape),
    _BUFFERS: lambda x: (np.frombuffer(bytes(x), np.uint8),),
    (types.BuiltinMethodType, types.MethodWrapperType): lambda x: (x.__qualname__, x.__self__),
    functools.partial: lambda x: (x.func, x.args, x.keywords),
    property: lambda x: (x.fget, x.fset),
    (staticmethod, classmethod): lambda x: (x.__func__,),
    weakref.ref: lambda x: (x(),),
    contextvars.ContextVar: lambda x: (x.name, x.get(MISSING)),
    threading.local: lambda x: (vars(x),),
}


def _package(module: object) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


def is_library(module: object) -> bool:
    return _package(module) in _LIBRARIES


def is_installed(code: types.CodeType) -> bool:
    return "site-packages" in code.co_filename or "dist-packages" in code.co_filename


def _is_library_class(kind: type) -> bool:
    if kind.__module__ == "builtins":  # which is also what a class gets that names no module
        return not kind.__flags__ & _HEAP_TYPE
    return is_library(kind.__module__) or kind.__name__ in _COMPILED_FUNCTIONS


def _is_compiled(kind: type) -> bool:
    return bool(kind.__flags__ & _IMMUTABLE_TYPE) or isinstance(
        vars(kind).get("__new__"), types.BuiltinFunctionType
    )


@functools.lru_cache(1024)
def own_bases(kind: type) -> tuple[type, ...]:
    """Those that are not a library's."""
    return tuple(base for base in kind.__mro__ if not _is_library_class(base))


@functools.lru_cache(1024)
def hides_state(kind: type) -> bool:
    """Whether it is an unknown extension type, whose instances hold more than their attributes."""
    return any(map(_is_compiled, own_bases(kind)))


@functools.lru_cache(1024)
def _slots(kind: type) -> tuple[tuple[str, Any], ...]:
    bases = (base for base in kind.__mro__ if _package(base.__module__) not in _SEALED)
    members = (item for base in bases for item in vars(base).items() if item[0] != "__dict__")
    return tuple((name, x) for name, x in members if isinstance(x, types.MemberDescriptorType))


@functools.lru_cache(1024)
def _is_sealed(kind: type) -> bool:
    return _package(kind.__module__) in _SEALED and not own_bases(kind)


def is_opaque(kind: type) -> bool:
    """Whether only its instances' identity counts, as for a variable, whose value is an operand."""
    return _is_sealed(kind) and not kind.__dictoffset__


def state_of(value: Any) -> dict[str, Any]:
    """Its instance attributes, found without running any of its code."""
    kind: Any = type(value)
    state = dict(object.__getattribute__(value, "__dict__")) if kind.__dictoffset__ else {}
    if _is_sealed(kind):
        return {name: x for name, x in state.items() if name[0] != "_" or name == "__wrapped__"}
    for name, slot in _slots(kind):
        try:
            state[name] = slot.__get__(value)
        except AttributeError:
            state[name] = MISSING
    return state
