"""Private: a rule's hyper-parameters, which may be traced or scheduled, as the groups of a step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._engine import options as _options
from ..kernels.limits import LEAST_EPS, ROUNDING_SLACK
from ..kernels.tracing.traces import split_numbers, with_numbers
from ..kernels.xla.protocol import Flag, Scalar, XlaGroup, XlaTracedGroup
from ..kernels.xla.ranges import Demand, is_traced
from ..rules._built_in import BuiltInRule
from ..rules._rule import Rule
from . import _scalars
from ._state import ADAMW_LAYOUT, StateLayout

Schedule = Callable[[jax.Array], Any]
# The group of the leaves that decay and that of the others, and the demands on what is traced.
Groups = tuple[tuple[Any, ...], list[Demand]]
# A rule is traced with this in place of a number that is not known yet. It is in every built-in range.
_STAND_IN = 0.5


def _check_precision(eps: Any, decay: Any, arithmetic: np.dtype[Any], eight_bit: bool, name: str) -> None:
    eps, decay = _scalars.known(eps, otherwise=1), _scalars.known(decay, otherwise=0)
    _options.check_precision(eps, decay, float64=arithmetic == np.float64, eight_bit=eight_bit, eps_name=name)


def _beta_in_range(name: str, beta: Any, hidden: Flag = False) -> Demand:
    return Demand(f"{name} must be at least 0 and below 1", beta, (beta >= 0) & (beta < 1), hidden)


def _eps_in_range(eps: Scalar, arithmetic: np.dtype[Any], allows_zero: bool) -> Demand:
    eps, least = jnp.asarray(eps, jax.dtypes.canonicalize_dtype(arithmetic)), LEAST_EPS[arithmetic.name]
    holds = ((eps >= least) & jnp.isfinite(eps)) | (allows_zero & (eps == 0))
    return Demand(f"eps must be finite and at least {least}" + ", or 0" * allows_zero, eps, holds)


@dataclass(frozen=True, eq=False)
class AdamWSettings:
    b1: Scalar
    b2: Scalar
    eps: Scalar
    weight_decay: Scalar | Schedule
    keras_eps: bool = False
    layout: StateLayout = ADAMW_LAYOUT

    def groups(self, rate: Scalar, count: jax.Array, arithmetic: np.dtype[Any], eight_bit: bool) -> Groups:
        decay = self.weight_decay
        if callable(decay):
            decay = _scalars.operand("weight_decay(count)", decay(count), _options.scheduled, arithmetic)
        _check_precision(self.eps, decay, arithmetic, eight_bit, "epsilon" if self.keras_eps else "eps")
        betas = {"beta1": self.b1, "beta2": self.b2}
        demands = [_beta_in_range(name, x, hidden=x == 1) for name, x in betas.items() if is_traced(x)]
        if is_traced(self.eps):
            demands.append(_eps_in_range(self.eps, arithmetic, allows_zero=not eight_bit))
        group = XlaGroup(rate, self.b1, self.b2, self.eps, decay, self.keras_eps)
        return (group, group._replace(weight_decay=0.0)), demands


def _is_open(value: Any) -> bool:
    """Whether a hyper-parameter's value is known only when a step runs."""
    return callable(value) or is_traced(value)


def _in_built_in_range(name: str, x: jax.Array) -> Demand:
    if name == "betas":
        return _beta_in_range(name, x)
    return Demand(f"{name} must be finite and not negative", x, jnp.isfinite(x) & (x >= -ROUNDING_SLACK))


class RuleSettings:
    """The settings of a traced rule. `masked` says that some leaves have no weight decay."""

    def __init__(self, rule: Rule, given: Mapping[str, Any], *, masked: bool) -> None:
        if masked and "weight_decay" not in rule._defaults:
            raise ValueError(f"mask chooses the leaves that decay, but {rule.__name__} has no weight_decay")
        self._rule = rule
        self._variants = [given, {**given, "weight_decay": 0.0}][: 1 + masked]
        slots = {self._traced(variant)[0].kept_slots for variant in self._variants}
        if len(slots) > 1:
            raise ValueError(f"{rule.__name__} keeps other state without weight decay, so it takes no mask")
        self.layout = StateLayout(slots.pop(), rule._stored_name)

    def _traced(self, given: Mapping[str, Any]) -> tuple[Any, list[tuple[str, Any]]]:
        """The program, and each of its values with its hyper-parameter's name."""
        rule = self._rule
        given = {name: tuple(x) if isinstance(x, list) else x for name, x in given.items()}
        for name, value in given.items():
            if isinstance(rule._defaults.get(name), bool):
                _scalars.static(name, value)
        form, open_values = split_numbers(given, _is_open)
        hyper = rule._hyper(with_numbers(form, [_STAND_IN] * len(open_values)))
        trace, _ = rule._trace(hyper)

        def values_of(checked: Any, own: Any) -> list[Any]:
            if isinstance(checked, tuple):
                parts = own if isinstance(own, tuple) else checked
                return [x for pair in zip(checked, parts, strict=True) for x in values_of(*pair)]
            return [own] if _is_open(own) else [float(checked)] if type(checked) in (float, int) else []

        values = [(name, x) for name in hyper for x in values_of(hyper[name], given.get(name))]
        if open_names := [values[k][0] for k in sorted(trace.branched_on()) if _is_open(values[k][1])]:
            raise TypeError(
                f"the rule {rule.__name__} branches on {open_names[0]} in Python, so that must be a number, "
                "and neither traced nor scheduled"
            )
        return trace.program, values

    def groups(self, rate: Scalar, count: jax.Array, arithmetic: np.dtype[Any], eight_bit: bool) -> Groups:
        groups, demands = [], list[Demand]()
        for variant in self._variants:
            form, schedules = split_numbers(variant, callable)
            program, values = self._traced(with_numbers(form, (schedule(count) for schedule in schedules)))
            values = [(name, _scalars.real(name, x, _options.real)) for name, x in values]
            if isinstance(self._rule, BuiltInRule):
                named = dict(values)
                _check_precision(named.get("eps", 1.0), named["weight_decay"], arithmetic, eight_bit, "eps")
                demands += (_in_built_in_range(name, x) for name, x in values if is_traced(x))
            groups.append(XlaTracedGroup(rate, program, tuple(x for _, x in values)))
        return tuple(groups), demands
