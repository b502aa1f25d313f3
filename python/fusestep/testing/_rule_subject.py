"""Private module: what `check_rule` knows of a rule, all of which comes from the rule's trace."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..kernels.reference import DType
from ..kernels.tracing.traces import with_numbers
from ..rules._rule import Rule, split_hyper
from . import _choices
from ._bounds import Bounded
from ._cases import Cases, StepSubject
from ._rule_bounds import bounded_rule
from ._trial import Case
from ._wrong_inputs import Guess, wrong_inputs


def _labelled_numbers(hyper: Mapping[str, Any]) -> dict[str, Any]:
    """The numbers among hyper-parameters, in order, under labels such as `betas[0]`."""
    numbers: dict[str, Any] = {}
    for name, value in hyper.items():
        if isinstance(value, tuple):
            numbers |= _labelled_numbers({f"{name}[{index}]": part for index, part in enumerate(value)})
        elif type(value) in (float, int):
            numbers[name] = value
    return numbers


class RuleSubject(StepSubject):
    """A rule with one set of hyper-parameters, of which `update` is given those in `passed`."""

    def __init__(
        self, rule: Rule, hyper: Mapping[str, Any], passed: Collection[str], dtype: DType, param_dtype: DType
    ) -> None:
        self._rule, self._passed, self._slots = rule, passed, rule._trace(hyper)[0].program.kept_slots
        super().__init__(dtype, param_dtype, {slot.name: slot.kind for slot in self._slots})
        self._form, self._numbers = split_hyper(hyper)[0], _labelled_numbers(hyper)
        fixed = {label: [x] for label, x in self._numbers.items()}
        self.choices = {"step": _choices.STEPS, "lr": _choices.RATES, **fixed}
        self.revealing = {"step": 3, "lr": 0.1, **self._numbers}
        self.bounds_call = f"testing.rule_bounds(rule, {', '.join(self.arguments)}, **options)"

    def _hyper(self, scalars: Mapping[str, Any]) -> dict[str, Any]:
        return with_numbers(self._form, (scalars[label] for label in self._numbers))

    def keywords(self, scalars: Mapping[str, Any]) -> dict[str, Any]:
        hyper = {name: x for name, x in self._hyper(scalars).items() if name in self._passed}
        return {"step": scalars["step"], "lr": scalars["lr"], **hyper}

    def bounds(self, case: Case) -> Sequence[Bounded]:
        trace, values = self._rule._trace(self._hyper(case.scalars))
        arrays = list(case.arrays.values())
        return bounded_rule(trace.program, values, arrays, case.scalars["step"], case.scalars["lr"])

    def own_cases(self, cases: Cases) -> Iterator[Case]:
        yield cases.make((33,), state="zero").with_scalars(step=1)

    def random_scalars(self, rng: np.random.Generator) -> dict[str, Any]:
        return {"lr": 10 ** rng.uniform(-7, 0)}

    def _is_valid(self, case: Case) -> bool:
        try:
            return self._rule._trace(self._hyper(case.scalars))[0].program.kept_slots == self._slots
        except Exception:  # the rule's function may refuse hyper-parameters in any way
            return False

    def guesses(self, case: Case) -> Iterator[Guess]:
        pairs = [
            (x, f"{x[:-3]}[1]")
            for x in self._numbers
            if x.endswith("[0]") and f"{x[:-3]}[1]" in self._numbers
        ]
        for words, guess in (*wrong_inputs(case, pairs), *self._own_guesses(case)):
            yield words, guess if self._is_valid(guess) else case

    def _own_guesses(self, case: Case) -> Iterator[Guess]:
        changed, new = case.with_scalars, self.expected(case)
        yield "every step is taken as if it were the first", changed(step=1)
        yield "the bias correction, or whatever else depends on step, is missing", changed(step=10**9)
        yield "the update has the wrong sign", changed(lr=-case.scalars["lr"])
        for name in self.state:
            words = f"{name} is updated first, and then used in place of the old {name}"
            yield words, case.with_arrays(**{name: new[name].value})
        for label, x in _labelled_numbers(self._rule._defaults).items():
            if x and label in self._numbers:
                yield f"{label} is ignored in favour of its default, {x}", changed(**{label: x})
