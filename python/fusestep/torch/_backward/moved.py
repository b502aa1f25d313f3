"""Private: stops activation checkpointing from recomputing a layer with a weight that has been stepped.

Autograd waits for every use of a weight that leads to a gradient, but not for a detached one. It checks the
versions of tensors that it saved, while a recomputation reads the weight afresh and would notice nothing. So
from its step until the optimizer's `step`, a parameter has a class that sees each read.
"""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any

import torch


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_recomputing() -> bool:
    """Hooks may read a moved weight, even those of the backward pass that a reentrant checkpoint starts.

    Other libraries recompute in the `backward` of an `autograd.Function`.
    """
    frame: FrameType | None = sys._getframe() if torch._C._current_graph_task_id() >= 0 else None
    while frame is not None and (module := frame.f_globals.get("__name__")) != "torch.autograd":
        if module == "torch.utils.checkpoint" or frame.f_code.co_qualname.startswith("BackwardCFunction."):
            return True
        frame = frame.f_back
    return False


def _reads_values(name: str, args: Sequence[Any], result: Any) -> bool:
    """A layer may well take only the shape, the dtype or the device from another layer's weight."""
    if name in ("to", "type_as"):
        return isinstance(args[0], _Moved)
    if name.startswith("new_") or name.endswith("_like"):
        return False
    parts = result if isinstance(result, tuple | list) else [result]
    return name in ("item", "tolist", "numpy") or any(isinstance(part, torch.Tensor) for part in parts)


class _Moved(torch.nn.Parameter):
    unmoved_class: Any

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], _: object, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        if _is_recomputing() and _reads_values(getattr(func, "__name__", ""), args, result):
            raise RuntimeError(
                "a checkpointed layer is being recomputed with a weight that step_in_backward has stepped "
                "already, so its gradients would be wrong. Call step() after each backward pass, checkpoint "
                "shared weights with use_reentrant=False, or for detached ones use accumulate_in_backward"
            )
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        unmark(duplicate := super().__deepcopy__(memo))  # type: ignore[no-untyped-call]
        return duplicate


@functools.cache
def _moved_class(kind: Any) -> Any:
    """A class with operations of its own stays. FSDP2's layers compute with gathered copies in any case."""
    if (
        issubclass(kind, torch.nn.Parameter)
        and kind.__torch_function__ is torch.nn.Parameter.__torch_function__
    ):
        return type(f"Moved{kind.__name__}", (_Moved, kind), {"unmoved_class": kind})
    return kind


def mark(param: torch.Tensor) -> None:
    param.__class__ = _moved_class(type(param))


def unmark(param: torch.Tensor) -> None:
    if isinstance(param, _Moved):
        param.__class__ = param.unmoved_class
