"""Private: stops activation checkpointing from recomputing a layer with a weight that has been stepped.

Autograd waits for every use of a weight that leads to a gradient, but not for a detached one. It checks the
versions of tensors that it saved, while a recomputation reads the weight afresh and would notice nothing. So
from its step until the optimizer's `step`, a parameter and its aliases have a class that sees each read.
"""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, ClassVar

import torch
from torch.utils._pytree import tree_leaves

from ..._arrays.torch_tensors import advance_versions
from .aliases import Aliases, innermost

_READS_WITHOUT_A_TENSOR_RESULT = {
    *("item", "tolist", "numpy", "equal", "allclose", "__array__", "__dlpack__", "__setitem__"),
    *("__bool__", "__complex__", "__float__", "__int__"),
}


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
    if name == "to" or name.endswith("_as"):
        return isinstance(args[0], _Moved)
    if name == "new" or name.startswith("new_") or name.endswith("_like"):
        return False
    parts = result if isinstance(result, tuple | list) else [result]
    return name in _READS_WITHOUT_A_TENSOR_RESULT or any(isinstance(part, torch.Tensor) for part in parts)


class _Moved(torch.Tensor):
    unmoved_class: Any
    is_ordinary: bool

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], _: object, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        # The compiler cannot follow a change of class, and an ordinary tensor needs none.
        if cls.is_ordinary and torch.compiler.is_compiling():
            with torch._C.DisableTorchFunctionSubclass():
                result = func(*args, **(kwargs or {}))
        else:
            with _in_their_own_classes(tree_leaves((args, kwargs))):
                result = func(*args, **(kwargs or {}))
        if _is_recomputing() and _reads_values(getattr(func, "__name__", ""), args, result):
            raise RuntimeError(
                "a checkpointed layer is being recomputed with a weight that step_in_backward has stepped "
                "already, so its gradients would be wrong. Call step() after each backward pass, checkpoint "
                "shared weights with use_reentrant=False, or for detached ones use accumulate_in_backward"
            )
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.__torch_function__(functools.partial(copy.deepcopy, memo=memo), (), (self,))

    def __reduce_ex__(self, protocol: Any) -> Any:
        with _in_their_own_classes([self]):
            return self.__reduce_ex__(protocol)


@functools.cache
def _moved_class(kind: Any) -> Any:
    if issubclass(kind, _Moved):
        return kind
    is_ordinary = kind is torch.Tensor or kind.__torch_function__ is torch.nn.Parameter.__torch_function__
    return type(f"Moved{kind.__name__}", (_Moved, kind), {"unmoved_class": kind, "is_ordinary": is_ordinary})


@contextlib.contextmanager
def _in_their_own_classes(values: Sequence[Any]) -> Iterator[None]:
    """A subclass with operations of its own must meet its tensors as it made them."""
    marked = [(value, type(value)) for value in values if isinstance(value, _Moved)]
    try:
        for tensor, kind in marked:
            tensor.__class__ = kind.unmoved_class
        yield
    finally:
        for tensor, kind in marked:
            tensor.__class__ = kind
            if id(tensor) not in Marks.all_ids:  # another thread has closed the step meanwhile
                tensor.__class__ = kind.unmoved_class


def require_visible_reads() -> None:
    """A tensor subclass runs `backward()` with the operations of all subclasses turned off, ours included."""
    if not torch._C._is_torch_function_enabled():
        raise RuntimeError(
            "step_in_backward cannot check that no layer reads a weight that has moved, because the loss is "
            "a tensor subclass; call loss.as_subclass(torch.Tensor).backward()"
        )


class Marks:
    """The tensors that show the weights which have moved in the open step."""

    all_ids: ClassVar[set[int]] = set()  # of the tensors that any optimizer has marked

    def __init__(self) -> None:
        self._marked: list[torch.Tensor] = []
        self._aliases = Aliases()

    def add(self, param: torch.Tensor, params: Collection[torch.Tensor]) -> None:
        """Marks `param`, which is one of `params`, with its aliases and any tensor that it wraps."""
        inner = param if type(param) is torch.nn.Parameter else innermost(param)
        if aliases := self._aliases.of(param, inner.untyped_storage(), params):
            # What `.data` gives has a version of its own, by which autograd sees that a saved tensor changed.
            advance_versions(aliases)
        self._marked += (showing := [param, inner, *aliases])
        self.all_ids.update(map(id, showing))
        for tensor in showing:
            tensor.__class__ = _moved_class(type(tensor))  # type: ignore[arg-type]

    def clear(self) -> None:
        """Uses no globals, since it may run as the interpreter exits."""
        self.all_ids.difference_update(map(id, self._marked))
        for tensor in self._marked:
            tensor.__class__ = getattr(type(tensor), "unmoved_class", type(tensor))
        self._marked = []
        self._aliases.end_step()
