"""Private: checks hyper-parameters, and arranges them into groups."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from .._arrays import device_of
from .._arrays.errors import mixed_devices
from .._arrays.structure import Structure, is_array, is_one_value
from ..kernels.devices import Device, DeviceScalar
from ..kernels.limits import FLOAT64_SLACK, LEAST_EPS, ROUNDING_SLACK
from ..kernels.protocol import Clipping, Scalar
from ..kernels.tables import AnyGroup, Array, Group, Groups

T = TypeVar("T")


def unwrap(value: Any) -> Any:
    """The Python number in a NumPy scalar, or in a 0-d array of any library. Other values pass."""
    if not (is_array(value) or hasattr(value, "__array__")):
        return value
    shape = getattr(value, "shape", None)
    if shape is not None and tuple(shape):
        return value
    if hasattr(value, "item"):
        return value.item() if shape is not None else value
    array = np.asarray(value) if hasattr(value, "__array__") else np.from_dlpack(value)
    return value if array.ndim else array.item()


def is_held(value: Any) -> bool:
    """Whether a number lies in an array, whose owner may change it in place."""
    return not isinstance(value, numbers.Number | np.generic)


def real(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    number = unwrap(value)
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(number).__name__}")
    try:
        return float(number)
    except OverflowError:
        raise ValueError(f"{name} is too large for a float") from None


def finite(name: str, value: Any) -> float:
    if not math.isfinite(number := real(name, value)):
        raise ValueError(f"{name} must be finite, not {number}")
    return number


def non_negative(name: str, value: Any) -> float:
    if not 0 <= (number := real(name, value)) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, not {number}")
    return number


def scheduled(name: str, value: Any) -> float:
    """A learning rate or a weight decay that may come from a schedule, which can end just below zero."""
    number = real(name, value)
    if -ROUNDING_SLACK <= number < 0 and (number >= -FLOAT64_SLACK or float(np.float32(number)) == number):
        return 0.0
    return non_negative(name, number)


def check_precision(
    eps: float, weight_decay: float, *, float64: bool, eight_bit: bool, eps_name: str = "eps"
) -> None:
    """Refuses what the C library refuses for the arithmetic's precision, for steps that run without it."""
    arithmetic = "float64" if float64 else "float32"
    least, rounded = LEAST_EPS[arithmetic], np.dtype(arithmetic).type
    with np.errstate(over="ignore", under="ignore"):
        for name, value in ((eps_name, eps), ("weight_decay", weight_decay)):
            if np.isinf(rounded(value)):
                raise ValueError(f"{name} is too large for {arithmetic}: {value}")
        if rounded(eps) < rounded(least) and (eps > 0 or eight_bit):
            raise ValueError(
                f"{eps_name} is {eps}, which is too small for {'8-bit' if eight_bit else arithmetic} "
                f"moments: tiny gradients would take steps that are far too long. Use {least} or more"
            )


def beta(name: str, value: Any) -> float:
    if not 0 <= (number := real(name, value)) < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, not {number}")
    return number


def on_a_device(value: Any) -> bool:
    return isinstance(value, DeviceScalar) or device_of(value) is not None


def scalar(name: str, value: Any, device: Device | None, check: Callable[[str, Any], float]) -> Scalar:
    """Checks a number for a call on `device`. One that already lies there is left to the kernel to check."""
    if type(value) is float or not on_a_device(value):
        return check(name, value)
    if not isinstance(value, DeviceScalar) and (math.prod(value.shape) != 1 or "complex" in str(value.dtype)):
        raise TypeError(f"{name} must be one real number, not {value.dtype} of shape {tuple(value.shape)}")
    if device is None:
        return check(name, float(value) if isinstance(value, DeviceScalar) else value.item())
    if (its := value._device if isinstance(value, DeviceScalar) else device_of(value)) != device:
        raise mixed_devices(name, its, "the tensors' memory", device)
    return (
        value if isinstance(value, DeviceScalar) else DeviceScalar(device, device.converted(value, "float64"))
    )


