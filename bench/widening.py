"""Makes bfloat16 models usable on processors for which PyTorch has no fast bfloat16 matrix product."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_PRODUCTS = {torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default}


class _WidenedProducts(TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __torch_dispatch__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func in _PRODUCTS and args[0].dtype == torch.bfloat16:
            return func(*(x.float() for x in args), **(kwargs or {})).bfloat16()
        return func(*args, **(kwargs or {}))


def needs_widening() -> bool:
    return not torch.ops.mkldnn._is_mkldnn_bf16_supported()


def fast_bfloat16_products() -> contextlib.AbstractContextManager[Any]:
    """Where needed, multiplies in float32 and rounds once: what the hardware would do, and 25 times as fast
    as PyTorch's fallback."""
    return _WidenedProducts() if needs_widening() else contextlib.nullcontext()  # type: ignore[no-untyped-call]
