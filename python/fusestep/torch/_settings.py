"""Private: reads the hyper-parameters in `param_groups`, which anyone may change between steps."""

import decimal
import math
import numbers
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .._arrays import device_of
from .._engine import options as _options
from .._slots.bits import Bits, read_bits
from ..kernels.protocol import Clipping
from ..kernels.tables import AnyGroup
from ._recipes import Form, Recipe

CLIPS = ("clip_value", "clip_tensor_norm", "clip_global_norm")
# One step has one norm and one skip, so the groups must agree on these.
SHARED = (*CLIPS, "skip_nonfinite")
BITS = ("master_bits", "moment_bits")
# The keys that the groups of PyTorch's own classes lack.
ADDED = (*SHARED, *BITS, "seed")
_FLAGS = ("maximize", "differentiable")
# PyTorch's choices of implementation, which matter again when its class loads the state.
_UNUSED_FLAGS = ("foreach", "capturable", "fused")
_KEYS = (*_FLAGS, *ADDED)
_NUMBERS = {"lr", "initial_lr", "lazy_rows", *_KEYS, *_UNUSED_FLAGS}

ParamGroups = Sequence[Mapping[str, Any]]


def number(value: Any) -> Any:
    """The Python number in a scalar of any library, or in an array of one element. Other values pass."""
    if value is None or type(value) in (float, bool, int):
        return value
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        item = value.item() if all(length == 1 for length in value.shape) else value
        return float(item) if isinstance(item, np.floating) else item  # a long double stays one in item()
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real | decimal.Decimal) else _options.unwrap(value)


def _storable(value: Any) -> Any:
    """A group's value in the types that `torch.load(weights_only=True)` accepts, where it has such a form."""
    if isinstance(value, torch.Tensor | bytes):
        return value
    if isinstance(value, np.ndarray):
        return _storable(value.tolist())
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, Mapping):
        return {_storable(key): _storable(item) for key, item in value.items()}
    if isinstance(value, Sequence):
        return (list if isinstance(value, list) else tuple)(map(_storable, value))
    return number(value)


def _is_sequence(recipe: Recipe, key: str) -> bool:
    return isinstance(recipe.defaults[key], tuple | list)


def _single_values(recipe: Recipe) -> set[str]:
    return _NUMBERS | {key for key in recipe.defaults if not _is_sequence(recipe, key)}


def stored(recipe: Recipe, group: Mapping[str, Any]) -> dict[str, Any]:
    """A group as a state dict holds it. ZeroRedundancyOptimizer copies `norm_group` into the groups."""
    return {
        key: _storable(
            number(value) if isinstance(value, np.ndarray) and key in _single_values(recipe) else value
        )
        for key, value in group.items()
        if key != "norm_group"
    }


def tidy(recipe: Recipe, group: dict[str, Any]) -> None:
    """Converts a new group's settings to Python's types, which schedulers can compute with.

    Tensors, arrays and lists stay, since their owner may edit them in place.
    """

    def tidied(value: Any) -> Any:
        return value if isinstance(value, torch.Tensor | np.ndarray) else number(value)

    for key in group.keys() & _single_values(recipe):
        group[key] = tidied(group[key])
    for key in group.keys() & recipe.defaults.keys() - _single_values(recipe):
        if isinstance(values := group[key], Iterable) and not isinstance(
            values, list | str | bytes | Mapping | set | torch.Tensor | np.ndarray
        ):
            group[key] = tuple(x.squeeze() if isinstance(x, torch.Tensor) else tidied(x) for x in values)


class Settings(NamedTuple):
    """Everything but the rates."""

    recipe: Recipe
    groups: list[AnyGroup]
    bits: list[Bits]
    clipping: Clipping
    skip_nonfinite: bool

    def form(self, group: int) -> Form:
        return Form(self.recipe, self.groups[group].slots, self.bits[group])

    @property
    def measures(self) -> bool:
        """Whether a step measures the gradients, and may skip because of them."""
        return self.skip_nonfinite or self.clipping.max_norm is not None


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value := number(value), float) and value.is_integer() else value


def _flag(group: Mapping[str, Any], key: str) -> bool:
    return group.get(key) is not None and _options.flag(key, _whole(group[key]))


def _hyper(recipe: Recipe, group: Mapping[str, Any], key: str) -> Any:
    """The present value of a hyper-parameter, in Python's types."""
    value = group[key]
    if isinstance(recipe.defaults[key], bool):
        return _flag(group, key)
    if not _is_sequence(recipe, key):
        return tuple(map(number, value)) if isinstance(value, tuple | list) else number(value)
    try:
        if isinstance(value, str | bytes | Mapping | set):
            raise TypeError
        return tuple(map(number, value))
    except TypeError:
        count = len(recipe.defaults[key])
        raise TypeError(
            f"{key} must be a sequence of {'two' if count == 2 else count} numbers, not "
            f"{type(value).__name__}"
        ) from None


