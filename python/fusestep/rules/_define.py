"""Private module: `define`, and what it refuses."""

import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..kernels.library import constant
from ..kernels.rules import Slot, SlotKind, Slots
from ._rule import REQUIRED, Rule

_MAX_SLOTS = constant("FS_MAX_SLOTS")
_KINDS = typing.get_args(SlotKind)
# Checkpoints, PyTorch's state and the engine use these names for what every rule has.
_RESERVED_STATE = {
    *("step", "master", "residual", "sum", "rule", "residual_byte", "sum_values", "sum_indices"),
    *("params", "grads", "masters", "cast_out"),
}
# The keywords and attributes that some optimizer has beside a rule's hyper-parameters.
_RESERVED_KEYWORDS = {
    *("clip_value", "clip_tensor_norm", "clip_global_norm", "skip_nonfinite", "known_norm", "norm_group"),
    *("master_bits", "moment_bits", "seed", "residual", "cast_out", "lazy_rows"),
    *("grad_multiplier", "zero_grads", "lr_scale", "backend", "maximize", "differentiable"),
    *("params", "param_names", "grads", "rule", "learning_rate", "mask", "accumulate_steps"),
    *("initial_lr", "foreach", "fused", "capturable"),
    *("steps", "skipped_steps", "moments", "accumulate", "accumulated", "save", "load"),
}
# Stands for a hyper-parameter without a default, while `define` tries the function out.
_ANY_NUMBER = 0.5


def slots_of(states: Mapping[str, Any]) -> Slots:
    if len(states) > _MAX_SLOTS:
        raise ValueError(f"a rule may have at most {_MAX_SLOTS} states, not {len(states)}")
    for name, kind in states.items():
        if not isinstance(kind, str) or kind not in _KINDS:
            raise ValueError(f"the kind of the state {name} must be one of {list(_KINDS)}, not {kind!r}")
        if name in _RESERVED_STATE or name.endswith(("_scales", "_codes", "_8bit")):
            raise ValueError(f"a state cannot be called {name!r}, which the optimizers use; rename it")
    return tuple(Slot(name, kind) for name, kind in states.items())


def _check_signature(function: Callable[..., Any], slots: Slots) -> None:
    if not inspect.isfunction(inspect.unwrap(function)):
        raise TypeError(f"define decorates a Python function, not {type(function).__name__}")
    names, parameters = [slot.name for slot in slots], inspect.signature(function).parameters
    arrays, keywords = (
        list(parameters.values())[: 2 + len(names)],
        list(parameters.values())[2 + len(names) :],
    )
    if (
        len(arrays) < 2 + len(names)
        or [each.name for each in arrays[2:]] != names
        or any(each.kind not in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) for each in arrays)
        or any(each.kind is not each.KEYWORD_ONLY for each in keywords)
    ):
        raise TypeError(
            f"with the states given to define, {function.__name__} must take "
            f"({', '.join(['p', 'g', *names])}, *, step, lr, ...) and name each hyper-parameter, but it "
            f"takes {inspect.signature(function)}"
        )
    if taken := sorted(_RESERVED_KEYWORDS.intersection(each.name for each in keywords)):
        raise ValueError(
            f"a hyper-parameter cannot be called {taken[0]!r}, which the optimizers use; rename it"
        )


def _try_out(rule: Rule) -> None:
    """Traces the rule, and takes a few steps to see whether a positive state turns negative.

    8-bit codes have no sign for such a state, and a checkpoint that holds a negative one is refused.
    """
    stand_ins = {name: _ANY_NUMBER for name, default in rule._defaults.items() if default is REQUIRED}
    trace, values = rule._trace(rule._hyper(stand_ins))
    rule._check_unchanged(thoroughly=True)  # a second trace shows a random number
    samples = np.array([-2.0, -1e-3, 0.0, 1e-3, 2.0])
    p, first, second = (x.ravel() for x in np.meshgrid(samples, samples, samples))
    state = [np.zeros_like(p) for _ in rule._slots]
    for step, g in enumerate((first, second, first), 1):
        p, *state = trace.program.in_float64(p, g, state, step, 1e-3, values)
        for slot, x in zip(rule._slots, state, strict=True):
            if slot.kind == "positive" and x is not None and (x < 0).any():
                reason = f'its state {slot.name} is "positive", but can be negative; declare it "signed"'
                raise ValueError(rule._tracer.refusal(reason))


def define(*misplaced: Any, **states: str) -> Callable[[Callable[..., Any]], Rule]:
    """Makes a decorator that turns a NumPy function of one element into a `Rule`.

    The function takes `p, g, *state` and then, as keywords, `step`, `lr` and its hyper-parameters. It returns
    the new `p` and the new state. It is traced here, and what no loop can do raises TypeError with the line.

    Args:
        states: Up to four arrays that the rule keeps for each parameter, zero at first, each with its kind.
            Under `moment_bits`, "signed" is stored like AdamW's `m` and "positive" like `v`. "exact" is never
            narrowed.
    """
    if misplaced:
        raise TypeError('define takes states by name: write @define(m="signed"), or @define() for no state')
    slots = slots_of(states)

    def decorate(function: Callable[..., Any]) -> Rule:
        _check_signature(function, slots)
        rule = Rule(function, slots)
        _try_out(rule)
        return rule

    return decorate
