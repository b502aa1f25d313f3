"""Private: what the two backward modes share: hooks that take each gradient as autograd finishes it."""

import abc
import contextlib
import gc
import weakref
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from torch.nn.parallel import DistributedDataParallel

from ..._arrays.reader import identical
from ..._engine.results import StepResult
from .. import _settings
from .._roster import names_in, params_in
from .._sharding import is_dtensor


class _Hook:
    """Holds its mode weakly, so that an optimizer which was dropped takes no more gradients."""

    def __init__(self, mode: "Mode") -> None:
        self.mode = weakref.ref(mode)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, param: Any) -> None:
        if (mode := self.mode()) is None or param.grad is None:
            return
        if is_dtensor(param) and param.is_cpu and param.device_mesh.device_type == "cuda":
            # Under CPUOffloadPolicy, some versions of FSDP2 call hooks before the copy has arrived.
            torch.cuda.current_stream().synchronize()
        with mode.optimizer._lock:
            mode.take(param)


def _is_taken(param: Any) -> bool:
    hooks = (param._post_accumulate_grad_hooks or {}).values()
    return any(isinstance(hook, _Hook) and hook.mode() is not None for hook in hooks)


def reconnect_hooks(param: Any) -> None:
    """`torch.utils.swap_tensors`, which `Module.to` may use, leaves a parameter's hooks listed but idle."""
    if hooks := param._post_accumulate_grad_hooks:
        param._post_accumulate_grad_hooks = hooks


def _register(param: Any, hook: _Hook) -> Any:
    """A frozen parameter gets its hook too, since it may be unfrozen later."""
    trainable = param.requires_grad
    try:
        handle = param.requires_grad_().register_post_accumulate_grad_hook(hook)
        reconnect_hooks(param)
        return handle
    finally:
        param.requires_grad_(trainable)


class Handle:
    """Ends a backward mode, through `remove()` or at the end of a `with` block."""

    def __init__(self, mode: "Mode", hooks: contextlib.ExitStack) -> None:
        self._mode, self._hooks = weakref.ref(mode), hooks

    def remove(self) -> None:
        """Gradients go to `.grad` again. What the mode has taken already still belongs to the next step."""
        if (mode := self._mode()) is None:
            self._hooks.close()
        elif mode.hooks is self._hooks:
            with mode.optimizer._lock:
                mode.unhook()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


