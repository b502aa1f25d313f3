"""Private module: works out the likely mistake behind a shrunk failure.

A wrong formula is the right one on other input: coupled decay, say, is no decay and the gradient g + wd*p.
So a mistake is named if the reference, on the input so changed, gives the kernel's results for a thousand
random elements.
"""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from ..kernels.reference import round_to
from ._cases import OUTPUTS, USUAL, Case, Cases
from ._compare import out_of_bounds
from ._floats import BF16, F16, F32, NARROW, limits, wide
from ._layouts import DENSE
from ._trial import Failure, Property, Update, run

# This length leaves a tail after blocks of any power of two up to 1,024.
_PROBE_LENGTH = 1027
_NO_CORRECTION = 10**9


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _are(names: list[str]) -> str:
    return f"{_listed(names)} {'are' if names[1:] else 'is'}"


def _wrong_scalars(case: Case) -> Iterator[tuple[str, Case]]:
    step, lr, beta1, beta2, eps, decay = (case.scalars[name] for name in USUAL)
    first, second = 1 - beta1**step, 1 - beta2**step
    root, changed = math.sqrt(second), case.with_scalars

    def scaled_update(factor: float, **scalars: float) -> Case:
        return changed(lr=lr * factor, weight_decay=decay / factor, **scalars)

    yield "the step number is one too high; `step` already counts this step, from 1", changed(step=step + 1)
    yield "the step number is one too low; `step` counts from 1 and is used as it is", changed(step=step - 1)
    yield "the bias correction is missing", changed(step=_NO_CORRECTION)
    yield "the bias correction of m is missing", scaled_update(first)
    uncorrected_eps = eps if case.eps_style == "keras" else eps / root
    yield "the bias correction of v is missing", scaled_update(1 / root, eps=uncorrected_eps)
    yield "the bias correction of v is applied outside the square root", scaled_update(root, eps=eps * root)
    yield "the update has the wrong sign", scaled_update(-1)
    yield "eps is left out", changed(eps=0.0)
    yield "weight decay is left out", changed(weight_decay=0.0)
    yield "weight decay has the wrong sign", changed(weight_decay=-decay)
    yield "weight decay is not multiplied by lr", changed(weight_decay=decay / lr)
    yield "weight decay is applied after the update, not before it", scaled_update(1 - lr * decay)
    for factor in (1 / first, root / first):
        yield "weight decay uses the bias-corrected step size, not lr", changed(weight_decay=decay * factor)
    yield "the betas are swapped", changed(beta1=beta2, beta2=beta1)
    for name in ("beta1", "beta2"):
        yield f"{name} and 1 - {name} are swapped", changed(**{name: 1 - case.scalars[name]})
    for names in (*([name] for name in USUAL), ["beta1", "beta2"], list(USUAL)):
        fixed = _listed([f"{name}={USUAL[name]}" for name in names])
        words = f"the arguments are ignored in favour of {fixed}, hard-coded or kept from the first call"
        yield words, changed(**{name: USUAL[name] for name in names})
    for dtype in NARROW:
        for names in (["beta1"], ["beta2"], ["beta1", "beta2"], ["lr"]):
            rounded = {name: float(round_to(wide(case.scalars[name]), dtype)) for name in names}
            yield f"{_are(names)} rounded to {dtype}", changed(**rounded)


def _wrong_terms(case: Case) -> Iterator[tuple[str, Case]]:
    step, _, _, beta2, eps, decay = (case.scalars[name] for name in USUAL)
    p, g, v = (wide(case.arrays[name]) for name in "pgv")
    other, side = ("torch", "after") if case.eps_style == "keras" else ("keras", "before")
    yield (
        f"eps is added {side} the bias correction of v. If that is meant, pass eps_style={other!r}",
        dataclasses.replace(case, eps_style=other),
    )
    for inside in (eps, eps * (1 - beta2**step)):
        yield "eps is inside the square root", case.with_arrays(v=v + inside / beta2).with_scalars(eps=0.0)
    coupled = case.with_arrays(g=g + decay * p).with_scalars(weight_decay=0.0)
    yield "weight decay is coupled: it is added to the gradient, as in Adam with an L2 penalty", coupled
    for names in (["m"], ["v"], ["m", "v"]):
        zeros = dict.fromkeys(names, np.zeros(case.shape))
        yield f"the old {_are(names)} not read", case.with_arrays(**zeros)
    for dtype in NARROW:
        yield f"the gradient is rounded to {dtype}", case.with_arrays(g=round_to(g, dtype))


def _formula(probe: Failure) -> str | None:
    # A mistake may reach the moments and not the corrections, so wrong moments are judged by themselves.
    judged = probe.wrong.keys() - {"p"} or {"p"}
    for words, case in (*_wrong_scalars(probe.case), *_wrong_terms(probe.case)):
        expected = case.expected()
        if not any(out_of_bounds(probe.after[name], expected[name]).any() for name in judged):
            return words
    return None


