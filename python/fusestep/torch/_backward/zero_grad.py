"""Private: lets `model.zero_grad()` reach sums that are not in `.grad`. PyTorch has no hook for that."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch


class _ZeroGrad:
    """An attribute of one module, in place of its class's method."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module, self.former = module, vars(module).get("zero_grad")
        self.listeners: list[Callable[[], None]] = []

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        for listener in list(self.listeners):
            listener()
        (self.former or functools.partial(type(self.module).zero_grad, self.module))(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module, such as a moving average, must not drop the original's sums."""
        return functools.partial, (type(self.module).zero_grad, self.module)

    def remove(self, listener: Callable[[], None]) -> None:
        self.listeners.remove(listener)
        if not self.listeners and vars(self.module).get("zero_grad") is self:
            del vars(self.module)["zero_grad"]
            if self.former:
                vars(self.module)["zero_grad"] = self.former


def listen(module: torch.nn.Module, listener: Callable[[], None], undo: contextlib.ExitStack) -> None:
    # Through vars(), because torch.compile's wrapper forwards assignments to the module inside.
    if not isinstance(method := vars(module).get("zero_grad"), _ZeroGrad):
        method = vars(module)["zero_grad"] = _ZeroGrad(module)
    method.listeners.append(listener)
    undo.callback(method.remove, listener)
