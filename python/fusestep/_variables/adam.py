"""Private module: AdamWeightDecay."""

import contextlib
import operator
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from .._engine import options as _options
from .._engine.engine import Engine
from .._engine.locks import new_lock
from .._engine.results import StepResult, warn_of_endless_skips
from ..kernels.tables import RESULT, new_records
from . import replicas, schedules
from .gradients import Pair, as_pairs, filter_empty_gradients
from .reads import read_if_variable
from .schedules import Schedule
from .settings import DEFAULT_EPSILON, read_settings
from .slots import Slots, moment_names, new_slots
from .table import Table
from .variable import Variable, check_trainable, distinct, unwrap

_rate_of = operator.attrgetter("_learning_rate")


def _checked_rate(rate: float | Schedule) -> float | Schedule:
    return rate if callable(rate) else _options.non_negative("learning_rate", rate)


class _Repeat(NamedTuple):
    """The last call's variables, which of them had a gradient, and their table."""

    variables: tuple[Any, ...]
    positions: list[int]
    table: Table


class AdamWeightDecay:
    """Keras's Adam with decoupled weight decay, as in transformers 2.9.1, in one fused step.

    Methods may be called from any thread, and an interrupted step has happened wholly or not at all.

    Args:
        learning_rate: A number, or a function of `iterations`.
        epsilon: Joins the root before its bias correction.
        include_in_weight_decay: Regular expressions. A variable whose name has a match is decayed.
        exclude_from_weight_decay: Likewise; of the other variables, those with a match are not decayed.
        clipvalue: Clamps each element, before any clip by norm.
        clipnorm: Limits each gradient's norm. A norm that is not finite skips the step.
        global_clipnorm: Likewise for the norm of all the gradients.
        decay: Divides the rate by `1 + decay * iterations`.
        backend: As in `fusestep.AdamW`.
    """

    # So that `opt.lr = 0` raises, where it would otherwise do nothing.
    __slots__ = (
        "__weakref__",
        "_backend",
        "_engine",
        "_iterations",
        "_learning_rate",
        "_lock",
        "_name",
        "_patterns_checked",
        "_repeat",
        "_result",
        "_settings",
        "_slots",
    )

    def __init__(
        self,
        learning_rate: float | Schedule = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = DEFAULT_EPSILON,
        amsgrad: bool = False,
        weight_decay_rate: float = 0.0,
        include_in_weight_decay: Iterable[str] | None = None,
        exclude_from_weight_decay: Iterable[str] | None = None,
        name: str = "AdamWeightDecay",
        *,
        clipvalue: float | None = None,
        clipnorm: float | None = None,
        global_clipnorm: float | None = None,
        decay: float = 0.0,
        backend: str | None = None,
    ) -> None:
        self._lock = new_lock(self)
        self._backend, self._engine = backend, Engine(backend)
        self._learning_rate = _checked_rate(learning_rate)
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {type(name).__name__}")
        self._name = name
        self._settings = read_settings(
            decay=decay,
            beta_1=beta_1,
            beta_2=beta_2,
            epsilon=epsilon,
            amsgrad=amsgrad,
            weight_decay_rate=weight_decay_rate,
            include_in_weight_decay=include_in_weight_decay,
            exclude_from_weight_decay=exclude_from_weight_decay,
            clipvalue=clipvalue,
            clipnorm=clipnorm,
            global_clipnorm=global_clipnorm,
        )

        strategy, counter = replicas.current.strategy, f"{name}/iterations"
        self._iterations = (
            strategy._new_counter(counter)
            if strategy
            else Variable._over(np.zeros((), np.int64), counter, backend)
        )
        self._slots: dict[int, Slots] = {}
        self._result = new_records(RESULT, 1)
        self._repeat: _Repeat | None = None
        self._patterns_checked = False

    @property
    def learning_rate(self) -> float | Schedule:
        """The rate as it was set: a number, or a function of `iterations`."""
        replicas.watch(self, _rate_of)
        return self._learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float | Schedule) -> None:
        replicas.refuse_in_run("learning_rate cannot be set inside run(); set it before, or use a schedule")
        with self._lock:
            self._learning_rate = _checked_rate(rate)

    @property
    def iterations(self) -> Variable:
        """The number of steps taken, without the skipped ones. All variables share it."""
        return self._iterations

    def _rate_at(self, step: int) -> Any:
        rate = self._learning_rate
        rate = read_if_variable(rate(step)) if callable(rate) else rate
        return self._settings.decayed(_options.non_negative(f"learning_rate({step})", rate), step)

    def _slots_for(self, variables: Sequence[Variable]) -> list[Slots]:
        """Makes those that do not exist yet."""
        unseen = [variable for variable in variables if id(variable) not in self._slots]
        self._slots.update(new_slots(unseen, self._settings.group.amsgrad))
        return [self._slots[id(variable)] for variable in variables]

    def _admit(self, pairs: Sequence[Pair]) -> list[Pair]:
        """The pairs that have a gradient, with their variables unwrapped and checked."""
        variables = distinct(variable for _, variable in pairs)
        active = list(filter_empty_gradients(zip((grad for grad, _ in pairs), variables, strict=True)))
        first = next((slots.variable for slots in self._slots.values()), active[0][1])
        strategy = self._iterations._strategy or first._strategy
        for _, variable in active:
            check_trainable(variable)
            if variable._strategy is not strategy:
                raise ValueError(
                    f"{variable._label} was not made in the same strategy's scope as the optimizer and its "
                    "other variables"
                )
        if not self._patterns_checked:
            names = [variable.name for variable in variables]
            if unmatched := self._settings.selection.unmatched(names):
                warnings.warn(
                    f"no variable matches {' or '.join(unmatched)}; their names include {names[:3]}",
                    stacklevel=3,
                )
            self._patterns_checked = True
        return active

    def _step(self, table: Table, grads: Sequence[Any]) -> StepResult:
        replicas.refuse_in_run("run() can train only variables that were made in the strategy's scope")
        columns, indices = table.with_gradients(grads)
        step = _options.integer("iterations", int(self._iterations), 0, 2**63 - 2)
        table.rows.groups.rates.fill(self._rate_at(step))
        result = self._engine.step(
            columns,
            rows=table.rows,
            result=self._result,
            clipping=self._settings.clipping,
            grad_indices=indices,
        )
        if result.skipped:
            warn_of_endless_skips(self._result, stacklevel=3)
        return result

    def apply_gradients(self, grads_and_vars: Iterable[Pair], name: str | None = None) -> Any:
        """Takes one step with (gradient, variable) pairs, and returns a `StepResult`. `name` is ignored.

        A gradient is an array, `IndexedSlices`, or None, which leaves its variable and moments alone.
        """
        if not isinstance(name, str | None):
            raise TypeError(
                f"name must be a string, not {name!r}; to clip, make the optimizer with global_clipnorm"
            )
        if not (pairs := as_pairs(grads_and_vars)):
            return StepResult(new_records(RESULT, 1))
        grads, variables = zip(*pairs, strict=True)
        positions = [position for position, grad in enumerate(grads) if grad is not None]
        present = [grads[position] for position in positions]
        with self._lock:
            last = self._repeat
            if last and last.positions == positions and _same_objects(last.variables, variables):
                return self._step(last.table, present)
            active = self._admit(pairs)
            if (strategy := active[0][1]._strategy) is not None:
                return strategy._apply_gradients(self, active)
            before = dict(self._slots)
            slots = self._slots_for([variable for _, variable in active])
            table = Table(slots, positions, self._settings, self._iterations)
            try:
                result = self._step(table, present)
            except Exception:  # but not an interrupt, which may come after the step
                self._slots = before
                raise
            self._repeat = _Repeat(variables, positions, table)
            return result

    def get_slot(self, var: Variable, slot_name: str) -> Variable:
        """The variable that holds "m", "v" or, with amsgrad, "vhat" for `var`, once it has had a gradient."""
        if slot_name not in (names := moment_names(self._settings.group.amsgrad)):
            raise KeyError(f"the slots are {names}, not {slot_name!r}")
        with self._lock:
            if (slots := self._slots.get(id(unwrap("var", var)))) is None:
                raise KeyError(f"{var._label} has no slots, since this optimizer has had no gradient for it")
            return slots.by_name[slot_name]

    def _warn_of_left_out(self, listed: Sequence[Variable]) -> None:
        if left_out := self._slots.keys() - map(id, listed):
            names = sorted(self._slots[key].variable.name for key in left_out)
            warnings.warn(f"the checkpoint leaves out these trained variables: {names}", stacklevel=3)

    def save(self, path: str | os.PathLike[str], variables: Iterable[Variable]) -> None:
        """Writes `variables`, their slots and the count. A failure raises OSError and keeps an old file."""
        from . import saving  # keeps safetensors out of `import fusestep`

        listed = distinct(variables)
        with self._lock, _at_rest(listed):
            self._warn_of_left_out(listed)
            saving.save(os.fsdecode(path), listed, self._slots, self._iterations)

    def load(self, path: str | os.PathLike[str], variables: Iterable[Variable]) -> None:
        """Takes up a file from `save`, by position. A damaged or mismatched one changes nothing."""
        from . import saving

        listed = distinct(variables)
        with self._lock, _at_rest(listed):
            self._warn_of_left_out(listed)
            saving.load(
                os.fsdecode(path), listed, self._slots, self._iterations, self._settings.group.amsgrad
            )

    def get_config(self) -> dict[str, Any]:
        """The arguments that would make this optimizer again, in a form that JSON can hold."""
        return {
            "name": self._name,
            "learning_rate": schedules.serialize("learning_rate", self._learning_rate),
            **self._settings.config(),
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Mapping[str, Any] | None = None) -> Self:
        """A new optimizer from `get_config`. `custom_objects` has your own schedules' classes, by name."""
        arguments = dict(config)
        if "learning_rate" in arguments:
            arguments["learning_rate"] = schedules.deserialize(arguments["learning_rate"], custom_objects)
        return cls(**arguments)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a fusestep.AdamWeightDecay is tied to its variables and cannot be pickled or copied; use "
            "get_config() and save()"
        )


def _at_rest(variables: Sequence[Variable]) -> contextlib.AbstractContextManager[Any]:
    replicas.refuse_in_run("a checkpoint cannot be saved or loaded inside run()")
    strategy = next((variable._strategy for variable in variables if variable._strategy), None)
    return strategy._at_rest(variables) if strategy else contextlib.nullcontext()


def _same_objects(these: Sequence[object], those: Sequence[object]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))
