"""Private module: works out the likely mistake behind a step's shrunk failure.

A mistake in the formula is named only if the reference, once it makes that mistake, gives the kernel's
results for thousands of elements: ordinary ones, tiny ones and large ones, at two step numbers.
"""

from collections.abc import Iterator

import numpy as np

from ..kernels.reference import round_to
from ._bounds import Bounded, gamma
from ._cases import Cases, StepSubject
from ._compare import out_of_bounds
from ._floats import BF16, F16, F32, WIDE, limits, wide
from ._layouts import DENSE
from ._report import are, listed
from ._trial import Arrays, Case, Failure, Function, Property, results_on, run

# This length leaves a tail after blocks of any power of two up to 1,024.
_PROBE_LENGTH = 1027


def _other_probes(probe: Case) -> Iterator[Case]:
    """Two formulas that agree on ordinary values may differ where one of them has a floor or a cap."""
    kinds = probe.subject.state
    for size in (2.0**-8, 2.0**8):
        scaled = {
            x: wide(probe.arrays[x]) * size ** (1 + (kinds.get(x) == "positive")) for x in ("g", *kinds)
        }
        yield probe.with_arrays(**scaled)
    yield probe.with_scalars(step=probe.scalars["step"] + 4)


@np.errstate(all="ignore")
def _formula(update: Function, subject: StepSubject, probe: Failure) -> str | None:
    cases = [probe.case, *_other_probes(probe.case)]
    if not (others := results_on(update, cases[1:])):
        return None
    results = [probe.after, *others]

    def explains(guess: Case, after: Arrays, judged: list[str]) -> bool:
        for name, (value, error) in guess.expected().items():
            # The kernel may round elsewhere than the changed input was rounded.
            slack = gamma(4, subject.dtype) * abs(wide(guess.arrays[name]))
            # An infinite bound fits any result, and so explains none.
            if name in judged and (
                np.isinf(error).mean() > 0.75
                or out_of_bounds(after[name], Bounded(value, error + slack)).any()
            ):
                return False
        return True

    # A mistake may reach the states and not the weight's own terms. Then it is named with what it explains.
    states = [name for name in probe.wrong if name != "p"]
    partly = f", which explains {listed(states or ['p'])} but not all the results"
    attempts = [(list(probe.expected), ""), (states, partly)] if states else [(["p"], "")]
    guesses = list(zip(*map(subject.guesses, cases), strict=True))
    for judged, caveat in attempts:
        for each in guesses:
            if all(explains(guess, after, judged) for (_, guess), after in zip(each, results, strict=True)):
                return f"{each[0][0]}{caveat}"
    return None


@np.errstate(all="ignore")
def _rounding(probe: Failure) -> str | None:
    """Describes a 16-bit weight that is nearly right."""
    dtype = probe.after["p"].dtype
    if probe.name != "p" or dtype in WIDE:
        return None
    got, (value, _) = wide(probe.after["p"]), probe.expected["p"]
    spacing = float(limits(dtype).eps) * np.maximum(abs(value), abs(wide(probe.case.arrays["p"])))
    if (abs(got - value) > 2 * spacing).any():
        return None
    wrong = probe.wrong["p"]
    if (abs(got) < abs(wide(round_to(value, dtype))))[wrong].all():
        return f"p is cut off to {dtype}, and not rounded to the nearest"
    return (
        f"p is not rounded once to the nearest {dtype}: the arithmetic has 16 bits too, or rounds at random"
    )


@np.errstate(all="ignore")
def _precision(probe: Failure) -> str | None:
    x = probe.after[probe.name]
    if x.dtype not in WIDE:
        return None
    # The dtype with the fewest digits comes first, since the wider ones hold its values too.
    for dtype in (BF16, F16) if x.dtype == F32 else (BF16, F16, F32):
        if x.any() and np.array_equal(x.astype(dtype).astype(x.dtype), x):
            return f"{probe.name} is computed or stored in {dtype}"
    return None


