"""Private module: AdamWeightDecay."""

import functools
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, Self

import numpy as np

from .._engine import options as _options
from .._engine.engine import Engine
from .._engine.locks import new_lock
from .._engine.results import StepResult, warn_of_endless_skips
from ..kernels.tables import RESULT, new_records
from . import jitted, locks, rates, replicas, saving, schedules
from .gradients import Pair, as_pairs, pairs_to_step, threshold
from .schedules import Schedule
from .selection import patterns
from .settings import DEFAULT_EPSILON, AdamSettings, checked_decay, checked_epsilon
from .skips import SkipCounter
from .slots import SlotStore, kernel_operands, moments
from .table import VariableTable
from .variable import Variable, distinct, unwrap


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
        "_lock",
        "_name",
        "_patterns_checked",
        "_rate",
        "_result",
        "_settings",
        "_skips",
        "_slots",
        "_table",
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
        self._rate = rates.LearningRate(rates.held_rate(learning_rate))
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {type(name).__name__}")
        self._name = name
        if clipnorm is not None and global_clipnorm is not None:
            raise ValueError("clipnorm and global_clipnorm exclude each other")
        self._settings = AdamSettings(
            decay=checked_decay(decay),
            beta_1=_options.beta("beta_1", beta_1),
            beta_2=_options.beta("beta_2", beta_2),
            epsilon=checked_epsilon(epsilon),
            amsgrad=_options.flag("amsgrad", amsgrad),
            weight_decay_rate=_options.non_negative("weight_decay_rate", weight_decay_rate),
            include_in_weight_decay=patterns("include_in_weight_decay", include_in_weight_decay),
            exclude_from_weight_decay=patterns("exclude_from_weight_decay", exclude_from_weight_decay),
            clipvalue=threshold("clipvalue", clipvalue),
            clipnorm=threshold("clipnorm", clipnorm),
            global_clipnorm=threshold("global_clipnorm", global_clipnorm),
            skip_nonfinite=_options.flag("skip_nonfinite", skip_nonfinite),
            lazy_rows=_options.flag("lazy_rows", lazy_rows),
        )

        placement, label = replicas.current.placement, f"{name}/iterations"
        iterations: Variable = (
            placement.new_state(label, (), int)
            if placement
            else Variable._over(np.zeros((), np.int64), label, backend)
        )
        iterations._is_count = True
        self._slots = SlotStore(iterations, self._settings.amsgrad)
        self._result = new_records(RESULT, 1)
        self._table: VariableTable | None = None  # that of the last step on the host
        self._skips: SkipCounter | None = None
        self._patterns_checked = False
        replicas.note_new_state()

    @property
    def learning_rate(self) -> Any:
        """The rate as it was set. Inside `strategy.function`, a number is traced, so as to follow changes."""
        return self._rate.shown()

    @learning_rate.setter
    def learning_rate(self, rate: float | Schedule) -> None:
        replicas.refuse_in_run("learning_rate cannot be set inside run(); set it before, or use a schedule")
        with self._lock:
            self._rate.held = rates.held_rate(rate)

    @property
    def iterations(self) -> Variable:
        """The number of steps taken, without the skipped ones. All variables share this one count."""
        return self._slots.iterations

    def _admit(self, pairs: Sequence[Pair]) -> list[Variable]:
        """The variables that have a gradient, unwrapped and checked."""
        active = [variable for _, variable in pairs_to_step(pairs)]
        placement = self.iterations._placement or (self._slots.trained() or active)[0]._placement
        for variable in active:
            if variable._placement is not placement:
                raise ValueError(
                    f"{variable._label} was not made in the same strategy's scope as the optimizer and its "
                    "other variables"
                )
        settings, is_float64 = self._settings, rates.arithmetic_of(active) == np.float64
        rate = max(settings.weight_decay_for(variable.name) for variable in active)
        _options.check_precision(
            settings.epsilon, rate, float64=is_float64, eight_bit=False, eps_name="epsilon"
        )
        if not self._patterns_checked:
            names = [variable.name for _, variable in pairs]
            if unmatched := settings.unmatched(names):
                warnings.warn(
                    f"no variable matches {' or '.join(unmatched)}; their names include {names[:3]}",
                    stacklevel=3,
                )
            self._patterns_checked = True
        return active

    def _rate_at(self, step: int) -> float:
        rate: float = self._settings.decayed(self._rate.at(step), step)
        return rate

    def _step_on_host(self, table: VariableTable, grads: Sequence[Any], multiplier: Any) -> StepResult:
        replicas.refuse_in_run("run() can train only variables that were made in the strategy's scope")
        step = _options.integer("iterations", self._slots.iterations._array.item(), 0, 2**63 - 2)
        rate, multiplier = self._rate_at(step), rates.host_multiplier(multiplier)
        return table.step(grads, rate, multiplier)

    def _step_with_new_table(
        self, variables: Sequence[Variable], positions: list[int], grads: Sequence[Any], multiplier: Any
    ) -> StepResult:
        unseen, count = self._slots.unseen(variables), self.iterations._array.item()
        try:
            table = VariableTable(
                variables, positions, self._settings, self._slots, self._engine, self._result
            )
            result = self._step_on_host(table, grads, multiplier)
        except BaseException:
            # A signal handler can raise anything just after the step, whose moments must then be kept.
            if self.iterations._array.item() == count:
                self._slots.drop(unseen)
            raise
        self._table = table
        return result

    def _step_on_replicas(
        self, variables: Sequence[Variable], grads: Sequence[Any], multiplier: Any, sum_gradients: bool
    ) -> Any:
        replica, settings = replicas.require_replica("apply_gradients"), self._settings
        placement, arithmetic = variables[0]._placement, rates.arithmetic_of(variables)
        assert placement is not None, "the caller has looked"
        replicas.check_backend("the optimizer", self._backend)
        if settings.lazy_rows:
            raise ValueError(
                "lazy_rows=True works only on the host, since a step on replicas moves every row; make the "
                "variables outside the strategy's scope, or leave lazy_rows off"
            )
        for variable in variables:
            replica.check_writable(variable)
        if self.iterations._placement is None:  # the optimizer was made outside the scope
            replica.on_failure(functools.partial(setattr, self, "_skips", None))
            replica.on_failure(placement.adopt(self.iterations))
        if settings.skip_nonfinite or settings.clipping.max_norm is not None:
            self._skips = self._skips or SkipCounter(placement)
            replica.launch_checks.append(self._skips.after_launch)
        replica.on_failure(functools.partial(self._slots.drop, self._slots.unseen(variables)))
        count = self.iterations.value()
        return replica.step(
            replicas.ReplicaStep(
                grads=grads,
                states=list(map(kernel_operands, variables, self._slots.get_or_make(variables))),
                groups=[settings.group(settings.weight_decay_for(variable.name)) for variable in variables],
                clipping=settings.clipping,
                skip_nonfinite=settings.skip_nonfinite,
                sum_gradients=sum_gradients,
                rate=settings.decayed(self._rate.on_replicas(replica, count, arithmetic), count),
                grad_multiplier=rates.replica_multiplier(replica, multiplier, arithmetic),
                iterations=self.iterations,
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
            if self._table is not None and self._table.fits(variables, positions):
                result = self._step_on_host(self._table, present, grad_multiplier)
            elif (active := self._admit(pairs))[0]._placement is None:
                result = self._step_with_new_table(variables, positions, present, grad_multiplier)
            else:
                return self._step_on_replicas(active, present, grad_multiplier, sum_gradients)
            if result.skipped:
                warn_of_endless_skips(self._result, stacklevel=2)
            return result

    def get_slot(self, var: Variable, slot_name: str) -> Variable:
        """The variable that holds "m", "v" or, with amsgrad, "vhat" for `var`, once it has had a gradient."""
        if slot_name not in (names := tuple(moments(self._settings.amsgrad))):
            raise KeyError(f"the slots are {names}, not {slot_name!r}")
        with self._lock:
            if (slots := self._slots.get(unwrap("var", var))) is None:
                raise KeyError(f"{var._label} has no slots, since this optimizer has had no gradient for it")
            return slots[slot_name]

    def _transfer(self, transfer: Callable[..., None], path: Any, variables: Iterable[Variable]) -> None:
        replicas.refuse_in_run("a checkpoint cannot be saved or loaded inside run()")
        jitted.refuse_if_compiling("a save or a load")
        listed = distinct(variables)
        with self._lock:
            needed = locks.locks_of([*listed, self.iterations])
            locks.holding(needed, lambda: transfer(os.fsdecode(path), listed, self._slots))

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
        held = self._rate.held
        rate = schedules.serialize("learning_rate", held) if callable(held) else self._rate.at()
        return {"name": self._name, "learning_rate": rate, **self._settings.config()}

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
