"""Private module: AdamWeightDecay."""

import functools
import operator
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from .._engine import options as _options
from .._engine.engine import Engine
from .._engine.locks import new_lock
from .._engine.results import StepResult, warn_of_endless_skips
from ..kernels.tables import RESULT, new_records
from . import jitted, locks, rates, replicas, saving, schedules
from .gradients import Pair, as_pairs, filter_empty_gradients
from .schedules import Schedule
from .settings import DEFAULT_EPSILON, read_settings
from .skips import SkipCounter
from .slots import SlotStore, kernel_operands, moment_names
from .table import VariableTable
from .variable import Variable, check_trainable, distinct, unwrap

_serial_of = operator.attrgetter("_serial")


class _Repeat(NamedTuple):
    """The serial numbers of the last call's variables, which of them had a gradient, and their table."""

    serials: list[int]
    positions: list[int]
    table: VariableTable

    def fits(self, variables: Sequence[Any], positions: list[int]) -> bool:
        try:
            return self.positions == positions and self.serials == list(map(_serial_of, variables))
        except AttributeError:  # one is not a variable, which the caller goes on to say
            return False


class AdamWeightDecay:
    """Keras's Adam with decoupled weight decay, as in transformers 2.9.1, in one fused step.

    Methods may be called from any thread, and an interrupted step has happened wholly or not at all.

    Args:
        learning_rate: A number, a 0-d array that is read at each step, or a function of `iterations`.
        epsilon: Joins the root before its bias correction.
        include_in_weight_decay: Regular expressions. A variable whose name has a match is decayed.
        exclude_from_weight_decay: Regular expressions. Any other variable is decayed unless one matches.
        clipvalue: Clamps each element, before any clip by norm.
        clipnorm: Limits each gradient's norm. A norm that is not finite skips the step.
        global_clipnorm: Limits the joint norm of all the gradients, and skips as `clipnorm` does.
        decay: Divides the rate by `1 + decay * iterations`.
        skip_nonfinite: Skips a step in which any gradient holds an infinity or a NaN.
        lazy_rows: A sparse gradient steps only the rows that it lists. It is not for a strategy's variables.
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
        "_skips",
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
        skip_nonfinite: bool = False,
        lazy_rows: bool = False,
        backend: str | None = None,
    ) -> None:
        self._lock = new_lock(self)
        self._backend, self._engine = backend, Engine(backend)
        self._learning_rate = rates.held_rate(learning_rate)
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
            skip_nonfinite=skip_nonfinite,
            lazy_rows=lazy_rows,
        )

        placement, label = replicas.current.placement, f"{name}/iterations"
        self._iterations: Variable = (
            placement.new_state(label, (), int)
            if placement
            else Variable._over(np.zeros((), np.int64), label, backend)
        )
        self._iterations._is_count = True
        self._slots = SlotStore(self._settings.group.amsgrad)
        self._result = new_records(RESULT, 1)
        self._repeat: _Repeat | None = None
        self._skips: SkipCounter | None = None
        self._patterns_checked = False
        replicas.note_new_state()

    def _schedule(self) -> Schedule | None:
        return self._learning_rate if callable(self._learning_rate) else None

    def _numeric_rate(self) -> float:
        return rates.host_rate(self._learning_rate, 0)

    def _float32_rate(self) -> float:
        return rates.fitting("learning_rate", self._numeric_rate(), np.dtype(np.float32))

    @property
    def learning_rate(self) -> Any:
        """The rate as it was set. Inside `strategy.function`, a number is traced, so as to follow changes."""
        replicas.watch(self, AdamWeightDecay._schedule)
        if (replica := replicas.replica()) is not None and replica.is_kept and self._schedule() is None:
            return replica.operand(self, AdamWeightDecay._numeric_rate)
        return self._learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float | Schedule) -> None:
        replicas.refuse_in_run("learning_rate cannot be set inside run(); set it before, or use a schedule")
        with self._lock:
            self._learning_rate = rates.held_rate(rate)

    @property
    def iterations(self) -> Variable:
        """The number of steps taken, without the skipped ones. All variables share this one count."""
        return self._iterations

    def _admit(self, pairs: Sequence[Pair]) -> list[Variable]:
        """The variables that have a gradient, unwrapped and checked."""
        variables = distinct([variable for _, variable in pairs])
        with_gradients = filter_empty_gradients(zip((grad for grad, _ in pairs), variables, strict=True))
        active = [variable for _, variable in with_gradients]
        placement = self._iterations._placement or (self._slots.trained() or active)[0]._placement
        for variable in active:
            check_trainable(variable)
            if variable._placement is not placement:
                raise ValueError(
                    f"{variable._label} was not made in the same strategy's scope as the optimizer and its "
                    "other variables"
                )
        settings, is_float64 = self._settings, _arithmetic(active) == np.float64
        rate = max(settings.selection.rate_for(variable.name) for variable in active)
        _options.check_precision(
            settings.group.eps, rate, float64=is_float64, eight_bit=False, eps_name="epsilon"
        )
        if not self._patterns_checked:
            names = [variable.name for variable in variables]
            if unmatched := settings.selection.unmatched(names):
                warnings.warn(
                    f"no variable matches {' or '.join(unmatched)}; their names include {names[:3]}",
                    stacklevel=3,
                )
            self._patterns_checked = True
        return active

    def _rate_at(self, step: int) -> float:
        rate: float = self._settings.decayed(rates.host_rate(self._learning_rate, step), step)
        return rate

    def _step_on_host(self, table: VariableTable, grads: Sequence[Any], multiplier: Any) -> StepResult:
        replicas.refuse_in_run("run() can train only variables that were made in the strategy's scope")
        step = _options.integer("iterations", self._iterations._array.item(), 0, 2**63 - 2)
        rate, multiplier = self._rate_at(step), rates.host_multiplier(multiplier)
        return table.step(grads, rate, multiplier)

    def _step_with_new_table(
        self,
        variables: Sequence[Variable],
        positions: list[int],
        pair_count: int,
        grads: Sequence[Any],
        multiplier: Any,
    ) -> tuple[VariableTable, StepResult]:
        unseen, count = self._slots.unseen(variables), self._iterations._array.item()
        try:
            slots = self._slots.get_or_make(variables)
            table = VariableTable(
                variables,
                slots,
                positions,
                pair_count,
                self._settings,
                self._iterations,
                self._engine,
                self._result,
            )
            return table, self._step_on_host(table, grads, multiplier)
        except BaseException:
            # A signal handler can raise anything just after the step, whose moments must then be kept.
            if self._iterations._array.item() == count:
                self._slots.drop(unseen)
            raise

    def _rate_on_replicas(self, replica: replicas.Replica, arithmetic: np.dtype[Any]) -> Any:
        replica.watch(self, AdamWeightDecay._schedule)
        step = self._iterations.value()
        if (schedule := self._schedule()) is not None:
            rate = rates.scheduled_rate(replica, schedule, step, arithmetic)
        else:
            get = AdamWeightDecay._numeric_rate if arithmetic == np.float64 else AdamWeightDecay._float32_rate
            rate = replica.operand(self, get)
        return self._settings.decayed(rate, step)

    def _step_on_replicas(
        self, variables: Sequence[Variable], grads: Sequence[Any], multiplier: Any, sum_gradients: bool
    ) -> Any:
        replica, settings = replicas.require_replica("apply_gradients"), self._settings
        placement, arithmetic = variables[0]._placement, _arithmetic(variables)
        assert placement is not None, "the caller has looked"
        replicas.check_backend("the optimizer", self._backend)
        if settings.group.lazy_rows:
            raise ValueError(
                "lazy_rows=True works only on the host, since a step on replicas moves every row; make the "
                "variables outside the strategy's scope, or leave lazy_rows off"
            )
        for variable in variables:
            replica.check_writable(variable)
        if self._iterations._placement is None:  # the optimizer was made outside the scope
            replica.on_failure(functools.partial(setattr, self, "_skips", None))
            replica.on_failure(placement.adopt(self._iterations))
        if settings.may_skip:
            self._skips = self._skips or SkipCounter(placement)
            replica.after_each_launch(self._skips.after_launch)
        replica.on_failure(functools.partial(self._slots.drop, self._slots.unseen(variables)))
        return replica.step(
            replicas.ReplicaStep(
                grads=grads,
                states=list(map(kernel_operands, variables, self._slots.get_or_make(variables))),
                weight_decays=[settings.selection.rate_for(variable.name) for variable in variables],
                group=settings.group,
                clipping=settings.clipping,
                skip_nonfinite=settings.skip_nonfinite,
                sum_gradients=sum_gradients,
                rate=self._rate_on_replicas(replica, arithmetic),
                grad_multiplier=rates.replica_multiplier(replica, multiplier, arithmetic),
                iterations=self._iterations,
                skips_in_a_row=None if self._skips is None else self._skips.count,
            )
        )

    def apply_gradients(
        self,
        grads_and_vars: Iterable[Pair],
        name: str | None = None,
        experimental_aggregate_gradients: bool = True,
        *,
        grad_multiplier: float = 1.0,
    ) -> Any:
        """Takes one step with (gradient, variable) pairs, and returns a `StepResult`.

        A gradient is an array, a sparse gradient such as `IndexedSlices`, or None, which leaves its variable
        and moments alone. The clips see a sparse gradient's rows as stored, before their repeats are summed.

        Args:
            name: TensorFlow's name for the operation, which has no use here.
            experimental_aggregate_gradients: Sums the gradients over the replicas. Pass False if you have
                reduced them yourself; they must then be the same on every replica.
            grad_multiplier: Multiplies the gradients before any clip, as to undo a loss scale.
        """
        if not isinstance(name, str | None):
            raise TypeError(
                f"name must be a string, not {name!r}; to clip, make the optimizer with global_clipnorm"
            )
        sum_gradients = _options.flag("experimental_aggregate_gradients", experimental_aggregate_gradients)
        if not (pairs := as_pairs(grads_and_vars)):
            return StepResult(new_records(RESULT, 1))
        grads, variables = zip(*pairs, strict=True)
        positions = [position for position, grad in enumerate(grads) if grad is not None]
        present = [grads[position] for position in positions]
        with self._lock:
            if self._repeat is not None and self._repeat.fits(variables, positions):
                result = self._step_on_host(self._repeat.table, present, grad_multiplier)
            elif (active := self._admit(pairs))[0]._placement is not None:
                return self._step_on_replicas(active, present, grad_multiplier, sum_gradients)
            else:
                table, result = self._step_with_new_table(
                    active, positions, len(pairs), present, grad_multiplier
                )
                self._repeat = _Repeat(list(map(_serial_of, variables)), positions, table)
            if result.skipped:
                warn_of_endless_skips(self._result, stacklevel=2)
            return result

    def get_slot(self, var: Variable, slot_name: str) -> Variable:
        """The variable that holds "m", "v" or, with amsgrad, "vhat" for `var`, once it has had a gradient."""
        if slot_name not in (names := moment_names(self._settings.group.amsgrad)):
            raise KeyError(f"the slots are {names}, not {slot_name!r}")
        with self._lock:
            if (slots := self._slots.get(unwrap("var", var))) is None:
                raise KeyError(f"{var._label} has no slots, since this optimizer has had no gradient for it")
            return slots[slot_name]

    def _transfer(self, transfer: Callable[..., None], path: Any, variables: Iterable[Variable]) -> None:
        replicas.refuse_in_run("a checkpoint cannot be saved or loaded inside run()")
        jitted.refuse_if_compiling("a save or a load")
        listed, count = distinct(variables), self._iterations
        with self._lock:
            locks.holding([*listed, count], lambda: transfer(os.fsdecode(path), listed, self._slots, count))

    def save(self, path: str | os.PathLike[str], variables: Iterable[Variable]) -> None:
        """Writes `variables`, their slots and the count. A failure keeps any old file.

        The list must have every variable that this optimizer has trained and the program still holds.
        """
        self._transfer(saving.save, path, variables)

    def load(self, path: str | os.PathLike[str], variables: Iterable[Variable]) -> None:
        """Takes up a file from `save`, in place. A damaged or mismatched one changes nothing.

        Variables are matched by position, or by name if the saved names come in another order.
        """
        self._transfer(saving.load, path, variables)

    def get_config(self) -> dict[str, Any]:
        """The arguments that would make this optimizer again, in a form that JSON can hold."""
        rate = self._learning_rate if callable(self._learning_rate) else self._numeric_rate()
        return {
            "name": self._name,
            "learning_rate": schedules.serialize("learning_rate", rate),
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


def _arithmetic(variables: Sequence[Variable]) -> np.dtype[Any]:
    """The narrowest precision in which any of these variables is stepped."""
    return np.dtype(np.float64 if all(variable.dtype == np.float64 for variable in variables) else np.float32)