@np.errstate(all="ignore")
def _precision(probe: Failure) -> str | None:
    x = probe.after[probe.name]
    # The dtype with the fewest digits comes first, since the wider ones hold its values too.
    for dtype in (BF16, F16) if x.dtype == F32 else (BF16, F16, F32):
        if x.any() and np.array_equal(x.astype(dtype).astype(x.dtype), x):
            return f"{probe.name} is computed or stored in {dtype}"
    return None


def _not_in_place(probe: Failure) -> str | None:
    if names := [name for name in OUTPUTS if probe.untouched(name).all()]:
        return f"{_are(names)} not updated in place by the time that update returns; its result is ignored"
    return None


def _gradient(probe: Failure) -> str:
    if _not_in_place(probe):
        return "the arrays are taken in another order than p, g, m, v"
    return "g is used as scratch space" if probe.after["g"].any() else "g is cleared after the step"


def _skipped(failure: Failure) -> str | None:
    """Describes a failure whose wrong elements were all left unwritten."""
    wrong, shape = failure.wrong[failure.name], failure.case.shape
    if (wrong & ~failure.untouched(failure.name)).any():
        return None
    done = int(np.argmax(wrong))
    if not wrong.flat[done:].all():
        return "some elements are skipped"
    if done == 0:
        return f"{failure.name} is left as it was, for this shape or these values"
    if len(shape) > 1 and done == wrong[0].size:
        return "only the first row is updated"
    if len(shape) > 1 and done == shape[0]:
        return "the length of the first axis is taken for the number of elements"
    return f"the tail is skipped: of {wrong.size} elements, only the first {done} are updated"


def _layout(failure: Failure) -> str | None:
    """Blames any layout that is not dense, since the shrinker left only those that the failure needs."""
    needed = {name: layout for name, layout in failure.case.layouts.items() if layout != DENSE}
    if not needed:
        return None
    strided = [name for name, layout in needed.items() if layout._replace(misalignment=0) != DENSE]
    if not strided:
        words = f"the alignment of {_listed(list(needed))} is assumed"
    elif failure.raised:
        words = f"such strides in {_listed(strided)} are not supported"
    elif failure.wrong and failure.name in strided and failure.untouched(failure.name).all():
        words = f"a contiguous copy of {failure.name} is updated, as from reshape or ravel"
    else:
        words = f"the strides of {_listed(strided)} are ignored; contiguous arrays pass"
    if any(min(x.steps) < 0 or x.misalignment % failure.case.dtype.itemsize for x in needed.values()):
        option = '"strided"'
    else:
        option = '"contiguous"' if strided else "[Layout()]"
    return f"{words}. If that is meant, pass layouts={option}"


def _special_values(failure: Failure) -> str | None:
    case, by_rate = failure.case, "something divides by lr, which may be 0"
    if failure.raised:
        return by_rate if case.scalars["lr"] == 0 else None
    if not np.isfinite(case.arrays["g"]).all():
        return "a non-finite gradient is hidden, or affects others. If that is meant, pass finite=True"
    if case.arrays["g"][failure.index] == 0 and failure.untouched(failure.name)[failure.index]:
        return "a zero gradient is skipped, but the moments and the weight decay still act there"
    if np.isfinite(failure.after[failure.name][failure.index]):
        return None
    if case.scalars["lr"] == 0:
        return by_rate
    if 0 < failure.expected["v"].value[failure.index] < limits(case.dtype).smallest_normal:
        return "the root of a subnormal v is not finite, as from the reciprocal root that fast-math uses"
    if case.arrays["g"][failure.index] == 0:
        return "a zero gradient gives 0/0; eps is lost, or something else divides by g, m or v"
    return None


def likely_mistake(update: Update, failure: Failure) -> str | None:
    if words := _layout(failure):
        return words
    if failure.broken is Property.GUARDS:
        if failure.overrun_byte < 0:
            return "the loop starts before the first element"
        return "the loop runs past the end, as when the last vector or block is not masked"
    cases = Cases(failure.case.dtype, failure.case.eps_style, seed=0)
    if failure.broken is Property.GRADIENT:
        return _gradient(run(update, cases.make((_PROBE_LENGTH,))) or failure)
    for shape in [(_PROBE_LENGTH,), (5, 7)]:
        probe = run(update, cases.make(shape))
        if probe and probe.broken is Property.VALUES:
            return _not_in_place(probe) or _skipped(probe) or _formula(probe) or _precision(probe)
    # What the probes miss is confined to some values or some sizes.
    by_size = failure.wrong and failure.case.shape != (1,)
    return _special_values(failure) or (_skipped(failure) if by_size else None)
