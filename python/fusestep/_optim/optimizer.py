"""Private module: what `AdamW` and `Optimizer` share, which is all but their hyper-parameters."""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .. import _arrays
from .._arrays.structure import Structure
from .._checkpoints import file as _checkpoint
from .._engine import options as _options
from .._engine.engine import Engine
from .._engine.locks import new_lock
from .._engine.results import SkipWatch, StepResult
from .._engine.sparse import Reading, read_grads
from .._engine.table import BoundTable
from .._slots.bits import read_bits
from ..kernels.protocol import Scalar, StepOptions
from ..kernels.rules import Slots
from ..kernels.tables import FLOAT64, Array, Rows, full_precision, numpy_dtype
from ..rules._rule import Rule
from . import state_dict as _state_dict
from .binding import Binding
from .device_state import new_state
from .grouping import groups_for
from .state import Grouping, HostState


class Keywords(NamedTuple):
    """An optimizer's settings, apart from the learning rate and the seed. Pickles hold these fields."""

    rule: Rule
    hyper: dict[str, Any]
    lr_scale: Any
    clips: tuple[float | None, ...]  # in the order of `Clipping`
    skip_nonfinite: bool
    bits: tuple[int | None, ...]  # of masters and of moments
    lazy_rows: bool
    backend: str | None


def _checked(
    rule: Rule, hyper: Mapping[str, Any], structure: Structure, check_decay: Callable[[str, Any], float]
) -> dict[str, Any]:
    """All the rule's hyper-parameters, as copies. A number may be structured like the parameters."""
    rule._check_names(hyper)
    numbers = {
        name: _options.structured(
            name,
            value,
            structure,
            check_decay if rule._number_check(name) is _options.scheduled else rule._number_check(name),
        )
        for name, value in hyper.items()
        if rule._takes_one_number(name)
    }
    return rule._hyper({name: value for name, value in hyper.items() if name not in numbers}) | numbers


