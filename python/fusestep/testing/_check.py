"""Private module: `check_adamw` and `check_rule`."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .._engine import options as _options
from ..kernels.reference import DType
from ..rules._rule import Rule, checked_rule
from ._adamw import make_group
from ._adamw_subject import AdamWSubject
from ._cases import Cases, StepSubject, chosen_layouts
from ._floats import F32, NARROW, WIDE, float_dtype, float_mode
from ._layouts import Layout
from ._mistakes import likely_mistake
from ._report import CHANGED_MODE, describe
from ._rule_subject import RuleSubject
from ._shrink import shrink, smaller_alike
from ._trial import Function, repeats, require_function, run

_UNREPEATABLE = (
    "state is kept between calls, such as a step count or moments; threads race; "
    "or update returns before its work is done"
)


def _signature(update: Function) -> inspect.Signature | None:
    require_function("update", update)
    if inspect.iscoroutinefunction(update):
        raise TypeError("update must finish before it returns, so it cannot be an `async def`")
    try:
        return inspect.signature(update, follow_wrapped=False)
    except (TypeError, ValueError):
        return None  # A compiled function may have no signature.


def _misfit(signature: inspect.Signature | None, subject: StepSubject) -> TypeError | None:
    keywords = subject.keywords(subject.revealing)
    try:
        if signature:
            signature.bind(*subject.arguments, **keywords)
    except TypeError as error:
        return TypeError(f"update must take ({', '.join([*subject.arguments, '*', *keywords])}): {error}")
    return None


def _dtypes(dtype: DTypeLike, param_dtype: DTypeLike | None) -> tuple[DType, DType]:
    wide = float_dtype("dtype", dtype, WIDE)
    allowed = (*NARROW, F32) if wide == F32 else (wide,)
    return wide, wide if param_dtype is None else float_dtype("param_dtype", param_dtype, allowed)


def _check(
    update: Function, subject: StepSubject, layouts: object, finite: bool, examples: int, seed: int
) -> None:
    __tracebackhide__ = True  # makes pytest point at the caller
    if misfit := _misfit(_signature(update), subject):
        raise misfit
    finite, tried = _options.flag("finite", finite), chosen_layouts(layouts, subject.dtype)
    count, cases = _options.integer("examples", examples, 0, 2**62), Cases(subject, _options.seed(seed))
    mixtures = (cases.random(tried, finite=finite) for _ in range(count))
    mode = float_mode()
    for case in itertools.chain(cases.enumerated(tried, finite=finite), mixtures):
        failure = run(update, case)
        # A changed mode cannot be shrunk to a small case, since it changes the reference's results too.
        if float_mode() != mode:
            raise AssertionError(CHANGED_MODE)
        if failure:
            repeatable = repeats(update, failure)
            failure = shrink(update, failure, smaller_alike)
            mistake = likely_mistake(update, subject, failure) if repeatable else _UNREPEATABLE
            raise AssertionError(describe(failure, mistake, repeatable=repeatable)) from failure.raised


def check_adamw(
    update: Function,
    *,
    dtype: DTypeLike = np.float32,
    param_dtype: DTypeLike | None = None,
    layouts: str | Sequence[Layout] = "strided",
    eps_style: str = "torch",
    finite: bool = False,
    examples: int = 200,
    seed: int = 0,
) -> None:
    """Raises AssertionError unless `update` is a correct AdamW step.

    `update(p, g, m, v, *, step, lr, betas, eps, weight_decay)` must update the NumPy arrays `p`, `m` and `v`
    in place, to within `adamw_bounds`, and write nothing else. `step` counts from 1. A failure is shrunk, and
    the message has the broken property, the element, the likely mistake and a program that reproduces it.

    Args:
        dtype: That of all four arrays and of the kernel's arithmetic, float32 or float64.
        param_dtype: float16 or bfloat16, for `p` and `g` beside float32 moments. `p` is rounded once.
        layouts: "contiguous" is C order, at any whole element's offset from a vector's alignment. "strided"
            adds transposes and gaps, which is all that PyTorch can express. "any" adds negative strides and
            misaligned elements. Or a sequence of `Layout`s. Aligned, contiguous arrays are always tried.
        eps_style: "torch" adds `eps` after the bias correction of `v`, as optax does too; "keras" before it.
        finite: Leaves out infinite and NaN gradients, for a kernel that skips or replaces them.
        examples: How many random cases follow the few hundred that are enumerated.
        seed: Decides the values and the random cases.
    """
    __tracebackhide__ = True
    make_group((0, 0), 0, 0, eps_style)
    _check(update, AdamWSubject(*_dtypes(dtype, param_dtype), eps_style), layouts, finite, examples, seed)


def check_rule(
    update: Function,
    rule: Rule,
    *,
    hyper: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    dtype: DTypeLike = np.float32,
    param_dtype: DTypeLike | None = None,
    layouts: str | Sequence[Layout] = "strided",
    finite: bool = False,
    examples: int = 200,
    seed: int = 0,
) -> None:
    """Raises AssertionError unless `update` is a correct step of `rule`, as `check_adamw` does for AdamW.

    `update(p, g, *state, step, lr, **hyper)` must update `p` and the states in place, to within
    `rule_bounds`. The other keywords are those of `check_adamw`.

    Args:
        hyper: The hyper-parameters to check with, or a list of such dicts. Others keep the rule's defaults,
            and are passed too if `update` takes them. A term that they switch off is not checked.
    """
    __tracebackhide__ = True
    signature, rule, dtypes = _signature(update), checked_rule(rule), _dtypes(dtype, param_dtype)
    settings: list[Any] = (
        list(hyper) if isinstance(hyper, list | tuple) and hyper else [{} if hyper is None else hyper]
    )
    if not all(isinstance(given, Mapping) for given in settings):
        raise TypeError(f"hyper must be a dict or a list of dicts, not {hyper!r}")
    parameters = signature.parameters.values() if signature else []
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
    taken = set(rule._defaults if takes_any else (each.name for each in parameters))
    for given in settings:
        subject = RuleSubject(rule, rule._hyper(given), {*given, *taken}, *dtypes)
        # A kernel that has a place for a state which these hyper-parameters make needless gets None there.
        if misfit := _misfit(signature, subject):
            subject.arguments = ["p", "g", *(slot.name for slot in rule._slots)]
            if _misfit(signature, subject):
                raise misfit
        _check(update, subject, layouts, finite, examples, seed)
