"""Private module: the class of an update rule, which turns hyper-parameters into the groups of a step."""

import contextlib
import functools
import inspect
import math
import operator
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._engine import options as _options
from ..kernels.rules import Slots
from ..kernels.tables import AnyGroup, TracedGroup
from ..kernels.tracing.traces import Form, Trace, Tracer, split_numbers

# The default of a hyper-parameter that must be given.
REQUIRED = inspect.Parameter.empty


def _is_number(value: Any) -> bool:
    return type(value) in (float, int)


def split_hyper(hyper: Mapping[str, Any]) -> tuple[Form, list[Any]]:
    return split_numbers(hyper, _is_number)


def _plain(name: str, value: Any, default: Any) -> Any:
    """A hyper-parameter as Python's numbers and tuples, checked against the kind of its default."""
    if isinstance(default, bool):
        return _options.flag(name, value)
    value = _options.unwrap(value)
    is_sequence = isinstance(value, tuple | list) or getattr(value, "ndim", None) == 1
    if isinstance(default, tuple | list):
        if not is_sequence or len(value) != len(default):
            raise ValueError(
                f"{name} must be {'two' if len(default) == 2 else len(default)} numbers, not {value!r}"
            )
        return tuple(_plain(f"{name}[{i}]", x, like) for i, (x, like) in enumerate(zip(value, default)))  # noqa: B905
    if not _is_number(_options.unwrap(default)):
        if is_sequence:
            return tuple(_plain(f"{name}[{i}]", x, None) for i, x in enumerate(value))
        if value is None or isinstance(value, bool | str):
            return value
    if math.isnan(number := _options.real(name, value)):
        raise ValueError(f"{name} must not be NaN")
    return value if type(value) is int else number


class Rule:
    """An update rule, as `define` makes it. Give it to `fusestep.Optimizer` or `fusestep.update`.

    Calling a rule runs its function on copies of NumPy arrays, and returns the new weight and state. On
    float64 arrays that is the reference for every kernel of the rule.
    """

    __module__ = "fusestep.rules"
    __name__: str
    __qualname__: str

    def __init__(self, _function: Callable[..., Any], slots: Slots) -> None:
        function = _function  # the underscore keeps this constructor out of the public interface
        functools.update_wrapper(self, function, updated=())
        self._function, self._slots = function, slots
        keywords = list(inspect.signature(function).parameters.values())[2 + len(slots) :]
        self._unused = {"step", "lr"} - {keyword.name for keyword in keywords}
        self._defaults = {each.name: each.default for each in keywords if each.name not in ("step", "lr")}
        self._tracer = Tracer(self.__name__, self._call, inspect.unwrap(function).__code__, slots)
        self._outside_when_checked: list[Any] | None = None

    @property
    def _stored_name(self) -> str:
        """What a checkpoint calls the rule. A module's name is left out, as a script's is not stable."""
        return self.__name__

    def _call(self, *arrays: Any, **keywords: Any) -> Any:
        return self._function(*arrays, **{key: x for key, x in keywords.items() if key not in self._unused})

    def __call__(self, p: Any, g: Any, *state: Any, **keywords: Any) -> Any:
        """The new `p` and states. A needless state may be None, or be left off the end."""
        state += (None,) * (len(self._slots) - len(state))
        return self._call(
            *(np.zeros_like(p) if x is None else np.array(x) for x in (p, g, *state)), **keywords
        )

    def _outside(self) -> list[Any]:
        """The globals and the variables of a closure that the function names."""
        function = inspect.unwrap(self._function)
        named = list(map(function.__globals__.get, function.__code__.co_names))
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # the variable has no value yet
                named.append(cell.cell_contents)
        return named

    def _check_unchanged(self, *, thoroughly: bool) -> None:
        """Tracing outlasts a small step, so a step traces only after one of `_outside` was assigned."""
        outside, before = self._outside(), self._outside_when_checked
        if thoroughly or before is None or list(map(id, outside)) != list(map(id, before)):
            self._tracer.check_unchanged()
            self._outside_when_checked = outside

    def _check_names(self, given: Mapping[str, Any]) -> None:
        if unknown := [name for name in given if name not in self._defaults]:
            known = ", ".join(self._defaults) or "none"
            raise TypeError(f"the rule {self.__name__} has no hyper-parameter {unknown[0]!r}; it has {known}")
        if missing := [name for name, x in self._defaults.items() if x is REQUIRED and name not in given]:
            raise TypeError(f"the rule {self.__name__} needs the hyper-parameter {missing[0]!r}")

    def _hyper(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """All the hyper-parameters, checked and in the function's order."""
        self._check_names(given)
        return {name: _plain(name, given.get(name, x), x) for name, x in self._defaults.items()}

    def _takes_one_number(self, name: str) -> bool:
        """Such a hyper-parameter may also be given for each tensor."""
        return _is_number(self._defaults[name])

    def _number_check(self, name: str) -> Callable[[str, Any], Any]:
        return _options.real

    def _trace(self, hyper: Mapping[str, Any]) -> tuple[Trace, tuple[float, ...]]:
        """The trace for a result of `_hyper`, and the numbers that its program takes."""
        form, numbers = split_hyper(hyper)
        values = tuple(map(float, numbers))
        return self._tracer.trace(form, values), values

    def _group(self, given: Mapping[str, Any]) -> AnyGroup:
        trace, values = self._trace(self._hyper(given))
        return TracedGroup(trace.program, values)

    def __reduce__(self) -> Any:
        """A decorated function is pickled by its name, which now belongs to the rule."""
        try:
            if operator.attrgetter(self.__qualname__)(sys.modules[self.__module__]) is self:
                return self.__qualname__
        except (AttributeError, KeyError):
            pass
        return Rule, (self._function, self._slots)

    def __deepcopy__(self, memo: object) -> "Rule":
        return self

    def __repr__(self) -> str:
        return f"<fusestep.rules.Rule {self.__name__}>"


def checked_rule(rule: object, *, at_each_step: bool = False) -> Rule:
    if not isinstance(rule, Rule):
        raise TypeError(
            f"rule must be one of fusestep.rules, or a function under @fusestep.rules.define, not {rule!r}"
        )
    rule._check_unchanged(thoroughly=not at_each_step)
    return rule
