"""Private module: what `check_rule` knows of a rule, all of which comes from the rule's trace."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..kernels.reference import DType
from ..kernels.tracing.traces import with_numbers
from ..rules._rule import Rule, split_hyper
from . import _choices
from ._bounds import Bounded
from ._cases import Case, Cases
from ._rule_bounds import bounded_rule
from ._wrong_inputs import Guess, wrong_inputs


def _labels(name: str, value: Any) -> Iterator[str]:
    """Those of the numbers in a hyper-parameter."""
    if isinstance(value, tuple):
        for index, part in enumerate(value):
            yield from _labels(f"{name}[{index}]", part)
    elif type(value) in (float, int):
        yield name


class RuleSubject:
    """A `Subject` for one set of hyper-parameters, of which `update` is given those in `passed`."""

    def __init__(
        self, rule: Rule, hyper: Mapping[str, Any], passed: Collection[str], dtype: DType, param_dtype: DType
    ) -> None:
        self.dtype, self.param_dtype, self._rule, self._passed = dtype, param_dtype, rule, passed
        self._form, numbers = split_hyper(hyper)
        self._numbers = dict(
            zip((x for name in hyper for x in _labels(name, hyper[name])), numbers, strict=True)
        )
        self._slots = rule._trace(hyper)[0].program.kept_slots
        self.state = {slot.name: slot.kind for slot in self._slots}
        self.arguments: tuple[str, ...] = ("p", "g", *self.state)
        self.choices = {
            "step": _choices.STEPS,
            "lr": _choices.RATES,
            **{k: [x] for k, x in self._numbers.items()},
        }
        self.revealing = {"step": 3, "lr": 0.1, **self._numbers}

    def _hyper(self, scalars: Mapping[str, Any]) -> dict[str, Any]:
        return with_numbers(self._form, (scalars[label] for label in self._numbers))

    def keywords(self, scalars: Mapping[str, Any]) -> dict[str, Any]:
        hyper = {name: x for name, x in self._hyper(scalars).items() if name in self._passed}
        return {"step": scalars["step"], "lr": scalars["lr"], **hyper}

    def expected(self, case: Case) -> Sequence[Bounded]:
        trace, values = self._rule._trace(self._hyper(case.scalars))
        arrays = list(case.arrays.values())
        return bounded_rule(trace.program, values, arrays, case.scalars["step"], case.scalars["lr"])

    def bounds_call(self) -> str:
        return f"testing.rule_bounds(rule, {', '.join(['p', 'g', *self.state])}, **options)"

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
        new = dict(zip(self.state, self.expected(case)[1:], strict=True))
        own = [
            ("every step is taken as if it were the first", case.with_scalars(step=1)),
            (
                "the bias correction, or whatever else depends on step, is missing",
                case.with_scalars(step=10**9),
            ),
            ("the update has the wrong sign", case.with_scalars(lr=-case.scalars["lr"])),
            *(
                (
                    f"{name} is updated first, and then used in place of the old {name}",
                    case.with_arrays(**{name: x.value}),
                )
                for name, x in new.items()
            ),
        ]
        defaults = {
            label: x
            for name, default in self._rule._defaults.items()
            for label, x in zip(_labels(name, default), split_hyper({name: default})[1], strict=True)
            if label in self._numbers
        }
        own += (
            (f"{label} is ignored in favour of its default, {x}", case.with_scalars(**{label: x}))
            for label, x in defaults.items()
            if x
        )
        for words, guess in (*wrong_inputs(case, pairs), *own):
            yield words, guess if self._is_valid(guess) else case