class Mode(abc.ABC):
    """An optimizer keeps one in `_mode` for as long as it has hooks, or holds part of a step.

    Callers hold the optimizer's lock.
    """

    # For errors: the optimizer's method that turns the mode on, and what to do in place of GradScaler.
    method: ClassVar[str]
    without_scaler: ClassVar[str]

    def __init__(self, optimizer: Any) -> None:
        self.optimizer: Any = weakref.proxy(optimizer)
        self.hooks: contextlib.ExitStack | None = None
        # The optimizer's parameters in order, and what errors call each.
        self.listed: tuple[torch.Tensor, ...] = ()
        self.names: dict[torch.Tensor, str] = {}
        self.wrappers: list[Any] = []
        self._model_names: dict[torch.Tensor, str] = {}
        self._hooked: dict[torch.Tensor, Any] = {}

    @property
    @abc.abstractmethod
    def is_pending(self) -> bool:
        """Whether gradients have been taken since the last step."""

    @abc.abstractmethod
    def check(self) -> None:
        """Raises if the optimizer's settings or the ranks do not allow this mode."""

    @abc.abstractmethod
    def take(self, param: torch.Tensor) -> None:
        """Uses `param.grad`, and frees it."""

    @abc.abstractmethod
    def step(self, grad_multiplier: Any, known_norm: Any) -> StepResult: ...

    @abc.abstractmethod
    def forget(self) -> None:
        """Drops what is pending, because a load has replaced the state."""

    def pending_sums(self) -> Mapping[torch.Tensor, torch.Tensor]:
        """What a state dict or a pickle must hold beside the state."""
        return {}

    def check_can_resume_sums(self) -> None:  # noqa: B027
        """Raises, before a load, if the mode has no use for pending sums."""

    def watch(self, model: torch.nn.Module, hooks: contextlib.ExitStack) -> None:  # noqa: B027
        """Adds the hooks that the mode needs on modules."""

    def params_changed(self, listed: tuple[torch.Tensor, ...]) -> None:  # noqa: B027
        """Follows a change of the optimizer's parameters."""

    def zero_grad(self) -> None:  # noqa: B027
        """The mode's part of the optimizer's method."""

    def retire_if_idle(self) -> None:
        if self.hooks is None and not self.is_pending:
            self.optimizer._mode = None

    def follow_params(self) -> None:
        """Takes up changes to the parameter groups, and hooks new parameters."""
        listed = params_in(self.optimizer.param_groups)
        if not identical(listed, self.listed):
            named = zip(listed, names_in(self.optimizer.param_groups), strict=True)
            self.names = {param: self._model_names.get(param, name) for param, name in named}
            self.params_changed(listed)
            if self.hooks is not None:
                self._hook_params()
            self.listed = listed

    def _new_params(self) -> list[torch.Tensor]:
        new = [p for p in self.names if p not in self._hooked and (p.is_floating_point() or p.is_complex())]
        if any(map(_is_taken, new)):
            gc.collect()  # the other optimizer may only be waiting for this
            if taken := next((self.names[param] for param in new if _is_taken(param)), None):
                raise RuntimeError(
                    f"another optimizer takes the gradient of {taken!r} during backward; call remove() on "
                    "its handle, or delete it"
                )
        return new

    def _hook_params(self) -> None:
        for param in [param for param in self._hooked if param not in self.names]:
            self._hooked.pop(param).remove()
        hook = _Hook(self)
        for param in self._new_params():
            self._hooked[param] = _register(param, hook)

    def unhook(self) -> None:
        while self._hooked:
            self._hooked.popitem()[1].remove()
        if self.hooks is not None:
            self.hooks.close()
        self.hooks = None
        self.retire_if_idle()

    @classmethod
    def turn_on(cls, optimizer: Any, model: torch.nn.Module) -> Handle:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"{cls.method} takes the module that is called, not {type(model).__name__}")
        # Lightning's wrapper inherits the optimizer's methods, but leaves the step to the one inside.
        while "_mode" not in vars(optimizer):
            optimizer = optimizer.optimizer
        mode: Mode = optimizer._mode or cls(optimizer)
        if mode.hooks is not None:
            raise RuntimeError(f"{mode.method} is on already; call remove() on its handle first")
        if not isinstance(mode, cls):
            raise RuntimeError(f"{mode.method} has taken gradients for the next step; call step() first")
        _settings.complete(optimizer.param_groups, optimizer.defaults)
        if all(_settings.shared_in_force(optimizer.param_groups)[key] is None for key in _settings.CLIPS):
            raise ValueError(
                f"{cls.method} frees each gradient, so a clip of your own would find nothing; give the "
                'optimizer its clip, or clip_global_norm=float("inf") to run unclipped'
            )
        mode._model_names = {param: name for name, param in model.named_parameters()}
        mode.follow_params()
        # After a forward pass, FSDP2's modules may show other parameters than the shards that are trained.
        if not any(param in mode._model_names or is_dtensor(param) for param in mode.listed):
            raise ValueError("the model has none of this optimizer's parameters")
        # The model may itself be wrapped, by torch.compile for example.
        mode.wrappers = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
        mode.check()
        optimizer._mode, mode.hooks = mode, contextlib.ExitStack()
        try:
            mode._hook_params()
            mode.watch(model, mode.hooks)
        except BaseException:
            mode.unhook()
            raise
        return Handle(mode, mode.hooks)

    def refuse_scaler(self) -> None:
        raise RuntimeError(f"GradScaler needs .grad, which {self.method} frees; {self.without_scaler}")
