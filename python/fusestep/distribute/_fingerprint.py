"""Private: what a function can read, as a key. With the same key, its trace would be the same.

The walk follows closures, defaults, globals and imports, as far as `_uses` says that the code looks into
them. Numbers, strings, arrays and containers count by value, and other objects by their id and attributes.
Where it cannot know what is read, it says so, and the program is not kept.
"""

import functools
import gc
import hashlib
import importlib.util
import logging
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from .._variables import values
from ._devices import Devices
from ._kinds import CONTENTS, MISSING, hides_state, is_installed, is_library, is_opaque, own_bases, state_of
from ._uses import CALLED, Use, uses_in

_CONSTRUCTORS = ("__new__", "__init__")
_UNBOUND = (types.FunctionType, staticmethod)


class Name(str):
    """In a key, it comes before the parts of whatever has this name."""


class Fingerprint(NamedTuple):
    parts: tuple[Any, ...]
    # Those whose ids are among the parts, which therefore mean nothing once one of these has died.
    objects: list[Any]
    # What hides something that the function may read. The parts then equal no others.
    blind_spot: str | None


class _Used(NamedTuple):
    value: Any
    use: Use


class _Walk:
    """Depth first. Each visitor adds one object's parts, and pushes what that refers to."""

    def __init__(self, roots: list[Any]) -> None:
        self.parts: list[Any] = []
        self.objects: list[Any] = []
        self.blind_spot: str | None = None
        self._stack = roots[::-1]
        # Holds each object, so that its id is not reused during the walk.
        self._seen: dict[int, tuple[int, Any]] = {}
        self._done: dict[Any, int] = {}
        # Those of an instance's class, which run only if some code gets hold of that class.
        self._constructors: list[Any] = []
        self._may_construct = False

    def run(self) -> None:
        stack, parts, seen = self._stack, self.parts, self._seen
        while stack and self.blind_spot is None:
            value = stack.pop()
            kind: Any = type(value)
            if (visit := _visitor(kind)) is None:
                parts += kind, value
            elif visit is _Walk._number or visit is _Walk._used:
                visit(self, value)
            elif earlier := seen.get(id(value)):
                parts.append(earlier[0])
            else:
                seen[id(value)] = len(seen), value
                visit(self, value)
            if not stack and self._may_construct:
                stack += self._constructors
                self._constructors.clear()

    def _is_first(self, *visit: Any) -> bool:
        """A repeat adds which of the earlier visits it is."""
        count = len(self._done)
        self.parts.append(self._done.setdefault(visit, count))
        return len(self._done) > count

    def _follow(self, tag: Any, *more: Any) -> None:
        self.parts += tag, len(more)
        self._stack += more[::-1]

    def _follow_named(self, found: Mapping[str, Any]) -> None:
        self.parts.append(len(found))
        for name, value in found.items():
            self._stack += value, Name(name)

    def _identity(self, value: Any) -> None:
        self.parts.append(id(value))
        self.objects.append(value)

    def _number(self, value: Any) -> None:
        self.parts += type(value), repr(value)  # by which NaN equals itself, and -0.0 differs from 0.0

    def _array(self, value: Any) -> None:
        if value.dtype.hasobject:
            return self._follow(value.shape, *value.flat)
        self.parts += value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()

    def _tensor(self, tensor: Any) -> None:
        try:
            contents = values.as_array("a tensor", tensor)
        except (TypeError, RuntimeError):
            self.blind_spot = "a PyTorch tensor that NumPy cannot read"
        else:
            self._follow(type(tensor), contents, tensor.grad if tensor.is_leaf else None)

    def _proxy(self, _: Any) -> None:
        self.blind_spot = "a weakref.proxy"

    def _structure(self, tree: Any) -> None:
        """The class and the static fields of a pytree's node are code and state too."""
        children = tree.children() if tree.num_nodes > tree.num_leaves + 1 else ()
        self._follow(type(tree), tree.node_data(), *(x for x in children if x.node_data()))

    def _memoized(self, wrapper: Any) -> None:
        """A function of the user's may hand out the same mutable result each time."""
        code = getattr(wrapper.__wrapped__, "__code__", None)
        is_own = code and not is_installed(code) and not is_library(wrapper.__module__)
        self._follow(type(wrapper), wrapper.__wrapped__, *(gc.get_referents(wrapper) if is_own else ()))

    def _function(self, function: types.FunctionType) -> None:
        code, namespace = function.__code__, function.__globals__
        found = dict(zip(code.co_freevars, map(_content, function.__closure__ or ()), strict=True))
        self._identity(code)
        self._follow(types.FunctionType, function.__defaults__, function.__kwdefaults__, vars(function))
        if is_library(namespace.get("__name__")):
            return self._follow_named(found)
        uses = uses_in(code)
        self._may_construct |= uses.asks_for_a_class
        # Packages use these to find their plug-ins, and would otherwise never be cached.
        if not is_installed(code) and (spot := uses.blind_spot(namespace)):
            self.blind_spot = f"{spot} in {function.__qualname__}"
        self._follow_named({x: _Used(value, uses.variables.get(x)) for x, value in found.items()})
        self._follow_named({x: _Used(namespace[x], use) for x, use in uses.globals.items() if x in namespace})
        self._follow_named({x: _Used(_imported(x, namespace), use) for x, use in uses.imports.items()})

    def _module(self, module: types.ModuleType, use: Use = None) -> None:
        self._identity(module)
        namespace = vars(module)
        if not is_library(module.__name__):
            if use is None or not use.keys() <= namespace.keys():
                use = {name: None for name in namespace if not _is_special(name) or name == "__getattr__"}
            self._follow_named({name: _Used(namespace[name], rest) for name, rest in use.items()})
        elif use:
            # Its data, such as os.environ, but not its code.
            names = ["environ" if name == "getenv" else name for name in use]
            found = {name: _Used(namespace.get(name), use.get(name)) for name in names}
            self._follow_named(
                {name: x for name, x in found.items() if not callable(x.value) and x.value is not sys.modules}
            )

    def _class(self, kind: type) -> None:
        self._members(kind)
        self._members(type(kind))
        self._follow(type, *(vars(base).get(name) for base in own_bases(kind) for name in _CONSTRUCTORS))

    def _some_members(self, kind: type, use: dict[str, Use]) -> None:
        self._identity(kind)
        for name, rest in use.items():
            member = next((vars(base)[name] for base in own_bases(kind) if name in vars(base)), MISSING)
            sees_class = hasattr(type(member), "__get__") and not isinstance(member, _UNBOUND)
            is_whole = member is MISSING or name == "__call__" or sees_class
            self._stack += kind if is_whole else _Used(member, rest), Name(name)

    def _members(self, kind: type) -> None:
        self._identity(kind)
        for base in own_bases(kind):
            if self._is_first(base):
                found = {name: x for name, x in vars(base).items() if callable(x) or not _is_special(name)}
                self._constructors += [found.pop(name, None) for name in _CONSTRUCTORS]
                self._follow_named(found)

    def _attributes(self, value: Any) -> None:
        self._members(type(value))
        self._follow_named(state_of(value))

    def _instance(self, value: Any) -> None:
        self._which(value)
        self._attributes(value)

    def _which(self, value: Any) -> None:
        kind: Any = type(value)
        if hides_state(kind):
            self.blind_spot = f"an object of the extension type {kind.__module__}.{kind.__qualname__}"
        # A frozen dataclass is a value, and may be made anew for each run.
        is_frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
        self._identity(kind if is_frozen else value)

    def _used(self, used: _Used) -> None:
        value, use = used
        visit = _visitor(type(value))  # type: ignore[arg-type]
        if use is not None and visit in _IN_PART:
            _IN_PART[visit](self, value, use)
        else:
            self._stack.append(value)

    def _some_attributes(self, value: Any, use: dict[str, Use]) -> None:
        kind: Any = type(value)
        self._which(value)
        state, bases = state_of(value), own_bases(kind)
        for name, rest in (use | {"__getattribute__": None}).items():
            # All of them, since one may call the next through super().
            members = [(base, vars(base)[name]) for base in kind.__mro__ if name in vars(base)]
            if not members and name not in state:
                members = [(x, vars(x)["__getattr__"]) for x in kind.__mro__ if "__getattr__" in vars(x)]
            for base, member in members:
                if base in bases:
                    self._member(value, member, rest)
                elif name not in ("__getattribute__", *state):
                    self._stack.append(value)  # a library's method may read anything
            if name in state:
                self._stack.append(_Used(state[name], rest))
            self._stack.append(Name(name))

    def _member(self, owner: Any, member: Any, use: Use) -> None:
        """What `owner`'s class has under a name that is read."""
        function = member.fget if type(member) is property else member
        if isinstance(function, types.FunctionType) and function.__code__.co_argcount:
            if self._is_first(id(owner), id(function)):
                code = function.__code__
                self._stack += function, _Used(owner, uses_in(code).variables.get(code.co_varnames[0], {}))
            if function is not member:
                self._stack.append(member)
        elif not hasattr(type(member), "__get__"):
            self._stack.append(_Used(member, use))
        elif isinstance(member, staticmethod):
            self._stack.append(member)
        elif not isinstance(member, types.MemberDescriptorType):  # a slot is part of the state
            self._stack += member, type(owner) if isinstance(member, classmethod) else owner

    def _method(self, method: types.MethodType) -> None:
        self.parts.append(types.MethodType)
        if isinstance(method.__func__, types.FunctionType) and not is_library(method.__func__.__module__):
            self._member(method.__self__, method.__func__, None)
        else:
            self._stack += method.__func__, method.__self__


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _imported(name: str, namespace: Mapping[str, Any]) -> types.ModuleType | None:
    """None if that import has not happened, and so no trace has used it."""
    try:
        return sys.modules.get(importlib.util.resolve_name(name, namespace.get("__package__")))
    except ImportError:
        return None


