"""Private module: the mistakes that a kernel of any rule can make in its formula.

A wrong formula is the right one on other input: coupled decay, say, is no decay and the gradient g + wd*p.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from ..kernels.reference import round_to
from ._floats import NARROW, wide
from ._report import are, listed
from ._trial import Case

# A mistake in words, and the input on which the reference makes it.
Guess = tuple[str, Case]


def _wrong_scalars(case: Case, pairs: Sequence[tuple[str, str]]) -> Iterator[Guess]:
    scalars, changed, usual = case.scalars, case.with_scalars, case.subject.usual_scalars()
    step, hyper = scalars["step"], [name for name in scalars if name not in ("step", "lr")]
    yield "the step number is one too high; `step` already counts this step, from 1", changed(step=step + 1)
    yield "the step number is one too low; `step` counts from 1 and is used as it is", changed(step=step - 1)
    for name in hyper:
        words = "weight decay" if name == "weight_decay" else name
        yield f"{words} is left out", changed(**{name: 0.0})
        yield f"{name} and 1 - {name} are swapped", changed(**{name: 1 - scalars[name]})
    for a, b in pairs:
        words = "the betas" if a.startswith("beta") else f"{a} and {b}"
        yield f"{words} are swapped", changed(**{a: scalars[b], b: scalars[a]})
        yield f"{a} is used in place of {b}", changed(**{b: scalars[a]})
        yield f"{b} is used in place of {a}", changed(**{a: scalars[b]})
    for names in (*([name] for name in usual), *map(list, pairs), list(usual)):
        fixed = listed([f"{name}={usual[name]}" for name in names])
        words = f"the arguments are ignored in favour of {fixed}, hard-coded or kept from the first call"
        yield words, changed(**{name: usual[name] for name in names})
    for dtype in NARROW:
        for names in (*([name] for name in hyper), *map(list, pairs), ["lr"]):
            rounded = {name: float(round_to(wide(scalars[name]), dtype)) for name in names}
            yield f"{are(names)} rounded to {dtype}", changed(**rounded)


def wrong_inputs(case: Case, pairs: Sequence[tuple[str, str]]) -> Iterator[Guess]:
    """`pairs` name the scalars that are easily confused, as the betas are."""
    yield from _wrong_scalars(case, pairs)
    p, g, state = wide(case.arrays["p"]), wide(case.arrays["g"]), list(case.subject.state)
    if "weight_decay" in case.scalars:
        decay, lr = case.scalars["weight_decay"], case.scalars["lr"]
        without = case.with_scalars(weight_decay=0.0)
        yield "weight decay has the wrong sign", case.with_scalars(weight_decay=-decay)
        yield "weight decay is not multiplied by lr", case.with_scalars(weight_decay=decay / lr)
        words = "weight decay is coupled: it is added to the gradient, as in Adam with an L2 penalty"
        # The reference takes this gradient unrounded.
        yield words, dataclasses.replace(without, arrays=case.arrays | {"g": g + decay * p})
        words = "weight decay is decoupled: it shrinks the weight, and is not added to the gradient"
        yield words, without.with_arrays(p=p * (1 - lr * decay))
    for names in (*([name] for name in state), *[state] * (len(state) > 1)):
        yield f"the old {are(names)} not read", case.with_arrays(**dict.fromkeys(names, np.zeros(case.shape)))
    yield "the gradient has the wrong sign", case.with_arrays(g=-g)
    for dtype in NARROW:
        yield f"the gradient is rounded to {dtype}", case.with_arrays(g=round_to(g, dtype))
