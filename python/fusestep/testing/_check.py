"""Private module: `check_adamw`."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from .._engine import options as _options
from ._adamw import make_group
from ._cases import Cases, chosen_layouts
from ._floats import WIDE, float_dtype, float_mode
from ._layouts import Layout
from ._mistakes import likely_mistake
from ._report import CHANGED_MODE, describe
from ._shrink import shrink
from ._trial import Update, repeats, run

_UNREPEATABLE = (
    "state is kept between calls, such as a step count or moments; threads race; "
    "or update returns before its work is done"
)
_KEYWORDS = ("step", "lr", "betas", "eps", "weight_decay")


def _check_signature(update: Update) -> None:
    if not callable(update):
        raise TypeError(f"update must be a function, not {type(update).__name__}")
    if inspect.iscoroutinefunction(update):
        raise TypeError("update must finish before it returns, so it cannot be an `async def`")
    try:
        signature = inspect.signature(update, follow_wrapped=False)
    except (TypeError, ValueError):
        return  # A compiled function may have no signature.
    try:
        signature.bind(*range(4), **dict.fromkeys(_KEYWORDS))
    except TypeError as error:
        raise TypeError(f"update must take (p, g, m, v, *, {', '.join(_KEYWORDS)}): {error}") from None


def check_adamw(
    update: Update,
    *,
    dtype: DTypeLike = np.float32,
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
        layouts: "contiguous" is C order, at any whole element's offset from a vector's alignment. "strided"
            adds transposes and gaps, which is all that PyTorch can express. "any" adds negative strides and
            misaligned elements. Or a sequence of `Layout`s. Aligned, contiguous arrays are always tried.
        eps_style: "torch" adds `eps` after the bias correction of `v`, as optax does too; "keras" before it.
        finite: Leaves out infinite and NaN gradients, for a kernel that skips or replaces them.
        examples: How many random cases follow the few hundred that are enumerated.
        seed: Decides the values and the random cases.
    """
    __tracebackhide__ = True  # makes pytest point at the caller
    _check_signature(update)
    dtype, finite = float_dtype("dtype", dtype, WIDE), _options.flag("finite", finite)
    make_group((0, 0), 0, 0, eps_style)
    tried = chosen_layouts(layouts, dtype)
    count = _options.integer("examples", examples, 0, 2**62)
    cases = Cases(dtype, eps_style, _options.seed(seed))

    mixtures = (cases.random(tried, finite=finite) for _ in range(count))
    mode = float_mode()
    for case in itertools.chain(cases.enumerated(tried, finite=finite), mixtures):
        failure = run(update, case)
        # A changed mode cannot be shrunk to a small case, since it changes the reference's results too.
        if float_mode() != mode:
            raise AssertionError(CHANGED_MODE)
        if failure:
            repeatable = repeats(update, failure)
            failure = shrink(update, failure)
            mistake = likely_mistake(update, failure) if repeatable else _UNREPEATABLE
            raise AssertionError(describe(failure, mistake, repeatable=repeatable)) from failure.raised