class BaseOptimizer:
    """A subclass has the constructor, and the attributes for the rule's hyper-parameters."""

    # So that `opt.clip_value = 1` raises, where it would otherwise do nothing.
    __slots__ = (
        "__weakref__",
        "_binding",
        "_engine",
        "_keywords",
        "_lock",
        "_lr",
        "_options",
        "_skips",
        "_state",
        "_tables",
        "_terms",
    )

    def _set_up(self, params: Any, lr: Any, given: Keywords, seed: int) -> None:
        if not (callable(lr) or _options.on_a_device(lr)):
            _options.non_negative("lr", lr)
        clipping = _options.clipping(*given.clips)
        binding = Binding(params)
        binding.refuse_read_only()
        if any(param.dtype == FLOAT64 for param in binding.descriptors):
            for name, value in zip(("master_bits", "moment_bits"), given.bits, strict=True):
                if value is not None:
                    raise ValueError(f"{name}={value} is not supported for float64 parameters; use None")
        keywords = given._replace(
            hyper=_checked(given.rule, given.hyper, binding.structure, _options.non_negative),
            lr_scale=_options.structured("lr_scale", given.lr_scale, binding.structure),
            clips=tuple(clipping),
            skip_nonfinite=_options.flag("skip_nonfinite", given.skip_nonfinite),
            bits=tuple(read_bits(*given.bits)),
            lazy_rows=_options.flag("lazy_rows", given.lazy_rows),
        )
        self._start(binding, lr, keywords, _options.seed(seed))
        self._new_table(self._state.rows).check()

    def _start(self, binding: Binding, lr: Any, keywords: Keywords, seed: int) -> None:
        """`keywords` have been checked, and hold only Python's own types."""
        self._lock = new_lock(self)
        self._binding, self._keywords, self.lr = binding, keywords, lr
        self._engine, bits = Engine(keywords.backend), read_bits(*keywords.bits)
        for index, param in enumerate(binding.descriptors if bits.compact else ()):
            bits.check(param.dtype, binding.structure.label("params", index))
        clipping = _options.clipping(*keywords.clips)
        self._options = StepOptions(clipping, keywords.skip_nonfinite, compact=bits.compact)
        grouping = self._grouping(keywords)
        self._state = new_state(binding, grouping, grouping.groups.groups[0].slots, seed, bits)
        self._engine.use_twins(self._state.twins)
        self._skips = SkipWatch()
        # The tables for steps with gradients, with dense sums and with other sums, made when first needed.
        self._tables: dict[str, BoundTable] = {}
        self._terms = _arrays.blank_column("grads", binding.structure, binding.device)

    def _grouping(self, keywords: Keywords) -> Grouping:
        structure, rule = self._binding.structure, keywords.rule
        lr_scales = _options.per_tensor("lr_scale", keywords.lr_scale, structure, _options.real)
        grouping = Grouping(*groups_for(rule, keywords.hyper, lr_scales, structure, keywords.lazy_rows))
        if len({group.slots for group in grouping.groups.groups}) > 1:
            raise ValueError(
                f"with these hyper-parameters {rule.__name__} keeps different states for different "
                "tensors; use an optimizer for each kind"
            )
        return grouping

    def _get(self, name: str) -> Any:
        """A copy of a hyper-parameter, so that editing it cannot change the optimizer's own unseen."""
        value = self._keywords.hyper[name]
        if not self._keywords.rule._takes_one_number(name):
            return value
        return _options.structured(name, value, self._binding.structure, lambda _, number: number)

    def _set(self, name: str, value: Any) -> None:
        with self._lock:
            rule, hyper = self._keywords.rule, self._keywords.hyper | {name: value}
            hyper = _checked(rule, hyper, self._binding.structure, _options.scheduled)
            keywords = self._keywords._replace(hyper=hyper)
            grouping = self._grouping(keywords)
            if grouping.groups.groups[0].slots != self._state.slots:
                raise ValueError(f"{name}={value!r} would change which states are kept; make a new optimizer")
            self._new_table(self._state.rows_for(grouping)).check()
            self._state.regroup(grouping)
            self._keywords = keywords

    @property
    def lr(self) -> Scalar | Callable[[int], float]:
        """The learning rate as it was set: a number, a 0-d array or a function of `steps`."""
        return self._lr

    @lr.setter
    def lr(self, lr: Scalar | Callable[[int], float]) -> None:
        if not (callable(lr) or _options.on_a_device(lr)):
            number = _options.scheduled("lr", lr)
            lr = lr if _options.is_held(lr) else number
        with self._lock:
            self._lr = lr

    def _total(self, name: str) -> int:
        with self._lock:
            return self._state.total(name)

    @property
    def steps(self) -> int:
        """The number of steps taken, without the skipped ones."""
        return self._total("steps")

    @property
    def skipped_steps(self) -> int:
        """The number of steps skipped because a gradient or a norm was not finite."""
        return self._total("skipped_steps")

    @property
    def accumulated(self) -> int:
        """The number of micro-batches in the pending sum."""
        with self._lock:
            return self._state.accumulated()

    @property
    def state_nbytes(self) -> int:
        """The bytes held in moments, their scales, masters and, once `accumulate` has been used, sums."""
        with self._lock:
            return self._state.nbytes

    def _new_table(self, rows: Rows, source: str = "gradients") -> BoundTable:
        state = self._state
        return BoundTable(
            self._engine,
            self._binding.current(),
            {name: owned.column for name, owned in state.owned.items()},
            rows,
            self._options,
            grads=state.sums.column if state.sums and source == "dense sums" else None,
            result=state.result,
            tally=None if source == "gradients" else state.tally,
        )

    def _table(self, source: str) -> BoundTable:
        """A load and a change of a setting both give the state new rows."""
        table, rows = self._tables.get(source), self._state.rows
        if table is None or table.rows is not rows or table.params is not self._binding.current():
            table = self._tables[source] = self._new_table(rows, source)
        return table

    def _rate(self) -> Scalar:
        if type(self._lr) is float:
            return self._lr
        device = self._binding.device
        if not callable(self._lr):
            return _options.scalar("lr", self._lr, device, _options.scheduled)
        if device is not None:
            device.refuse_capture("lr is a function, which runs on the host", "use a scalar on the device")
        steps = self.steps
        return _options.scalar(f"lr({steps})", self._lr(steps), device, _options.scheduled)

    def step(
        self, grads: Any = None, *, grad_multiplier: Scalar = 1.0, known_norm: Scalar | None = None
    ) -> StepResult:
        """Takes one step with `grads`, or else with the accumulated sum, which it clears.

        A None gradient leaves its parameter, moments and step count alone.

        Args:
            grads: Structured like `params`, and dense or sparse. They are only read.
            grad_multiplier: Applied first: a loss scale's inverse, 1 / micro-batches, or both.
            known_norm: The global norm of the gradients as stored. It is trusted, and saves a pass.

        Raises:
            RuntimeError: If there is nothing to step with, or if there are both `grads` and a pending sum.
        """
        device = self._binding.device
        multiplier = _options.multiplier("grad_multiplier", grad_multiplier, device)
        if known_norm is not None:
            known_norm = _options.known_norm(known_norm, self._options.clipping, device)
        with self._lock:
            if (grads is None) != (self._state.accumulated() > 0):
                raise RuntimeError(
                    "step() needs gradients: pass them, or call accumulate() first"
                    if grads is None
                    else "step(grads) would ignore the accumulated sum: accumulate(grads) and then step(), "
                    "or reset_accumulation()"
                )
            lr, state = self._rate(), self._state
            state.set_rate(lr)
            if grads is None:
                if state.sums_are_dense:
                    table = self._table("dense sums")
                else:
                    table = self._table("other sums")
                    table.read_grads(self._binding.structure.pack(state.pending_sums(self._engine)))
                with state.using_the_sum():
                    result = table.step(multiplier, known_norm)
            else:
                table = self._table("gradients")
                table.read_grads(grads)
                result = table.step(multiplier, known_norm)
            self._skips.see(result, state.result, 2)
            return result

    def accumulate(self, grads: Any) -> None:
        """Adds a micro-batch to the pending sum, in float32. To average, give `step` a `grad_multiplier`.

        A parameter's sum stays sparse until it gets a dense gradient.
        """
        with self._lock:
            state, reading = self._state, Reading(self._keywords.lazy_rows)
            terms, sparse = read_grads(self._engine, self._terms, grads, self._binding.column, reading)
            self._terms, before = terms, state.sums
            try:
                state.add_to_sums(self._engine, terms, sparse)
            except (TypeError, ValueError):
                state.sums = before
                raise
            finally:
                terms.release()

    def reset_accumulation(self) -> None:
        """Drops the pending sum."""
        with self._lock:
            self._state.clear_sum()

    def _widened(self, sources: _arrays.Column, **companions: _arrays.Column | None) -> Any:
        if (device := self._binding.device) is not None:
            device.wait()  # the last step may be on another stream than the cast
        copies = tuple(
            np.empty(param.shape, numpy_dtype(full_precision(param.dtype)))
            for param in self._binding.descriptors
        )
        targets = self._state.own("copies", copies)
        self._engine.cast(sources, targets.column, **companions)
        if targets.twins:
            targets.twins.pull()
        return self._binding.structure.pack(copies)

    def master_weights(self) -> Any:
        """Copies of the parameters at full precision: NumPy arrays, structured like `params`."""
        with self._lock:
            return self._widened(self._binding.current(), source_masters=self._state.column("masters"))

    def set_master_weights(self, values: Any) -> None:
        """Sets the parameters and their masters to `values`, which are structured like `params`."""
        with self._lock:
            sources = self._state.within_reach(_arrays.read("values", values, self._binding.structure))
            self._engine.cast(sources, self._binding.current(), target_masters=self._state.column("masters"))

    def moments(self) -> tuple[Any, ...]:
        """Copies of the rule's states at full precision, in order: NumPy arrays, structured like `params`."""
        with self._lock:
            return self._moments(self._state.slots)

    def _moments(self, slots: Slots) -> tuple[Any, ...]:
        state = self._state
        return tuple(
            self._widened(state.owned[name].column, source_scales=state.column(f"{name}_scales"))
            for name, _ in slots
        )

    @property
    def _rule_name(self) -> str | None:
        """The rule's name in a checkpoint. It is None for AdamW, whose checkpoints name no rule."""
        return self._keywords.rule._stored_name if self._state.rows.groups.are_traced else None

    def _entries(self) -> dict[str, Array]:
        return _state_dict.export(self._state.on_host(), self._engine, self._rule_name)

    def _restored(self, entries: Mapping[str, Any]) -> HostState:
        return _state_dict.restore(self._state, self._rule_name, entries, self._engine)

    def _take(self, state: HostState) -> None:
        # The tables would keep the old state's memory.
        self._tables = {}
        self._state = self._state.replaced_by(state)

    def state_dict(self) -> dict[str, Array]:
        """Copies of the state, counts, seed and any pending sum; not the parameters or hyper-parameters."""
        with self._lock:
            return {key: array.copy() for key, array in self._entries().items()}

    def load_state_dict(self, d: Mapping[str, Any]) -> None:
        """Takes up a `state_dict()`, converting it to this optimizer's bits.

        One that does not fit raises ValueError and changes nothing.
        """
        if not isinstance(d, Mapping):
            raise TypeError(f"the state must be a dict, not {type(d).__name__}")
        with self._lock:
            try:
                state = self._restored(d)
            except ValueError as error:
                raise ValueError(f"cannot load the state: {error}") from None
            self._take(state)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes `state_dict()` as a safetensors file. A failure raises OSError and leaves any old file."""
        path = os.fsdecode(path)
        with self._lock, _checkpoint.errors_naming("save", path):
            _checkpoint.write(path, self._entries(), _state_dict.format_of(self._rule_name))

    def load(self, path: str | os.PathLike[str]) -> None:
        """Takes up a file from `save`. A damaged or mismatched one raises ValueError and changes nothing."""
        path = os.fsdecode(path)
        with self._lock, _checkpoint.errors_naming("load", path):
            form, names = _state_dict.format_of(self._rule_name), self._binding.structure.entry_names()
            self._take(_checkpoint.read(path, form, names, lambda contents: self._restored(contents.entries)))

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            params, keywords = self._binding.to_pickle(), self._keywords._asdict()
            return {"params": params, "lr": self._lr, "keywords": keywords, "state": self.state_dict()}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        # Parameters that were loaded read-only, as joblib maps them, are refused only by a step.
        self._start(Binding(saved["params"]), saved["lr"], Keywords(**saved["keywords"]), 0)
        self.load_state_dict(saved["state"])

    def __copy__(self) -> NoReturn:
        raise TypeError("a shallow copy would be a second optimizer over the same arrays; use copy.deepcopy")

    def __repr__(self) -> str:
        return (
            f"<fusestep.{type(self).__name__} of {self._binding.structure.length} tensors, after "
            f"{self.steps} steps>"
        )
