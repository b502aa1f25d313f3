"""Private module: the classes `AdamW` and `Optimizer`."""

from collections.abc import Callable
from typing import Any

from ..kernels.protocol import Scalar
from ..rules import adamw
from ..rules._rule import Rule, checked_rule
from .optimizer import BaseOptimizer, Keywords


class AdamW(BaseOptimizer):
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
    __slots__ = ()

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
        lazy_rows: bool = False,
        backend: str | None = None,
    ) -> None:
        hyper = {
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "eps_style": eps_style,
        }
        clips, bits = (clip_value, clip_tensor_norm, clip_global_norm), (master_bits, moment_bits)
        keywords = Keywords(adamw, hyper, lr_scale, clips, skip_nonfinite, bits, lazy_rows, backend)
        self._set_up(params, lr, keywords, seed)

    @property
    def betas(self) -> tuple[float, float]:
        """The decay rates of the two moments. Setting them, `eps` or `weight_decay` affects the next step."""
        betas: tuple[float, float] = self._get("betas")
        return betas

    @betas.setter
    def betas(self, betas: tuple[float, float]) -> None:
        self._set("betas", betas)

    @property
    def eps(self) -> Any:
        """What is added to the root of the second moment."""
        return self._get("eps")

    @eps.setter
    def eps(self, eps: float) -> None:
        self._set("eps", eps)

    @property
    def weight_decay(self) -> Any:
        """One number, or a copy of the numbers that are structured like `params`."""
        return self._get("weight_decay")

    @weight_decay.setter
    def weight_decay(self, weight_decay: Any) -> None:
        self._set("weight_decay", weight_decay)

    def moments(self) -> tuple[Any, ...]:
        """Copies of `m` and of `v` at full precision: NumPy arrays, each structured like `params`."""
        with self._lock:
            return self._moments(self._state.slots[:2])


class Optimizer(BaseOptimizer):
    """Any rule of `fusestep.rules` over NumPy, PyTorch or DLPack arrays, with all that `AdamW` has.

    Args:
        hyper: The rule's hyper-parameters. Each is also an attribute, which may be set between steps. One
            that is a number may be structured like `params`.

    The other arguments are as in `AdamW`, except that only `rules.adamw` has C and CUDA kernels.
    """

    __module__ = "fusestep"
    __slots__ = ()

    def __init__(
        self,
        params: Any,
        rule: Rule,
        lr: Scalar | Callable[[int], float] = 1e-3,
        *,
        lr_scale: Any = 1.0,
        clip_value: float | None = None,
        clip_tensor_norm: float | None = None,
        clip_global_norm: float | None = None,
        skip_nonfinite: bool = False,
        master_bits: int | None = None,
        moment_bits: int | None = None,
        seed: int = 0,
        lazy_rows: bool = False,
        backend: str | None = None,
        **hyper: Any,
    ) -> None:
        clips, bits = (clip_value, clip_tensor_norm, clip_global_norm), (master_bits, moment_bits)
        keywords = Keywords(
            checked_rule(rule), hyper, lr_scale, clips, skip_nonfinite, bits, lazy_rows, backend
        )
        self._set_up(params, lr, keywords, seed)

    def _is_hyper(self, name: str) -> bool:
        return not hasattr(type(self), name) and hasattr(self, "_keywords") and name in self._keywords.hyper

    def __getattr__(self, name: str) -> Any:
        if not self._is_hyper(name):
            raise AttributeError(f"this optimizer and its rule have no attribute {name!r}")
        return self._get(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_hyper(name):
            self._set(name, value)
        else:
            super().__setattr__(name, value)
