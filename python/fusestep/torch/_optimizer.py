"""Private module: the public methods of the PyTorch optimizers, which leave the work to its siblings."""

import copy
import pickle
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from .._engine import options as _options
from .._engine.locks import new_lock
from .._engine.results import StepResult
from ..rules._built_in import BuiltInRule
from . import _hosts, _loading, _masters, _plain, _scaler, _settings
from ._backward.accumulation import Accumulation
from ._backward.mode import Handle, Mode
from ._backward.stepping import Stepping
from ._consensus import NormSpan
from ._exporting import Exports
from ._recipes import Recipe
from ._roster import params_in
from ._state import SUM
from ._stepper import Stepper, skipped_result


def _add_pending_sums(optimizer: Any, saved: dict[str, Any]) -> None:
    """A post-hook of `state_dict`."""
    if optimizer._mode and (sums := optimizer._mode.pending_sums()):
        key_of = dict(zip(params_in(optimizer.param_groups), params_in(saved["param_groups"]), strict=True))
        state = saved["state"]
        state.update({key_of[p]: state.get(key_of[p], {}) | {SUM: total} for p, total in sums.items()})


class FusedOptimizer(torch.optim.Optimizer):
    """A subclass gives the constructor's arguments, and may also derive from the class that it replaces."""

    _recipe: Recipe

    param_groups = _hosts.param_groups
    state = _hosts.state
    defaults = _hosts.defaults
    grad_scale = _scaler.refused_attribute("grad_scale")
    found_inf = _scaler.refused_attribute("found_inf")

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __init__(self, params: ParamsT, defaults: dict[str, Any], norm_group: Any) -> None:
        _settings.tidy(self._recipe, defaults)
        # Checkpoint templates follow the keys of the groups, so this one exists only while it is on.
        if not _settings.has_lazy_rows(defaults):
            del defaults["lazy_rows"]
        _settings.check_new_group(self._recipe, defaults, defaults, 0)
        # Only a schedule may end a rounding error below zero.
        for key in ("lr", "weight_decay")[: 1 + isinstance(self._recipe.rule, BuiltInRule)]:
            if not _options.on_a_device(defaults[key]):
                _options.non_negative(key, _settings.number(defaults[key]))
        self._span = NormSpan(norm_group)
        # PyTorch's Adam would come next. Its constructor only checks, and refuses whole numbers as betas.
        torch.optim.Optimizer.__init__(self, params, defaults)
        self._start()

    def _start(self) -> None:
        """Sets up what is not pickled."""
        self._reference = weakref.ref(self)
        self._lock = new_lock(self)
        self._stepper = Stepper(self._recipe, self._span)
        self._scaler = _scaler.ScalerWatch()
        self._exports = Exports(self._recipe)
        self._last_step: StepResult | None = None
        self._mode: Mode | None = None
        # On a GPU this count is a tensor there, since reading a step's result would wait.
        self._skipped_in_backward: Any = 0

    def _unwrapped(self) -> Any:
        """The object to assign to. Lightning's wrappers derive from this class, and forward only reads."""
        return self if "_stepper" in self.__dict__ else self._reference()

    def __getstate__(self) -> dict[str, Any]:
        self._exports.take_up_edits()
        pickled = super().__getstate__()
        if self._mode and (sums := self._mode.pending_sums()):
            pickled["state"] = state = copy.copy(self.state)
            state.update({param: state.get(param, {}) | {SUM: total} for param, total in sums.items()})
        if (norm_group := self._span.norm_group) is None:
            return pickled
        if not isinstance(norm_group, str):
            raise pickle.PicklingError(
                "an optimizer whose norm_group is a process group cannot be pickled or copied; save its "
                "state_dict()"
            )
        return pickled | {"norm_group": norm_group}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        norm_group = state.pop("norm_group", None)
        if "_stepper" not in self.__dict__:
            self._span = NormSpan(norm_group)
            self._start()
        self._stepper.forget_table()
        # PyTorch's loader comes here too, and its Adam would take a lone sum for a damaged entry.
        entries = ((param, entry) for param, entry in state["state"].items() if isinstance(entry, dict))
        sums = {param: entry.pop(SUM) for param, entry in entries if SUM in entry}
        super().__setstate__(state)
        if self._mode:
            self._mode.forget()
            self._mode.retire_if_idle()
        if sums:
            Accumulation.resume(self, sums)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As PyTorch's. The group takes the clips and the skip from those already there."""
        if isinstance(param_group, dict):
            groups = self.param_groups
            in_force = self.defaults | _settings.shared_in_force(groups)
            # During construction, one group's clip is no reason to clip the others.
            inherited = in_force if hasattr(self, "_stepper") else self.defaults
            _settings.tidy(self._recipe, param_group)
            whole = inherited | param_group
            _settings.check_new_group(self._recipe, whole, in_force if groups else whole, len(groups))
            # ZeroRedundancyOptimizer repeats the constructor's keywords in every group.
            if param_group.get("norm_group", self._span.norm_group) != self._span.norm_group:
                raise ValueError("norm_group spans all groups, so give it to the constructor")
            param_group.update(whole)
        super().add_param_group(param_group)
        if mode := getattr(self, "_mode", None):
            with self._lock:
                mode.follow_params()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As PyTorch's. It also drops the sums of `accumulate_in_backward`."""
        if self._mode:
            with self._lock:
                self._mode.zero_grad()
        super().zero_grad(set_to_none)

    def accumulate_in_backward(self, model: torch.nn.Module) -> Handle:
        """Adds each finished gradient to a float32 sum, measures that in the same pass, and frees it.

        `step` then uses the sums, and `zero_grad` drops them. The optimizer must have a clip, which may be
        infinite. The handle's `remove()` ends the mode, and the handle is also a context manager.

        Args:
            model: The module that is called, with any DistributedDataParallel wrapper.
        """
        with self._lock:
            return Accumulation.turn_on(self._unwrapped(), model)

    def step_in_backward(self, model: torch.nn.Module) -> Handle:
        """Steps each tensor as autograd finishes its gradient, so that the gradients are never all held.

        Call `step` after each backward pass, to close the step. The optimizer must have `clip_value`,
        `clip_tensor_norm` or an infinite `clip_global_norm`. The handle is as for `accumulate_in_backward`.
        """
        with self._lock:
            return Stepping.turn_on(self._unwrapped(), model)

    @property
    def skipped_steps(self) -> int:
        """How many steps of this object were skipped, by itself or by GradScaler. On a GPU it waits."""
        with self._lock:
            self._take_scalers_skip()
            if twins := self._stepper.twins:
                twins.pull()
            own = int(self._stepper.record["skipped_steps"][0])
            return own + int(self._skipped_in_backward) + self._scaler.skips

    @property
    def last_step(self) -> StepResult | None:
        """What the latest step did, or None before the first. A step that GradScaler skipped counts."""
        self._take_scalers_skip()
        return self._last_step

    @last_step.setter
    def last_step(self, result: StepResult | None) -> None:
        self._take_scalers_skip()
        self._unwrapped()._last_step = result

    def _take_scalers_skip(self) -> None:
        if self._scaler.take_skip():
            clips = _settings.shared_in_force(self.param_groups)
            has_norm = any(clips.get(key) is not None for key in ("clip_tensor_norm", "clip_global_norm"))
            self._unwrapped()._last_step = skipped_result(has_norm)

    @property
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step_supports_amp_scaling(self) -> bool:
        """False, so that GradScaler unscales and skips by itself. _scaler.py explains the side effects."""
        self._take_scalers_skip()
        caller = self._scaler.note_caller()
        if caller and self._mode:
            self._scaler.call = None
            self._mode.refuse_scaler()
        self._scaler.widen_gradients(params_in(self.param_groups))
        # A rank that skipped alone would be missing from the all-reduce of the others' norm.
        if caller and self._span.sums_over_ranks:
            shared = _settings.shared_in_force(self.param_groups)
            if any(shared.get(key) for key in ("clip_tensor_norm", "clip_global_norm", "skip_nonfinite")):
                self._scaler.share_overflow(*caller, self._span.on_any_rank)
        return False

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, _: bool) -> None:
        """Programs set this attribute to False, which it already is."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _fused_step(self, grad_multiplier: Any, known_norm: Any) -> None:
        with self._lock:
            if self._scaler.call is not None:
                self._take_scalers_skip()
                self._scaler.note_step()
            if self._exports.outstanding:
                self._exports.take_up_edits()
            # These attributes' properties look at their caller, which takes longer than a tiny step.
            attributes = self.__dict__
            if not (groups := attributes["param_groups"]):
                return
            if self._mode:
                self._last_step = self._mode.step(grad_multiplier, known_norm)
                return
            if _plain.mutation_is_watched():
                _plain.announce_writes(param for param in params_in(groups) if param.grad is not None)
            self._last_step = self._stepper.step(
                groups, attributes["defaults"], attributes["state"], grad_multiplier, known_norm
            )

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        grad_multiplier: float | torch.Tensor = 1.0,
        known_norm: float | torch.Tensor | None = None,
    ) -> Any:
        """Takes one step, after calling `closure` if there is one, and returns what that returned.

        Args:
            grad_multiplier: Scales the gradients before any clip, as 1 / loss scale does.
            known_norm: The global norm of the gradients as stored, over all ranks and any other optimizers.
                The step then measures nothing, clips by this norm, and skips if it is not finite.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._fused_step(grad_multiplier, known_norm)
        return loss

    def master_weights(self, model: torch.nn.Module) -> dict[str, Any]:
        """Like `model.state_dict()`, with this optimizer's parameters as float32 copies of their masters.

        Export these, since 16-bit weights lack the updates that are smaller than their spacing. Parameters
        that are float64 or complex keep their dtype, and DTensors stay sharded.
        """
        with self._lock:
            self._exports.take_up_edits()
            return _masters.master_weights(model, self)

    def set_master_weights(self, model: torch.nn.Module, state: Mapping[str, Any]) -> None:
        """Loads a dict like that of `master_weights` into `model`, and into the masters of its weights.

        It works before the first step. If a name or a shape does not fit, it raises and changes nothing.
        """
        with self._lock:
            self._exports.take_up_edits()
            _settings.complete(self.param_groups, self.defaults)
            _masters.set_master_weights(model, self, state)

    def state_dict(self) -> dict[str, Any]:
        """As PyTorch's, and always loadable with `weights_only=True`.

        Under `torch.distributed` each bfloat16 residual is an int32 copy, and a DTensor's 8-bit moments are
        bfloat16 copies. What is loaded into these copies reaches the optimizer, as with the live tensors.
        """
        with (
            self._lock,
            self.register_state_dict_post_hook(self._exports.convert, prepend=True),
            self.register_state_dict_post_hook(_add_pending_sums, prepend=True),
        ):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes up a state of this class or of the one that it replaces, at this optimizer's precision.

        A setting that is stored replaces the present one, except that `master_bits` and `moment_bits` stay,
        and that no clip or skip is switched off. Named parameters get the state that was saved under their
        names.
        """
        # The conversion is the last pre-hook, so that it sees what the user's own hooks made.
        with self._lock, self.register_load_state_dict_pre_hook(_loading.convert):
            self._exports.take_up_edits()
            super().load_state_dict(state_dict)
