"""Private: turns a saved state dict into one that PyTorch's loader takes over without casting or mixing."""

import collections
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..rules import adam, sgd
from . import _settings, _state
from ._compact import CODES
from ._recipes import ADAMW, Recipe
from ._roster import names_in, params_in
from ._sharding import is_flat_shard

# What DDP, torch.compile, FSDP1 and activation checkpointing add to a parameter's name.
_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
# What shows that a state is of one of PyTorch's classes: a key of its entries, or else keys of its groups.
# RMSprop has a momentum buffer too, so only the groups tell an SGD.
_MARKS = {adam: ("exp_avg_sq", ("betas", "eps")), sgd: ("", ("momentum", "dampening"))}


def _refuse_other_optimizers(
    recipe: Recipe, saved_groups: _settings.ParamGroups, saved_state: Mapping[Any, Any]
) -> None:
    """An SGD may keep no state at all, so only its groups give it away."""
    for group in saved_groups:
        if group.get("rule") != recipe.name:
            found = f"the rule {group['rule']}" if "rule" in group else "an optimizer that names no rule"
            raise ValueError(
                f"the saved state is of {found}, but this optimizer's is {recipe.name or recipe.title}"
            )
    if recipe.name is not None:
        return
    state_key, group_keys = _MARKS[recipe.rule]
    entries = (entry for entry in saved_state.values() if isinstance(entry, Mapping))
    if any({state_key, state_key + CODES} & entry.keys() for entry in entries if state_key):
        return
    for index, group in enumerate(saved_groups):
        if "lr" in group and (missing := [key for key in group_keys if key not in group]):
            raise ValueError(
                f"saved parameter group {index} lacks {' and '.join(missing)}, so the state is not "
                f"{recipe.title}'s, and its rate would not suit; start this optimizer without it"
            )


def _merged_group(
    recipe: Recipe, live: Mapping[str, Any], saved: Mapping[str, Any], defaults: Mapping[str, Any]
) -> dict[str, Any]:
    present = {key: live.get(key, default) for key, default in defaults.items()}
    group = present | dict(saved) | {key: present[key] for key in _settings.BITS}
    if recipe is ADAMW:  # as in PyTorch's AdamW, a state of Adam goes on with decoupled decay
        group["decoupled_weight_decay"] = True
    for key in _settings.SHARED:
        if present[key] and _settings.number(group[key]) in (None, False, math.inf):
            group[key] = present[key]
    if group["clip_tensor_norm"] is not None and group["clip_global_norm"] is not None:
        ours, theirs = sorted(("clip_tensor_norm", "clip_global_norm"), key=lambda key: present[key] is None)
        if _settings.number(group[theirs]) != math.inf:
            raise ValueError(
                f"the saved state clips by {theirs} and this optimizer by {ours}, which exclude each other; "
                f"set {theirs} to None in the saved groups, or build the optimizer without {ours}"
            )
        group[theirs] = None
    if live.get("lazy_rows"):
        group["lazy_rows"] = live["lazy_rows"]
    if "param_names" in live:
        group["param_names"] = live["param_names"]
    return group


def merged_groups(
    optimizer: Any, saved_groups: _settings.ParamGroups, saved_state: Mapping[Any, Any]
) -> list[dict[str, Any]]:
    """The groups as a load leaves them. It raises for the state of another kind of optimizer."""
    _refuse_other_optimizers(optimizer._recipe, saved_groups, saved_state)
    return [
        _merged_group(optimizer._recipe, live, saved, optimizer.defaults)
        for live, saved in zip(optimizer.param_groups, saved_groups, strict=True)
    ]


def _labels(names: Sequence[str], without_prefix: bool) -> list[tuple[str, int]]:
    """Each name without its wrappers' parts, and how often that name came before."""
    paths = [[part for part in str(name).split(".") if part not in _WRAPPERS] for name in names]
    levels = zip(*(path[:-1] for path in paths), strict=False) if without_prefix else ()
    start = len(list(itertools.takewhile(lambda parts: len(set(parts)) == 1, levels)))
    counters: dict[str, itertools.count[int]] = collections.defaultdict(itertools.count)
    return [(name, next(counters[name])) for name in (".".join(path[start:]) for path in paths)]


def _saved_places(live_groups: _settings.ParamGroups, saved_groups: _settings.ParamGroups) -> Sequence[int]:
    """For each parameter, the place of its state among the saved ones: by name if possible, else in order."""
    in_order = range(len(params := params_in(live_groups)))
    named = all(
        len(group.get("param_names", ())) == len(group["params"]) for group in (*live_groups, *saved_groups)
    )
    # Distributed checkpoints have matched by name already, and leave the saved names in the old order.
    if (
        not named
        or any(map(is_flat_shard, params))
        or any(isinstance(key, str) for key in params_in(saved_groups))
    ):
        return in_order
    live_names, saved_names = names_in(live_groups), names_in(saved_groups)
    group_of = [index for index, group in enumerate(live_groups) for _ in group["params"]]

    def matches(without_prefix: bool) -> dict[int, int]:
        place_of = {label: place for place, label in enumerate(_labels(saved_names, without_prefix))}
        labels = enumerate(_labels(live_names, without_prefix))
        return {place: place_of[label] for place, label in labels if label in place_of}

    found = max(matches(False), matches(True), key=len)
    for place, saved in found.items():
        # Other groups have other rates and schedules, and renamed parameters can only go by their order.
        if group_of[place] != group_of[saved] or (place != saved and len(found) < len(params)):
            raise ValueError(
                f"{live_names[place]!r} is parameter {place}, in group {group_of[place]}, but was saved as "
                f"parameter {saved}, in group {group_of[saved]}; list the parameters in the saved order, or "
                'delete "param_names" from the saved groups to load by position'
            )
    return [found.get(place, place) for place in in_order]


def convert(optimizer: Any, loaded: dict[str, Any]) -> dict[str, Any] | None:
    """A pre-hook of `load_state_dict`. It checks everything, and changes nothing of the optimizer's."""
    live_groups, saved_groups, saved_state = optimizer.param_groups, loaded["param_groups"], loaded["state"]
    if [len(group["params"]) for group in saved_groups] != [len(group["params"]) for group in live_groups]:
        return None  # PyTorch words that error
    groups = merged_groups(optimizer, saved_groups, saved_state)
    entries = (entry for entry in saved_state.values() if isinstance(entry, Mapping))
    if optimizer._mode and any(_state.SUM in entry for entry in entries):
        optimizer._mode.check_can_resume_sums()
    settings = _settings.read(optimizer._recipe, groups)
    _settings.rates(groups)

    keys = params_in(saved_groups)
    listed = set(keys)
    state = {key: value for key, value in saved_state.items() if key not in listed}
    for place, param, form, name in zip(
        _saved_places(live_groups, saved_groups),
        params_in(live_groups),
        [settings.form(index) for index, group in enumerate(groups) for _ in group["params"]],
        names_in(live_groups),
        strict=True,
    ):
        # PyTorch's loader casts an entry to its parameter's dtype, unless the parameter itself is its key.
        if keys[place] in saved_state and param not in state:
            live = optimizer.state.get(param, {})
            state[param] = _state.adopted(param, saved_state[keys[place]], live, form, name)
    return {**loaded, "state": state, "param_groups": groups}