def _by(contents: Callable[[Any], Iterable[Any]]) -> Callable[[_Walk, Any], None]:
    return lambda walk, value: walk._follow(type(value), *contents(value))


def _with_attributes(visit: Callable[[_Walk, Any], None] | None) -> Callable[[_Walk, Any], None]:
    """For a subclass of something that counts by value."""

    def both(walk: _Walk, value: Any) -> None:
        if visit is None:
            walk.parts.append(value)
        else:
            visit(walk, value)
        walk._attributes(value)

    return both


_VISITORS: dict[Any, Callable[[_Walk, Any], None] | None] = {
    _Used: _Walk._used,
    (type(None), int, str, bytes, range, np.dtype): None,
    (float, complex, np.generic): _Walk._number,
    np.ndarray: _Walk._array,
    (jax.Array, jax.core.Tracer, Devices, logging.Logger, threading.Thread): _Walk._identity,
    weakref.ProxyTypes: _Walk._proxy,
    jax.tree_util.PyTreeDef: _Walk._structure,
    types.FunctionType: _Walk._function,
    types.MethodType: _Walk._method,
    types.ModuleType: _Walk._module,
    type: _Walk._class,
    type(functools.cache(int)): _Walk._memoized,
    **{kinds: _by(contents) for kinds, contents in CONTENTS.items()},
}
# For the kinds of which code may read only some names.
_IN_PART: dict[Any, Callable[[_Walk, Any, Any], None]] = {
    _Walk._module: _Walk._module,
    _Walk._class: _Walk._some_members,
    _Walk._instance: _Walk._some_attributes,
}


@functools.lru_cache(1024)
def _visitor(kind: type) -> Callable[[_Walk, Any], None] | None:
    """None for what is a part as it is."""
    for kinds, visit in _VISITORS.items():
        if issubclass(kind, kinds):
            is_extended = own_bases(kind) and visit not in (*_IN_PART, _Walk._identity)
            return _with_attributes(visit) if is_extended else visit
    if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
        return _with_attributes(_Walk._tensor)
    return _Walk._identity if is_opaque(kind) else _Walk._instance


def first_change(old: tuple[Any, ...], new: tuple[Any, ...]) -> str | None:
    """The name nearest to where two fingerprints' parts begin to differ."""
    name = None
    for before, after in zip(old, new, strict=False):
        if type(before) is not type(after) or before != after:
            return name
        name = before if type(before) is Name else name
    return None


def fingerprint(function: Any, *arguments: Any) -> Fingerprint:
    """Of `function`, as something to be called, and of all of each argument."""
    walk = _Walk([_Used(function, CALLED), *arguments])
    walk.run()
    return Fingerprint((object(),) if walk.blind_spot else tuple(walk.parts), walk.objects, walk.blind_spot)
