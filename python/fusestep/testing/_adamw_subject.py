"""Private module: what `check_adamw` knows of AdamW: its scalars, its bounds and its usual mistakes."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..kernels.reference import DType
from ..kernels.tables import Group
from . import _choices
from ._adamw import bounded_step
from ._bounds import Bounded
from ._cases import Cases, StepSubject
from ._floats import wide
from ._trial import Case
from ._wrong_inputs import Guess, wrong_inputs

_NO_CORRECTION = 10**9
CHOICES: dict[str, Sequence[Any]] = {
    "step": _choices.STEPS,
    "lr": _choices.RATES,
    "beta1": _choices.FIRST_BETAS,
    "beta2": _choices.SECOND_BETAS,
    "eps": _choices.EPSILONS,
    "weight_decay": _choices.WEIGHT_DECAYS,
}


class AdamWSubject(StepSubject):
    choices = CHOICES

    def __init__(self, dtype: DType, param_dtype: DType, eps_style: str = "torch") -> None:
        super().__init__(dtype, param_dtype, {"m": "signed", "v": "positive"})
        self.eps_style = eps_style
        self.revealing = {"step": 3, "lr": 0.1, "beta1": 0.8, "beta2": 0.93, "eps": 0.03, "weight_decay": 0.7}
        style = ', eps_style="keras"' * (eps_style == "keras")
        self.bounds_call = f"testing.adamw_bounds(p, g, m, v, **options{style})"

    def keywords(self, scalars: Mapping[str, Any]) -> dict[str, Any]:
        step, lr, beta1, beta2, eps, weight_decay = (scalars[name] for name in CHOICES)
        return {"step": step, "lr": lr, "betas": (beta1, beta2), "eps": eps, "weight_decay": weight_decay}

    def bounds(self, case: Case) -> Sequence[Bounded]:
        step, lr, *rest = (case.scalars[name] for name in CHOICES)
        group = Group(*rest)._replace(keras_eps=self.eps_style == "keras")
        return bounded_step(list(case.arrays.values()), step, lr, group)

    def own_cases(self, cases: Cases) -> Iterator[Case]:
        # Only under a beta this close to 1 does a late step's number still matter.
        yield from (cases.make((33,)).with_scalars(step=t, beta2=0.999999) for t in (1000, 10**5, 10**6))
        yield cases.make((33,), g="tiny", state="zero").with_scalars(eps=0.0)

    def random_scalars(self, rng: np.random.Generator) -> dict[str, Any]:
        lr, gain1, gain2, eps, decay = (10 ** rng.uniform([-7, -3, -5, -12, -4], 0)).tolist()
        return {"lr": lr, "beta1": 1 - gain1, "beta2": 1 - gain2, "eps": eps, "weight_decay": decay}

    def guesses(self, case: Case) -> Iterator[Guess]:
        yield from self._wrong_scalars(case)
        yield from self._wrong_terms(case)
        yield from wrong_inputs(case, pairs=[("beta1", "beta2")])

    def _wrong_scalars(self, case: Case) -> Iterator[Guess]:
        step, lr, beta1, beta2, eps, decay = (case.scalars[name] for name in CHOICES)
        first, second = 1 - beta1**step, 1 - beta2**step
        root, changed = math.sqrt(second), case.with_scalars

        def scaled_update(factor: float, **scalars: float) -> Case:
            return changed(lr=lr * factor, weight_decay=decay / factor, **scalars)

        yield "the bias correction is missing", changed(step=_NO_CORRECTION)
        yield "the bias correction of m is missing", scaled_update(first)
        uncorrected_eps = eps if self.eps_style == "keras" else eps / root
        yield "the bias correction of v is missing", scaled_update(1 / root, eps=uncorrected_eps)
        yield (
            "the bias correction of v is applied outside the square root",
            scaled_update(root, eps=eps * root),
        )
        yield "the update has the wrong sign", scaled_update(-1)
        yield "weight decay is applied after the update, not before it", scaled_update(1 - lr * decay)
        for factor in (1 / first, root / first):
            yield (
                "weight decay uses the bias-corrected step size, not lr",
                changed(weight_decay=decay * factor),
            )

    def _wrong_terms(self, case: Case) -> Iterator[Guess]:
        step, _, _, beta2, eps, _ = (case.scalars[name] for name in CHOICES)
        g, v, second = wide(case.arrays["g"]), wide(case.arrays["v"]), 1 - beta2**step
        other, side = ("torch", "after") if self.eps_style == "keras" else ("keras", "before")
        yield (
            f"eps is added {side} the bias correction of v. If that is meant, pass eps_style={other!r}",
            dataclasses.replace(case, subject=AdamWSubject(self.dtype, self.param_dtype, other)),
        )
        without_eps, new_v = case.with_scalars(eps=0.0), beta2 * v + (1 - beta2) * g * g
        for inside in (eps, eps * second):
            yield "eps is inside the square root", without_eps.with_arrays(v=v + inside / beta2)
        for floor in (eps**2, eps**2 * second):
            raised = without_eps.with_arrays(v=v + np.maximum(floor - new_v, 0) / beta2)
            yield (
                "eps is a floor under the square root, as in max(sqrt(v), eps), and is not added to it",
                raised,
            )