def _read_groups(recipe: Recipe, param_groups: ParamGroups) -> list[AnyGroup]:
    common = list(map(_read_common, param_groups))
    groups = recipe.groups(
        [{key: _hyper(recipe, group, key) for key in recipe.defaults} for group in param_groups]
    )
    return [group._replace(**fields) for group, fields in zip(groups, common, strict=True)]


def has_lazy_rows(group: Mapping[str, Any]) -> bool:
    return "lazy_rows" in group and _flag(group, "lazy_rows")


def _read_common(group: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that the groups of all rules have."""
    flags = {key: _flag(group, key) for key in (*_FLAGS, *_UNUSED_FLAGS)}
    if flags["differentiable"]:
        raise ValueError("differentiable=True is not supported: the fused step records no graph")
    return {
        "maximize": flags["maximize"],
        "seed": _options.seed(_whole(group["seed"])),
        "lazy_rows": has_lazy_rows(group),
    }


def _read_shared(group: Mapping[str, Any]) -> tuple[Clipping, bool]:
    return _options.clipping(*(number(group[key]) for key in CLIPS)), _flag(group, "skip_nonfinite")


def _read_bits(group: Mapping[str, Any]) -> Bits:
    return read_bits(*(number(group[key]) for key in BITS))


def _check_agreement(first: Mapping[str, Any], group: Mapping[str, Any], index: int) -> None:
    if _read_shared(group) != _read_shared(first):
        key = next(key for key in SHARED if (number(group[key]) or 0) != (number(first[key]) or 0))
        raise ValueError(
            f"{key} is {first[key]} in parameter group 0 but {group[key]} in group {index}; it spans all "
            "groups, so they must agree"
        )


def check_new_group(recipe: Recipe, group: Mapping[str, Any], first: Mapping[str, Any], index: int) -> None:
    """Checks one group, beside the optimizer's first, at a cost that does not grow with their number."""
    _read_groups(recipe, [group]), _read_bits(group), _rate(group)
    _check_agreement(first, group, index)


def read(recipe: Recipe, param_groups: ParamGroups) -> Settings:
    for index, group in enumerate(param_groups[1:], 1):
        _check_agreement(param_groups[0], group, index)
    return Settings(
        recipe,
        _read_groups(recipe, param_groups),
        list(map(_read_bits, param_groups)),
        *_read_shared(param_groups[0]),
    )


def shared_in_force(param_groups: ParamGroups) -> dict[str, Any]:
    """The clips and the skip, which a load or an edit may have changed from the defaults."""
    values: dict[str, Any] = {}
    for group in param_groups:
        values = {key: group[key] for key in SHARED if key in group} | values
        if len(values) == len(SHARED):
            break
    return values


def complete(param_groups: Sequence[dict[str, Any]], defaults: Mapping[str, Any]) -> None:
    """Fills in the groups that a host made by itself, or took from another optimizer."""
    if incomplete := [group for group in param_groups if not group.keys() >= defaults.keys()]:
        values = {**defaults, **shared_in_force(param_groups)}
        for group in incomplete:
            group.update({**values, **group})


def getter_of_stored(recipe: Recipe) -> Callable[[Mapping[str, Any]], Any]:
    """Gives a group's part of `snapshot` if its settings are all of Python's own types, and sooner."""
    always_there = operator.itemgetter(*recipe.defaults, *_KEYS)
    return lambda group: (always_there(group), group.get("lazy_rows"))


def snapshot(recipe: Recipe, param_groups: ParamGroups) -> tuple[Any, ...]:
    """Equal snapshots give equal settings. A tensor may be changed in place, so its value is what counts."""
    return tuple(
        (
            (
                *(_hyper(recipe, group, key) for key in recipe.defaults),
                *(number(group[key]) for key in _KEYS),
            ),
            number(group.get("lazy_rows")),
        )
        for group in param_groups
    )


def _rate(group: Mapping[str, Any]) -> Any:
    if type(lr := group["lr"]) is float and 0 <= lr < math.inf:
        return lr
    if isinstance(lr, torch.Tensor):
        if lr.numel() != 1:
            raise ValueError(f"lr must be one number, not a tensor of shape {tuple(lr.shape)}")
        if device_of(lr) is not None:
            return lr
    return _options.scheduled("lr", number(lr))


def rates(param_groups: ParamGroups) -> list[Any]:
    """Floats, apart from tensors on a GPU, which reading would wait for."""
    return list(map(_rate, param_groups))
