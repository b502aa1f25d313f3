"""Private module: the AdamW class."""

import os
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np

from .. import _arrays
from .._checkpoints import file as _checkpoint
from .._engine import options as _options
from .._engine.engine import Engine
from .._engine.locks import new_lock
from .._engine.results import SkipWatch, StepResult
from .._engine.table import BoundTable
from .._slots.bits import read_bits
from ..kernels.protocol import Scalar, StepOptions
from ..kernels.rules import adamw_slots
from ..kernels.tables import FLOAT64, Array, Rows, full_precision, numpy_dtype
from . import state_dict as _state_dict
from .binding import Binding
from .device_state import new_state
from .state import Grouping, State


class AdamW:
    """AdamW over NumPy, PyTorch or DLPack arrays, which it updates in place.

    bfloat16 and float16 parameters train with a float32 master, and may still be edited between steps.
    Methods may be called from any thread, and an interrupted one has happened wholly or not at all.
    An optimizer over NumPy arrays can be pickled or deep-copied. It takes its parameters along.

    Args:
        params: One array, an iterable, or nested dicts, lists and tuples of arrays. The arrays may not be
            replaced or moved later.
        lr: A number, or a function of `steps`. A 0-d array, on the CPU or the GPU, is read at each step.
        weight_decay: One value, or structured like `params`.
        lr_scale: Multiplies the rate; one value, or structured like `params`.
        amsgrad: Divides by the running maximum of the second moment.
        master_bits: For bfloat16 parameters: 24 keeps an 8-bit residual, and 16 none.
        moment_bits: 16 or 8, in place of float32 moments.
        seed: Of the random rounding that those two use. It is stored with the state.

    The other arguments are as in `adamw_update`.
    """

    __module__ = "fusestep"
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

    def __init__(
        self,
        params: Any,
        lr: Scalar | Callable[[int], float] = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: Any = 0.01,
        *,
        lr_scale: Any = 1.0,
        amsgrad: bool = False,
        eps_style: str = "torch",
        clip_value: float | None = None,
        clip_tensor_norm: float | None = None,
        clip_global_norm: float | None = None,
        skip_nonfinite: bool = False,
        master_bits: int | None = None,
        moment_bits: int | None = None,
        seed: int = 0,
        backend: str | None = None,
    ) -> None:
        if not (callable(lr) or _options.on_a_device(lr)):
            _options.non_negative("lr", lr)
        clips = _options.clipping(clip_value, clip_tensor_norm, clip_global_norm)
        binding = Binding(params)
        binding.refuse_read_only()
        if any(param.dtype == FLOAT64 for param in binding.descriptors):
            for name, value in (("master_bits", master_bits), ("moment_bits", moment_bits)):
                if value is not None:
                    raise ValueError(f"{name}={value} is not supported for float64 parameters; use None")
        keywords = {
            "betas": _options.base_group(betas, eps, eps_style, False)[:2],
            "eps": _options.non_negative("eps", eps),
            "weight_decay": _options.structured("weight_decay", weight_decay, binding.structure),
            "lr_scale": _options.structured("lr_scale", lr_scale, binding.structure),
            "amsgrad": _options.flag("amsgrad", amsgrad),
            "eps_style": eps_style,
            "clips": tuple(clips),
            "skip_nonfinite": _options.flag("skip_nonfinite", skip_nonfinite),
            "bits": tuple(read_bits(master_bits, moment_bits)),
            "backend": backend,
        }
        self._start(binding, lr, keywords, _options.seed(seed))
        self._new_table(self._state.rows).check()

    def _start(self, binding: Binding, lr: Any, keywords: dict[str, Any], seed: int) -> None:
        """`keywords` are the checked settings, in Python's own types, which pickles hold."""
        self._lock = new_lock(self)
        self._binding, self._keywords, self.lr = binding, keywords, lr
        self._engine, bits = Engine(keywords["backend"]), read_bits(*keywords["bits"])
        for index, param in enumerate(binding.descriptors if bits.compact else ()):
            bits.check(param.dtype, binding.structure.label("params", index))
        clipping = _options.clipping(*keywords["clips"])
        self._options = StepOptions(clipping, keywords["skip_nonfinite"], compact=bits.compact)
        slots = adamw_slots(keywords["amsgrad"])
        self._state = new_state(binding, self._grouping(keywords), slots, seed, bits)
        self._engine.use_twins(self._state.twins)
        self._skips = SkipWatch()
        # The table for steps with gradients and that for steps with sums, made when first needed.
        self._tables: list[BoundTable | None] = [None, None]
        self._terms = _arrays.blank_column("grads", binding.structure, binding.device)

    def _grouping(self, keywords: Mapping[str, Any]) -> Grouping:
        base = _options.base_group(*(keywords[name] for name in ("betas", "eps", "eps_style", "amsgrad")))
        lr_scales, decays = (
            _options.per_tensor(name, keywords[name], self._binding.structure, _options.real)
            for name in ("lr_scale", "weight_decay")
        )
        return Grouping(*_options.make_groups(base, lr_scales, decays))

    def _set(self, name: str, value: Any) -> None:
        with self._lock:
            keywords = self._keywords | {name: value}
            grouping = self._grouping(keywords)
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

    @property
    def betas(self) -> tuple[float, float]:
        """The decay rates of the two moments. Setting them, `eps` or `weight_decay` affects the next step."""
        betas: tuple[float, float] = self._keywords["betas"]
        return betas

    @betas.setter
    def betas(self, betas: tuple[float, float]) -> None:
        self._set("betas", _options.base_group(betas, 0.0, "torch", False)[:2])

    @property
    def eps(self) -> float:
        """What is added to the root of the second moment."""
        return float(self._keywords["eps"])

    @eps.setter
    def eps(self, eps: float) -> None:
        self._set("eps", _options.non_negative("eps", eps))

    @property
    def weight_decay(self) -> Any:
        """One number, or a copy of the numbers that are structured like `params`."""
        return _options.structured("weight_decay", self._keywords["weight_decay"], self._binding.structure)

    @weight_decay.setter
    def weight_decay(self, weight_decay: Any) -> None:
        structure = self._binding.structure
        self._set(
            "weight_decay", _options.structured("weight_decay", weight_decay, structure, _options.scheduled)
        )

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

    def _new_table(self, rows: Rows, sums: _arrays.Column | None = None) -> BoundTable:
        state = self._state
        return BoundTable(
            self._engine,
            self._binding.current(),
            {name: owned.column for name, owned in state.owned.items()},
            rows,
            self._options,
            grads=sums,
            result=state.result,
            tally=None if sums is None else state.tally,
        )

    def _table(self, sums: _arrays.Column | None) -> BoundTable:
        """A load and a change of a setting both give the state new rows."""
        table, rows = self._tables[sums is not None], self._state.rows
        if table is None or table.rows is not rows or table.params is not self._binding.current():
            table = self._tables[sums is not None] = self._new_table(rows, sums)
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
            grads: Structured like `params`. They are only read.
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
                table = self._table(state.sums and state.sums.column)
                with state.using_the_sum():
                    result = table.step(multiplier, known_norm)
            else:
                table = self._table(None)
                table.read_grads(grads)
                result = table.step(multiplier, known_norm)
            self._skips.see(result, state.result, 2)
            return result

    def accumulate(self, grads: Any) -> None:
        """Adds a micro-batch to the pending sum, in float32. To average, give `step` a `grad_multiplier`."""
        with self._lock:
            terms, state = self._engine.refilled(self._terms, grads), self._state
            self._terms, before = terms, state.sums
            state.sums = before or state.new_sums()
            try:
                with state.adding(terms):
                    self._engine.accumulate(state.sums.column, terms, tally=state.tally)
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
        structure = self._binding.structure
        if (device := self._binding.device) is not None:
            device.wait()  # the last step may be on another stream than the cast
        copies = tuple(
            np.empty(param.shape, numpy_dtype(full_precision(param.dtype)))
            for param in self._binding.descriptors
        )
        with self._state.receiving(_arrays.read_entries("copies", structure, copies)) as targets:
            self._engine.cast(sources, targets, **companions)
        return structure.pack(copies)

    def master_weights(self) -> Any:
        """Copies of the parameters at full precision: NumPy arrays, structured like `params`."""
        with self._lock:
            return self._widened(self._binding.current(), source_masters=self._state.column("masters"))

    def set_master_weights(self, values: Any) -> None:
        """Sets the parameters and their masters to `values`, which are structured like `params`."""
        with self._lock:
            sources = self._state.within_reach(_arrays.read("values", values, self._binding.structure))
            self._engine.cast(sources, self._binding.current(), target_masters=self._state.column("masters"))

    def moments(self) -> tuple[Any, Any]:
        """Copies of `m` and of `v` at full precision: NumPy arrays, each structured like `params`."""
        with self._lock:
            state = self._state
            m, v = (
                self._widened(state.owned[name].column, source_scales=state.column(f"{name}_scales"))
                for name in ("m", "v")
            )
            return m, v

    def _take(self, state: State) -> None:
        # The tables would keep the old state's memory.
        self._tables = [None, None]
        self._state = self._state.replaced_by(state)

    def state_dict(self) -> dict[str, Array]:
        """Copies of the state, counts, seed and any pending sum; not the parameters or hyper-parameters."""
        with self._lock:
            return {key: array.copy() for key, array in _state_dict.export(self._state.on_host()).items()}

    def load_state_dict(self, d: Mapping[str, Any]) -> None:
        """Takes up a `state_dict()`, converting it to this optimizer's bits.

        One that does not fit raises ValueError and changes nothing.
        """
        if not isinstance(d, Mapping):
            raise TypeError(f"the state must be a dict, not {type(d).__name__}")
        with self._lock:
            try:
                state = _state_dict.restore(self._state, d, self._engine)
            except ValueError as error:
                raise ValueError(f"cannot load the state: {error}") from None
            self._take(state)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes `state_dict()` as a safetensors file. A failure raises OSError and leaves any old file."""
        path = os.fsdecode(path)
        with self._lock, _checkpoint.errors_naming("save", path):
            _checkpoint.write(path, _state_dict.export(self._state.on_host()), _state_dict.FORMAT)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Takes up a file from `save`. A damaged or mismatched one raises ValueError and changes nothing."""
        path = os.fsdecode(path)
        with self._lock, _checkpoint.errors_naming("load", path):
            state = _checkpoint.read(
                path,
                _state_dict.FORMAT,
                self._binding.structure.entry_names(),
                lambda contents: _state_dict.restore(self._state, contents.entries, self._engine),
            )
            self._take(state)

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            params = self._binding.to_pickle()
            return {"params": params, "lr": self._lr, "keywords": self._keywords, "state": self.state_dict()}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        # Parameters that were loaded read-only, as joblib maps them, are refused only by a step.
        self._start(Binding(saved["params"]), saved["lr"], saved["keywords"], 0)
        self.load_state_dict(saved["state"])

    def __copy__(self) -> NoReturn:
        raise TypeError("a shallow copy would be a second optimizer over the same arrays; use copy.deepcopy")

    def __repr__(self) -> str:
        return f"<fusestep.AdamW of {self._binding.structure.length} tensors, after {self.steps} steps>"
