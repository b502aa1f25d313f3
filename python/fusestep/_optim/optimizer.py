"""Private module: the AdamW class."""

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np

from .. import _arrays
from .._checkpoints import file as _checkpoint
from .._engine import options as _options
from .._engine.engine import Engine, StepColumns
from .._engine.locks import new_lock
from .._engine.results import SkipWatch, StepResult
from .._slots.bits import read_bits
from ..kernels.protocol import Scalar
from ..kernels.tables import FLOAT64, Array, full_precision, numpy_dtype
from . import state_dict as _state_dict
from .binding import Binding
from .device_state import new_state
from .state import column_of

_NOTHING = contextlib.nullcontext()


class AdamW:
    """AdamW over NumPy, PyTorch or DLPack arrays, which it updates in place.

    bfloat16 and float16 parameters train with a float32 master, and may still be edited between steps.
    Methods may be called from any thread, and an interrupted one has happened wholly or not at all.

    Args:
        params: One array, an iterable or a flat dict of arrays. They may not be replaced or moved later.
        lr: A number, or a function of `steps`. On a GPU the number may be there, and is read at each step.
        weight_decay: One value, or structured like `params`.
        lr_scale: Multiplies the rate; one value, or structured like `params`.
        amsgrad: Divides by the running maximum of the second moment.
        master_bits: For bfloat16 parameters: 24 keeps an 8-bit residual, and 16 none.
        moment_bits: 16 or 8, in place of float32 moments.
        seed: Of the random rounding that those two use. It is stored with the state.

    The other arguments are as in `adamw_update`.
    """

    __module__ = "fusestep"
    # So that `opt.weight_decay = 0` raises, where it would otherwise do nothing.
    __slots__ = (
        "__weakref__",
        "_binding",
        "_clipping",
        "_engine",
        "_lock",
        "_lr",
        "_lr_scales",
        "_skip_nonfinite",
        "_skips",
        "_state",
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
        self._lock = new_lock(self)
        self._engine = Engine(backend)
        self.lr = lr if callable(lr) or _options.on_a_device(lr) else _options.non_negative("lr", lr)
        self._clipping = _options.clipping(clip_value, clip_tensor_norm, clip_global_norm)
        self._skip_nonfinite = _options.flag("skip_nonfinite", skip_nonfinite)
        base = _options.base_group(betas, eps, eps_style, _options.flag("amsgrad", amsgrad))
        self._binding = Binding(params)
        bits = read_bits(master_bits, moment_bits)
        if any(param.dtype == FLOAT64 for param in self._binding.descriptors):
            for name, value in (("master_bits", master_bits), ("moment_bits", moment_bits)):
                if value is not None:
                    raise ValueError(f"{name}={value} is not supported for float64 parameters; use None")
        for index, param in enumerate(self._binding.descriptors if bits.compact else ()):
            bits.check(param.dtype, self._binding.structure.label("params", index))
        groups, self._lr_scales = _options.make_groups(
            base,
            _options.per_tensor("lr_scale", lr_scale, self._binding.structure, _options.non_negative),
            _options.per_tensor("weight_decay", weight_decay, self._binding.structure, _options.non_negative),
        )
        state = new_state(
            self._binding, groups, self._lr_scales, amsgrad=base.amsgrad, seed=_options.seed(seed), bits=bits
        )
        self._state, self._skips = state, SkipWatch()
        self._engine.use_twins(state.twins)
        self._engine.check_step(
            self._columns(None),
            rows=state.rows,
            result=state.result,
            clipping=self._clipping,
            compact=bits.compact,
        )

    @property
    def lr(self) -> Scalar | Callable[[int], float]:
        """The learning rate as it was set: a number, or a function of `steps`."""
        return self._lr

    @lr.setter
    def lr(self, lr: Scalar | Callable[[int], float]) -> None:
        with self._lock:
            self._lr = lr if callable(lr) or _options.on_a_device(lr) else _options.scheduled("lr", lr)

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

    def _columns(self, grads: _arrays.Column | None) -> StepColumns:
        state = self._state
        return StepColumns(
            self._binding.current(),
            grads,
            masters=column_of(state.masters),
            **{name: slot.column for name, slot in state.moments.items()},
            **{f"{name}_scales": slot.column for name, slot in state.scales.items()},
        )

    def _rate(self) -> Scalar:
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
        multiplier = _options.scalar("grad_multiplier", grad_multiplier, device, _options.finite)
        norm = _options.known_norm(known_norm, self._clipping, device)
        with self._lock:
            if grads is None and not self.accumulated:
                raise RuntimeError("step() needs gradients: pass them, or call accumulate() first")
            if grads is not None and self.accumulated:
                raise RuntimeError(
                    "step(grads) would ignore the accumulated sum: accumulate(grads) and then step(), or "
                    "reset_accumulation()"
                )
            lr, state = self._rate(), self._state
            state.set_rates(self._lr_scales, lr)
            columns = self._columns(
                column_of(state.sums)
                if grads is None
                else _arrays.read("grads", grads, self._binding.structure)
            )
            with state.using_the_sum() if grads is None else _NOTHING:
                result = self._engine.step(
                    columns,
                    rows=state.rows,
                    result=state.result,
                    clipping=self._clipping,
                    skip_nonfinite=self._skip_nonfinite,
                    grad_multiplier=multiplier,
                    known_norm=norm,
                    tally=state.tally if grads is None else None,
                    compact=state.bits.compact,
                )
            self._skips.see(result, state.result, stacklevel=2)
            return result

    def accumulate(self, grads: Any) -> None:
        """Adds a micro-batch to the pending sum, in float32. To average, give `step` a `grad_multiplier`."""
        with self._lock:
            column, state = _arrays.read("grads", grads, self._binding.structure), self._state
            before = state.sums
            state.sums = before or state.new_sums()
            try:
                with state.adding(column):
                    self._engine.accumulate(state.sums.column, column, tally=state.tally)
            except (TypeError, ValueError):
                state.sums = before
                raise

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
            return self._widened(self._binding.current(), source_masters=column_of(self._state.masters))

    def set_master_weights(self, values: Any) -> None:
        """Sets the parameters and their masters to `values`, which are structured like `params`."""
        with self._lock:
            sources = self._state.within_reach(_arrays.read("values", values, self._binding.structure))
            self._engine.cast(sources, self._binding.current(), target_masters=column_of(self._state.masters))

    def moments(self) -> tuple[Any, Any]:
        """Copies of `m` and of `v` at full precision: NumPy arrays, each structured like `params`."""
        with self._lock:
            state = self._state
            m, v = (
                self._widened(state.moments[name].column, source_scales=column_of(state.scales.get(name)))
                for name in ("m", "v")
            )
            return m, v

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
            self._state = self._state.replaced_by(state)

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
            self._state = self._state.replaced_by(state)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a fusestep.AdamW is tied to its parameters' memory and cannot be pickled or copied; use "
            "state_dict() or save()"
        )

    def __repr__(self) -> str:
        return f"<fusestep.AdamW of {self._binding.structure.length} tensors, after {self.steps} steps>"
