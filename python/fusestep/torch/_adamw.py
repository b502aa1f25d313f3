"""Private module: the PyTorch optimizer."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from .. import _options
from .._engine import Engine, StepResult, warn_of_endless_skips
from .._locks import new_lock
from ..kernels.tables import RESULT, Groups, new_records
from . import _settings, _state, _threads
from ._consensus import make_reduce
from ._table import Table, names_in, params_in


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW` in one fused pass, with clipping, skipping and float32 masters for 16-bit weights.

    It takes PyTorch's arguments; `foreach`, `fused` and `capturable` are kept but change nothing, and
    `differentiable=True` is refused. The keywords from `clip_value` on are those of `fusestep.AdamW`. The
    clips and the skip span all parameter groups, and leave `.grad` as it is.

    Attributes:
        last_step: The `fusestep.StepResult` of the latest step, or None before the first.
    """

    # Makes GradScaler set `grad_scale` and `found_inf` around a step, in place of unscaling and skipping.
    _step_supports_amp_scaling = True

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
        self._start()
        self._current_settings()

    def _start(self) -> None:
        """Sets up what is not pickled."""
        self.last_step: StepResult | None = None
        self._lock = new_lock(self)
        self._engine = Engine(None)
        self._result = new_records(RESULT, 1)
        self._table: Table | None = None
        self._settings: tuple[list[Any], _settings.Settings] | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "_engine" not in self.__dict__:
            self._start()
        self._table = None

    def _current_settings(self) -> _settings.Settings:
        for group in self.param_groups:
            # Hosts put in groups of their own making, or from another optimizer.
            if not group.keys() >= self.defaults.keys():
                group.update({**self.defaults, **group})
        snapshot = _settings.snapshot(self.param_groups)
        if self._settings is None or snapshot != self._settings[0]:
            self._settings = snapshot, _settings.read(self.param_groups)
        return self._settings[1]

    def _scaler_verdict(self) -> tuple[float, bool | None]:
        """The multiplier that undoes GradScaler's scale, and what it found, or None without one."""
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        found = None if found_inf is None else bool(found_inf)
        # The scale is None after `unscale_`, and may have sunk to nothing in a long run of skips.
        if scale is None or found:
            return 1.0, found
        if not float(scale) > 0:
            raise ValueError(f"the gradient scale must be positive, not {float(scale)}")
        return 1 / float(scale), found

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step(self) -> None:
        with self._lock:
            settings, rates = self._current_settings(), _settings.rates(self.param_groups)
            multiplier, found_inf = self._scaler_verdict()
            table = self._table
            if table is None or not table.describes(self.param_groups, self.state, settings):
                self._table = None
                table = Table(self.param_groups, self.state, settings)
            rows, columns = table.rows, table.columns()
            if rows.groups.groups is not settings.groups:
                rows.groups = Groups(settings.groups, rows.groups.group_of_row)
            rows.groups.rates[:] = rates

            options: dict[str, Any] = {
                "rows": rows,
                "result": self._result,
                "clipping": settings.clipping,
                "skip_nonfinite": settings.skip_nonfinite,
                "grad_multiplier": multiplier,
                "skip": bool(found_inf),
            }
            if self._table is None:
                self._engine.check_step(columns, **options)
                table.commit(self.state)
                self._table = table
            may_skip = (
                settings.clipping.max_norm is not None or settings.skip_nonfinite or found_inf is not None
            )
            if table.sharding and may_skip:
                options["reduce"] = make_reduce(
                    table.sharding, table.positions, columns, settings, multiplier, bool(found_inf)
                )
            self._engine.use_threads(_threads.current())
            self.last_step = self._engine.step(columns, **options)
            if self.last_step.skipped:
                warn_of_endless_skips(self._result, stacklevel=1)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step, after calling `closure` if there is one, and returns what that returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """As PyTorch's. Under `torch.distributed`, each bfloat16 residual is an int32 copy."""

        def widen(_: object, saved: dict[str, Any]) -> None:
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                saved["state"] = {key: _state.exported(entry) for key, entry in saved["state"].items()}

        with self._lock, self.register_state_dict_post_hook(widen, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes up a state of this class or of `torch.optim.AdamW`, without lowering its precision.

        Keywords that the state lacks keep their present values.
        """
        entries: dict[torch.Tensor, dict[str, Any]] = {}

        # PyTorch's loader casts entries to their parameter's dtype, so they go round it. As hooks, these two
        # see what the user's own pre-hooks made, and are done before the user's post-hooks look.
        def take_entries(_: object, loaded: dict[str, Any]) -> dict[str, Any] | None:
            saved_groups, saved_state = loaded["param_groups"], dict(loaded["state"])
            if [len(group["params"]) for group in saved_groups] != [
                len(group["params"]) for group in self.param_groups
            ]:
                return None  # PyTorch words that error
            groups = [
                {key: group.get(key, default) for key, default in self.defaults.items()} | saved
                for group, saved in zip(self.param_groups, saved_groups, strict=True)
            ]
            _settings.read(groups)
            for key, param, name in zip(
                params_in(saved_groups),
                params_in(self.param_groups),
                names_in(self.param_groups),
                strict=True,
            ):
                if key in saved_state:
                    entries[param] = _state.adopted(
                        param, saved_state.pop(key), self.state.get(param, {}), name
                    )
            return {**loaded, "state": saved_state, "param_groups": groups}

        with (
            self._lock,
            self.register_load_state_dict_pre_hook(take_entries),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(entries), prepend=True),
        ):
            super().load_state_dict(state_dict)
