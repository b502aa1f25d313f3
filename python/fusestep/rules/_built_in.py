"""Private module: the rules that come with fusestep."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._engine import options as _options
from ..kernels.tables import AnyGroup, TracedGroup
from ._define import slots_of
from ._rule import Rule


def _betas(name: str, betas: tuple[float, ...]) -> tuple[float, ...]:
    return tuple(_options.beta(f"{name}[{i}]", beta) for i, beta in enumerate(betas))


RANGES: dict[str, Callable[[str, Any], Any]] = {
    "betas": _betas,
    "eps": _options.non_negative,
    "weight_decay": _options.scheduled,
    "momentum": _options.non_negative,
    "dampening": _options.finite,
}


class BuiltInRule(Rule):
    """A rule whose hyper-parameters have known ranges. It is traced at its first use, not at import."""

    @property
    def _stored_name(self) -> str:
        return f"fusestep.rules.{self.__name__}"

    def _check_unchanged(self, *, thoroughly: bool) -> None:
        """These functions read nothing from outside."""

    def _number_check(self, name: str) -> Callable[[str, Any], Any]:
        return RANGES[name]

    def _hyper(self, given: Mapping[str, Any]) -> dict[str, Any]:
        hyper = super()._hyper(given)
        return {name: RANGES[name](name, x) if name in RANGES else x for name, x in hyper.items()}

    def _group(self, given: Mapping[str, Any]) -> AnyGroup:
        if self is not adamw:
            return self._traced_group(given)
        hyper = self._hyper(given)
        base = _options.base_group(hyper["betas"], hyper["eps"], hyper["eps_style"], hyper["amsgrad"])
        return base._replace(weight_decay=hyper["weight_decay"])

    def _traced_group(self, given: Mapping[str, Any]) -> AnyGroup:
        trace, values = self._trace(hyper := self._hyper(given))
        return TracedGroup(trace.program, values, hyper.get("eps", 1.0), hyper["weight_decay"])


def _define(**states: str) -> Callable[[Callable[..., Any]], Rule]:
    def decorate(function: Callable[..., Any]) -> Rule:
        # Pickles name the rule, and must not depend on a private module.
        function.__module__ = "fusestep.rules"
        return BuiltInRule(function, slots_of(states))

    return decorate


Pair = tuple[Any, Any]


def _with_l2(g: Any, p: Any, weight_decay: Any) -> Any:
    """Without a decay an infinite weight must not spoil the state, as 0 * inf would."""
    return np.where(weight_decay == 0, g, g + weight_decay * p)


def _adam(g: Any, m: Any, v: Any, v_max: Any, step: Any, betas: Pair, amsgrad: bool) -> tuple[Any, ...]:
    """The corrected first moment, the root of the corrected second one, and the three new states."""
    m = betas[0] * m + (1 - betas[0]) * g
    v = betas[1] * v + (1 - betas[1]) * g * g
    v_max = np.maximum(v_max, v) if amsgrad else None
    root = np.sqrt(v if v_max is None else v_max) / np.sqrt(1 - betas[1] ** step)
    return m / (1 - betas[0] ** step), root, m, v, v_max


@_define(m="signed", v="positive", v_max="positive")
def adamw(
    p: Any,
    g: Any,
    m: Any,
    v: Any,
    v_max: Any,
    *,
    step: Any,
    lr: Any,
    betas: Pair = (0.9, 0.999),
    eps: Any = 1e-8,
    weight_decay: Any = 0.01,
    amsgrad: bool = False,
    eps_style: str = "torch",
) -> tuple[Any, ...]:
    """Adam with decoupled weight decay. Its steps run the C and CUDA kernels of `fusestep.AdamW`."""
    mean, root, *state = _adam(g, m, v, v_max, step, betas, amsgrad)
    eps = eps / np.sqrt(1 - betas[1] ** step) if eps_style == "keras" else eps
    return p * (1 - lr * weight_decay) - lr * mean / (root + eps), *state


@_define(m="signed", v="positive", v_max="positive")
def adam(
    p: Any,
    g: Any,
    m: Any,
    v: Any,
    v_max: Any,
    *,
    step: Any,
    lr: Any,
    betas: Pair = (0.9, 0.999),
    eps: Any = 1e-8,
    weight_decay: Any = 0.0,
    amsgrad: bool = False,
) -> tuple[Any, ...]:
    """Adam with an L2 penalty, which is added to the clipped gradient, as in `torch.optim.Adam`."""
    mean, root, *state = _adam(_with_l2(g, p, weight_decay), m, v, v_max, step, betas, amsgrad)
    return p - lr * mean / (root + eps), *state


@_define(momentum_buffer="signed")
def sgd(
    p: Any,
    g: Any,
    momentum_buffer: Any,
    *,
    step: Any,
    lr: Any,
    momentum: Any = 0.0,
    dampening: Any = 0.0,
    weight_decay: Any = 0.0,
    nesterov: bool = False,
) -> tuple[Any, ...]:
    """SGD as in `torch.optim.SGD`: the first buffer is the undamped gradient, and `momentum=0` keeps none."""
    if nesterov and (momentum == 0 or dampening != 0):
        raise ValueError("nesterov=True needs a momentum above zero, and no dampening")
    g = _with_l2(g, p, weight_decay)
    if momentum == 0:
        return p - lr * g, None
    buffer = np.where(step == 1, g, momentum * momentum_buffer + (1 - dampening) * g)
    return p - lr * (g + momentum * buffer if nesterov else buffer), buffer


@_define(m="signed")
def lion(p: Any, g: Any, m: Any, *, lr: Any, betas: Pair = (0.9, 0.99), weight_decay: Any = 0.0) -> Pair:
    """Lion, with decoupled weight decay. The sign of zero is zero, as in optax, so idle weights stay."""
    direction = np.sign(betas[0] * m + (1 - betas[0]) * g)
    return p * (1 - lr * weight_decay) - lr * direction, betas[1] * m + (1 - betas[1]) * g


@_define(squares="positive")
def adagrad(p: Any, g: Any, squares: Any, *, lr: Any, eps: Any = 1e-10, weight_decay: Any = 0.0) -> Pair:
    """Adagrad with an L2 penalty, as in `torch.optim.Adagrad`."""
    g = _with_l2(g, p, weight_decay)
    squares = squares + g * g
    return p - lr * g / (np.sqrt(squares) + eps), squares