def _not_in_place(probe: Failure) -> str | None:
    if names := [name for name in ("p", *probe.case.subject.state) if probe.untouched(name).all()]:
        return f"{are(names)} not updated in place by the time that update returns; its result is ignored"
    return None


def _gradient(probe: Failure) -> str:
    if _not_in_place(probe):
        return f"the arrays are taken in another order than {', '.join(probe.case.arrays)}"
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
        words = f"the alignment of {listed(list(needed))} is assumed"
    elif failure.raised:
        words = f"such strides in {listed(strided)} are not supported"
    elif failure.wrong and failure.name in strided and failure.untouched(failure.name).all():
        words = f"a contiguous copy of {failure.name} is updated, as from reshape or ravel"
    else:
        words = f"the strides of {listed(strided)} are ignored; contiguous arrays pass"
    if any(min(x.steps) < 0 or x.misalignment % failure.case.subject.dtype.itemsize for x in needed.values()):
        option = '"strided"'
    else:
        option = '"contiguous"' if strided else "[Layout()]"
    return f"{words}. If that is meant, pass layouts={option}"


def _special_values(failure: Failure) -> str | None:
    case, by_rate = failure.case, "something divides by lr, which may be 0"
    if failure.raised:
        return by_rate if case.scalars["lr"] == 0 else None
    if not np.isfinite(wide(case.arrays["g"])).all():
        return "a non-finite gradient is hidden, or affects others. If that is meant, pass finite=True"
    if case.arrays["g"][failure.index] == 0 and failure.untouched(failure.name)[failure.index]:
        return "a zero gradient is skipped, but the state and the weight decay still act there"
    is_idle = not any(x[failure.index] for name, x in case.arrays.items() if name != "p")
    if is_idle and failure.name == "p" and np.isfinite(wide(failure.after["p"])[failure.index]):
        return (
            "an idle weight, whose gradient and state are zero, moves, as when the sign of zero is not zero"
        )
    if np.isfinite(failure.after[failure.name][failure.index]):
        return None
    if case.scalars["lr"] == 0:
        return by_rate
    for name in (name for name, kind in case.subject.state.items() if kind == "positive"):
        if 0 < failure.expected[name].value[failure.index] < limits(case.subject.dtype).smallest_normal:
            return f"the root of a subnormal {name} is not finite, as from fast-math's reciprocal root"
    if case.arrays["g"][failure.index] == 0:
        return "a zero gradient gives 0/0; eps is lost, or something else divides by g or by a state"
    return None


def _first_step(update: Function, cases: Cases) -> str | None:
    """For a kernel that is right at a later step."""
    probe = run(update, cases.make((_PROBE_LENGTH,)).with_scalars(step=1))
    if probe and probe.broken is Property.VALUES:
        return "the rule treats step 1 apart from later steps, and the kernel's first step differs from it"
    return None


def likely_mistake(update: Function, subject: StepSubject, failure: Failure) -> str | None:
    if words := _layout(failure):
        return words
    if failure.broken is Property.GUARDS:
        if failure.overrun_byte < 0:
            return "the loop starts before the first element"
        return "the loop runs past the end, as when the last vector or block is not masked"
    cases = Cases(subject, seed=0)
    if failure.broken is Property.GRADIENT:
        return _gradient(run(update, cases.make((_PROBE_LENGTH,))) or failure)
    for probe in (run(update, cases.make(shape)) for shape in [(_PROBE_LENGTH,), (5, 7)]):
        if probe and probe.broken is Property.VALUES:
            skipped = None if _rounding(probe) else _skipped(probe)
            return (
                _not_in_place(probe)
                or skipped
                or _formula(update, subject, probe)
                or _precision(probe)
                or _rounding(probe)
            )
    if failure.wrong and failure.case.scalars["step"] == 1 and (words := _first_step(update, cases)):
        return words
    # What the probes miss is confined to some values or some sizes.
    by_size = failure.wrong and failure.case.shape != (1,)
    return _special_values(failure) or (_skipped(failure) if by_size else None)
