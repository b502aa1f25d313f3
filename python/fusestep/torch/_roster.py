"""Private: which parameters `param_groups` list, in which groups and under which names."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from .._arrays.reader import identical
from ._settings import ParamGroups, Settings
from ._sharding import Sharding, is_flat_shard


class _Nobody:
    """Stands in a place that has no parameter of its own, and so never has a gradient."""

    grad = None


def names_in(param_groups: ParamGroups) -> list[str]:
    """What errors call each parameter."""
    names: list[str] = []
    for index, group in enumerate(param_groups):
        given = group.get("param_names", ())
        count = len(group["params"])
        names += given if len(given) == count else (f"group {index}, parameter {i}" for i in range(count))
    return names


def params_in(param_groups: ParamGroups) -> tuple[torch.Tensor, ...]:
    return tuple(itertools.chain.from_iterable(group["params"] for group in param_groups))


def _outline(settings: Settings) -> tuple[object, ...]:
    """The settings that decide which state there is, and which shards can be measured."""
    clipping = settings.clipping
    slots = [group.slots for group in settings.groups]
    return slots, settings.bits, settings.measures, clipping.tensor_norm is None


class Roster:
    """A place for each listed parameter, and a spare last one in which other ranks' norm can travel.

    A tied weight may be listed twice. Only its first place is its own, so that it is updated once.
    """

    def __init__(self, param_groups: ParamGroups, settings: Settings) -> None:
        self._settings, self._outline = settings, _outline(settings)
        self._groups = [tuple(group["params"]) for group in param_groups]
        self.listed = listed = params_in(param_groups)
        self.place_of = {id(param): place for place, param in reversed(list(enumerate(listed)))}
        self.params: tuple[Any, ...] = (
            *(param if self.place_of[id(param)] == place else _Nobody for place, param in enumerate(listed)),
            _Nobody,
        )
        self.names = [*names_in(param_groups), ""]
        groups = [index for index, params in enumerate(self._groups) for _ in params]
        is_float64 = [param.dtype in (torch.float64, torch.complex128) for param in listed]
        # The spare place is like the first, so that the same settings are within its limits.
        self.group_of_place = groups + (groups[:1] or [0])
        self.is_float64 = is_float64 + (is_float64[:1] or [False])
        self.sharding = Sharding.of(listed)
        self.has_shards = bool(self.sharding) or any(map(is_flat_shard, listed))

    def is_true_of(self, param_groups: ParamGroups, settings: Settings) -> bool:
        if settings is not self._settings:
            if _outline(settings) != self._outline:
                return False
            self._settings = settings
        for group, before in zip(param_groups, self._groups, strict=True):
            if not identical(group["params"], before):
                return False
        return True

    def norms_by_param(self, places: Sequence[int], norms: list[float]) -> dict[Any, float] | None:
        """A shard's own norm is not its tensor's, and adding the others' would take a collective."""
        if self.has_shards:
            return None
        params = map(self.params.__getitem__, places)
        return {param: norm for param, norm in zip(params, norms, strict=True) if param is not _Nobody}