def multiplier(name: str, value: Any, device: Device | None) -> Scalar:
    """A finite `scalar`. Every small call has one, so the usual case comes first."""
    return value if type(value) is float and value - value == 0 else scalar(name, value, device, finite)


def integer(name: str, value: Any, low: int, high: int) -> int:
    number = unwrap(value)
    if isinstance(number, bool) or not isinstance(number, int):
        raise TypeError(f"{name} must be an integer, not {type(number).__name__}")
    if not low <= number <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {number}")
    return number


def flag(name: str, value: Any) -> bool:
    if type(value) is not bool and not (isinstance(unwrap(value), int) and value in (0, 1)):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def threshold(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if (number := real(name, value)) == 0:
        raise ValueError(f"{name} of 0 would zero every gradient; use None to turn clipping off")
    if not number > 0:
        raise ValueError(f"{name} must be positive, not {number}")
    return number


def clipping(clip_value: Any, clip_tensor_norm: Any, clip_global_norm: Any) -> Clipping:
    if clip_tensor_norm is not None and clip_global_norm is not None:
        raise ValueError("clip_tensor_norm and clip_global_norm exclude each other")
    return Clipping(
        threshold("clip_value", clip_value),
        threshold("clip_tensor_norm", clip_tensor_norm),
        threshold("clip_global_norm", clip_global_norm),
    )


def seed(value: Any) -> int:
    return integer("seed", value, 0, 2**64 - 1)


def _norm(name: str, value: Any) -> float:
    """A norm may be infinite or NaN, which makes the step skip."""
    if (number := real(name, value)) < 0:
        raise ValueError(f"{name} must not be negative, not {number}")
    return number


def known_norm(value: Any, clips: Clipping, device: Device | None) -> Scalar | None:
    if value is None:
        return None
    if clips.value is not None or clips.tensor_norm is not None:
        raise ValueError(
            "known_norm cannot be used with clip_value or clip_tensor_norm, which need other norms"
        )
    return scalar("known_norm", value, device, _norm)


def base_group(betas: Any, eps: Any, eps_style: Any, amsgrad: bool) -> Group:
    try:
        first, second = betas
    except (TypeError, ValueError):
        raise ValueError(f"betas must be two numbers, not {betas!r}") from None
    beta1, beta2 = beta("betas[0]", first), beta("betas[1]", second)
    if eps_style not in ("torch", "keras"):
        raise ValueError(f"eps_style must be 'torch' or 'keras', not {eps_style!r}")
    return Group(beta1, beta2, non_negative("eps", eps), 0.0, keras_eps=eps_style == "keras", amsgrad=amsgrad)


def per_tensor(name: str, value: Any, structure: Structure, check: Callable[[str, Any], T]) -> list[T]:
    """One value for each tensor, from one for all or from an argument structured like them."""
    if is_one_value(value):
        return [check(name, value)] * structure.length
    entries = structure.match(name, value.tolist() if is_array(value) else value, spreads=True)
    return [check(structure.label(name, index), entry) for index, entry in enumerate(entries)]


def structured(
    name: str, value: Any, structure: Structure, check: Callable[[str, Any], float] = non_negative
) -> Any:
    """A checked copy of a setting that is one number, or one for each tensor."""
    return (
        check(name, value)
        if is_one_value(value)
        else structure.pack(per_tensor(name, value, structure, check))
    )


def make_groups(
    rates: Sequence[float], settings: Sequence[T], group_for: Callable[[T], AnyGroup]
) -> tuple[Groups, Array]:
    """One group for each distinct pair of a tensor's rate and its other settings, and each group's rate."""
    pairs = list(zip(rates, settings, strict=True))
    index_of = {pair: index for index, pair in enumerate(dict.fromkeys(pairs))}
    groups = Groups([group_for(own) for _, own in index_of], list(map(index_of.__getitem__, pairs)))
    return groups, np.array([rate for rate, _ in index_of])
