"""Private module: the PyTorch optimizer."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT, _global_optimizer_pre_hooks

from .._arrays import device_of
from .._engine import options as _options
from .._engine.engine import Engine
from .._engine.locks import new_lock
from .._engine.results import SkipWatch, StepResult
from ..kernels.devices import Twins
from ..kernels.tables import RESULT, Groups, new_records
from . import _scaler, _settings, _state, _threads
from ._consensus import make_reduce
from ._sharding import local
from ._table import Operands, Table, names_in, params_in


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW` in one fused pass, with clipping, skipping and float32 masters for 16-bit weights.

    It takes PyTorch's arguments; `foreach`, `fused` and `capturable` are kept but change nothing, and
    `differentiable=True` is refused. The keywords from `clip_value` on are those of `fusestep.AdamW`. The
    clips and the skip span all parameter groups, and leave `.grad` as it is.

    Attributes:
        last_step: The `fusestep.StepResult` of the latest step, or None before the first.
    """

    # Pickles name the class, and must not depend on a private module.
    __module__ = "fusestep.torch"
    _may_fuse_scaling = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        clip_value: float | None = None,
        clip_tensor_norm: float | None = None,
        clip_global_norm: float | None = None,
        skip_nonfinite: bool = False,
        master_bits: int | None = None,
        moment_bits: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
        )
        ours = {
            "clip_value": clip_value,
            "clip_tensor_norm": clip_tensor_norm,
            "clip_global_norm": clip_global_norm,
            "skip_nonfinite": skip_nonfinite,
            "master_bits": master_bits,
            "moment_bits": moment_bits,
            "seed": seed,
        }
        # A NumPy scalar in a group would keep a checkpoint from loading with weights_only=True.
        self.defaults.update({key: _options.unwrap(value) for key, value in ours.items()})
        for group in self.param_groups:
            group.update({**self.defaults, **group})
        self._start_engine()
        self._current_settings()
        _settings.rates(self.param_groups)

    def _start_engine(self) -> None:
        """Sets up what is not pickled."""
        self.last_step: StepResult | None = None
        self._lock = new_lock(self)
        self._engine = Engine(None)
        self._step_record = new_records(RESULT, 1)
        self._skips = SkipWatch()
        self._twins: Twins | None = None
        self._table: Table | None = None
        self._cached_settings: tuple[list[Any], _settings.Settings] | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A copy that took the scaling upon itself again would, inside the same wrapper, never be told of it.
        return super().__getstate__() | ({} if self._may_fuse_scaling else {"_may_fuse_scaling": False})

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_engine" not in self.__dict__:
            self._start_engine()
        self._table = None
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def _in_force(self) -> dict[str, Any]:
        """The clips and the skip, which a load or an edit may have changed from the defaults."""
        return {
            key: group[key]
            for group in reversed(self.param_groups)
            for key in _settings.SHARED
            if key in group
        }

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As PyTorch's. The group takes the clips and the skip from those already there."""
        # During construction, one group's clip is no reason to clip the others.
        if isinstance(param_group, dict) and "_engine" in self.__dict__:
            param_group.update({**self._in_force(), **param_group})
            _settings.read(
                [
                    {**self.defaults, **self._in_force(), **group}
                    for group in (*self.param_groups, param_group)
                ]
            )
        super().add_param_group(param_group)

    def _current_settings(self) -> _settings.Settings:
        # Hosts put in groups of their own making, or from another optimizer.
        if incomplete := [group for group in self.param_groups if not group.keys() >= self.defaults.keys()]:
            values = self.defaults | self._in_force()
            for group in incomplete:
                group.update({**values, **group})
        snapshot = _settings.snapshot(self.param_groups)
        if self._cached_settings is None or snapshot != self._cached_settings[0]:
            self._cached_settings = snapshot, _settings.read(self.param_groups)
        return self._cached_settings[1]

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Makes GradScaler set `grad_scale` and `found_inf` around a step, and not unscale or skip itself.

        Code that runs before our step expects unscaled gradients, so with any the scaler does the work.
        """
        overridden = inspect.unwrap(type(self).step) is not inspect.unwrap(AdamW.step)
        return self._may_fuse_scaling and not (
            overridden or self._optimizer_step_pre_hooks or _global_optimizer_pre_hooks
        )

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, allowed: bool) -> None:
        self._may_fuse_scaling = allowed

    def _new_table(self, settings: _settings.Settings, keep_idle: bool) -> tuple[Table, Operands]:
        table = Table(self.param_groups, self.state, settings, keep_idle)
        operands = table.first_operands()
        self._engine.check_step(
            operands.columns,
            rows=table.rows,
            result=self._step_record,
            clipping=settings.clipping,
            compact=table.compact,
        )
        return table, operands

    def _current_table(self, settings: _settings.Settings) -> tuple[Table, Operands]:
        if self._table and (operands := self._table.operands(self.param_groups, self.state, settings)):
            return self._table, operands
        for gpu in set(filter(None, map(device_of, map(local, params_in(self.param_groups))))):
            gpu.refuse_capture("this step sets up the state", "take one outside the graph first")
        self._table = None
        try:
            # Parameters that only now and then have a gradient keep their rows, which saves rebuilding.
            table, operands = self._new_table(settings, keep_idle=True)
        except (TypeError, ValueError):
            # But one that was offloaded or quantized meanwhile must not stop the others.
            table, operands = self._new_table(settings, keep_idle=False)
        if (device := operands.columns.params.tensors.device) and (
            not self._twins or self._twins.device != device
        ):
            self._twins = Twins(device, [self._step_record])
            self._engine.use_twins(self._twins)
        table.commit(self.state)
        self._table = table
        return table, operands

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _fused_step(self) -> None:
        with self._lock:
            if not self.param_groups:
                return
            settings, rates = self._current_settings(), _settings.rates(self.param_groups)
            multiplier, found_inf = _scaler.verdict(
                getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
            )
            table, operands = self._current_table(settings)
            rows, columns = table.rows, operands.columns
            if rows.groups.groups is not settings.groups:
                rows.groups = Groups(settings.groups, rows.groups.group_of_row)
            device = columns.params.tensors.device
            rows.groups.set_rates([_options.scalar("lr", lr, device, _options.real) for lr in rates], device)
            # Ranks agree on the host.
            multiplier, skip = _scaler.for_step(multiplier, found_inf, None if table.sharding else device)

            reduce = None
            may_skip = (
                settings.clipping.max_norm is not None or settings.skip_nonfinite or found_inf is not None
            )
            if table.sharding and may_skip:
                reduce = make_reduce(table.sharding, table.positions, columns, settings, multiplier, skip)
            self._engine.use_threads(_threads.current())
            self.last_step = self._engine.step(
                columns,
                rows=rows,
                result=self._step_record,
                clipping=settings.clipping,
                skip_nonfinite=settings.skip_nonfinite,
                grad_multiplier=multiplier,
                skip=skip,
                reduce=reduce,
                compact=table.compact,
            )
            self._skips.see(self.last_step, self._step_record, stacklevel=1)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step, after calling `closure` if there is one, and returns what that returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._fused_step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """As PyTorch's. Under `torch.distributed`, each bfloat16 residual is an int32 copy."""

        def widen(_: object, saved: dict[str, Any]) -> None:
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                saved["state"] = {key: _state.exported(entry) for key, entry in saved["state"].items()}

        with self._lock, self.register_state_dict_post_hook(widen, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes up a state of this class or of `torch.optim.AdamW`, at this optimizer's precision.

        `master_bits`, `moment_bits` and keywords that the state lacks keep their present values.
        """

        # PyTorch's loader casts an entry to its parameter's dtype, unless it is already under the parameter
        # itself. This is a hook so that it sees what the user's own hooks made.
        def take_entries(_: object, loaded: dict[str, Any]) -> dict[str, Any] | None:
            saved_groups, saved_state = loaded["param_groups"], dict(loaded["state"])
            if [len(group["params"]) for group in saved_groups] != [
                len(group["params"]) for group in self.param_groups
            ]:
                return None  # PyTorch words that error
            groups = [
                {key: group.get(key, default) for key, default in self.defaults.items()}
                | saved
                | {key: group.get(key, self.defaults[key]) for key in _settings.BITS}
                | {"decoupled_weight_decay": True}  # as PyTorch's AdamW loads a state of Adam
                for group, saved in zip(self.param_groups, saved_groups, strict=True)
            ]
            bits = _settings.read(groups).bits
            _settings.rates(groups)
            for key, param, its_bits, name in zip(
                params_in(saved_groups),
                params_in(self.param_groups),
                [its for its, group in zip(bits, groups, strict=True) for _ in group["params"]],
                names_in(self.param_groups),
                strict=True,
            ):
                if key in saved_state:
                    saved_state[param] = _state.adopted(
                        param, saved_state.pop(key), self.state.get(param, {}), its_bits, name
                    )
            return {**loaded, "state": saved_state, "param_groups": groups}

        with self._lock, self.register_load_state_dict_pre_hook(take_entries):
            super().load_state_dict(state_dict)
