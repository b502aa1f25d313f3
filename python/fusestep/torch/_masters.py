"""Private: reads and sets the full-precision weights that 16-bit parameters hold with their state."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from . import _compact, _settings, _state
from ._allocation import serial_in_forked_child
from ._plain import plain, unwrapped
from ._roster import params_in
from ._sharding import is_dtensor, is_flat_shard, placed_like, sharded_like


@contextlib.contextmanager
def shown_in_state_dicts(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, params: set[torch.Tensor]
) -> Iterator[None]:
    """Within it, `state_dict()` of the model or of a part has a copy of the master for each of `params`.

    Each module swaps its own parameters, before any wrapper renames or gathers them. Tied weights stay tied.
    """

    @functools.cache
    def master(param: torch.Tensor) -> torch.Tensor:
        full = _state.full_weight(param, optimizer.state.get(param, {}))
        # A GPU may have no room for a float32 copy of the model. Shards are gathered there, so they stay.
        return full if is_dtensor(full) else full.cpu()

    def swap(module: torch.nn.Module, saved: dict[str, Any], prefix: str, _: object) -> None:
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
            if param not in params or (shown := saved.get(prefix + name)) is None:
                continue
            if not plain(shown).is_set_to(plain(param)):
                raise ValueError(
                    f"{type(module).__name__} saves {prefix + name!r} in a form of its own, so its master "
                    "cannot take that place"
                )
            saved[prefix + name] = master(param)

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            handle = hooks.enter_context(module._register_state_dict_hook(swap))  # type: ignore[no-untyped-call]
            module._state_dict_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]
        yield


def _names(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer
) -> tuple[dict[str, Any], dict[Any, list[str]]]:
    """The model's state, and the names under which each of the optimizer's parameters appears in it."""
    if any(map(is_flat_shard, params_in(optimizer.param_groups))):
        raise ValueError(
            "FullyShardedDataParallel flattens its parameters, so their masters have no names; keep its "
            "weights in float32 with its own mixed precision, or use fully_shard"
        )
    own, live = set(params_in(optimizer.param_groups)), model.state_dict(keep_vars=True)
    names: dict[Any, list[str]] = {}
    for name, value in live.items():
        if isinstance(value, torch.Tensor) and value in own:
            names.setdefault(value, []).append(name)
    for name, param in model.named_parameters():
        if param in own and param not in names:
            raise ValueError(
                f"the model's state_dict() does not hold {name!r} as it is, so it has no place for a master"
            )
    if not names:
        raise ValueError("the model has none of this optimizer's parameters")
    return live, names


def master_weights(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    state, names = _names(model, optimizer)
    for name, value in state.items():
        if isinstance(value, torch.Tensor):
            state[name] = value.detach()
    with serial_in_forked_child():
        for param, its_names in names.items():
            state.update(dict.fromkeys(its_names, _state.full_weight(param, optimizer.state.get(param, {}))))
    return state


def _check_value(value: Any, live: Any, name: str) -> None:
    if not isinstance(live, torch.Tensor):
        return
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"state[{name!r}] must be a tensor, not {type(value).__name__}")
    if value.shape != live.shape:
        raise ValueError(
            f"state[{name!r}] has shape {tuple(value.shape)}, but the model's has {tuple(live.shape)}"
        )
    if value.is_meta or live.is_meta:
        raise ValueError(f"{name!r} is on the meta device, where it has no values")
    if value.is_complex() and not live.is_complex():
        raise TypeError(f"state[{name!r}] is complex, but the model's is {live.dtype}")
    if is_dtensor(value) and not is_dtensor(live):
        raise TypeError(f"state[{name!r}] is a DTensor, but the model's is not; pass its full_tensor()")


def _placed(value: Any, live: Any, name: str) -> Any:
    if not is_dtensor(live):
        return value
    return placed_like(live, value, f"state[{name!r}]") if is_dtensor(value) else sharded_like(live, value)


@torch.no_grad()
def set_weight(param: torch.Tensor, entry: Mapping[str, Any], value: torch.Tensor) -> None:
    """Writes `value`, which is placed like the parameter, to the parameter and to any master in `entry`."""
    master = next((entry[key] for key in _state.MASTER_DTYPES if key in entry), None)
    if master is None:
        param.copy_(value)
        return
    source = unwrapped(value).detach().to(_state.full_dtype(param), copy=True)
    _compact.cast(source, param, target_master=master)
    torch.autograd.graph.increment_version(param)


def set_master_weights(model: torch.nn.Module, optimizer: Any, state: Mapping[str, Any]) -> None:
    live, names = _names(model, optimizer)
    if unknown := [name for name in state if name not in live]:
        raise ValueError(f"the model has no {unknown[0]!r}, which the state holds")
    # A file may hold a tied weight under only one of its names.
    given = {param: next(filter(state.__contains__, its), None) for param, its in names.items()}
    if missing := [names[param][0] for param, name in given.items() if name is None]:
        raise ValueError(f"the state lacks {missing[0]!r}, which this optimizer trains")
    for name, value in state.items():
        _check_value(value, live[name], name)

    settings = _settings.read(optimizer._recipe, optimizer.param_groups)
    forms = {
        param: settings.form(index)
        for index, group in enumerate(optimizer.param_groups)
        for param in group["params"]
    }
    # Whole entries, and for all parameters: distributed checkpoints take any state for a complete template.
    needs_state = any(param.dtype.itemsize == 2 or param.dtype == torch.complex32 for param in names)
    with serial_in_forked_child():
        entries = {
            param: _state.fitted(param, entry, form, names.get(param, ["another model's"])[0])
            for param, form in forms.items()
            if (entry := optimizer.state.get(param, {})) or (needs_state and param.requires_grad)
        }
        values = {name: _placed(value, live[name], name) for name, value in state.items()}
        owned = {name for its in names.values() for name in its}
        model.load_state_dict({name: values[name] for name in values if name not in owned}, strict=False)
        for param, entry in entries.items():
            _state.install(param, optimizer.state.setdefault(param, {}), entry)
        for param, its_name in given.items():
            set_weight(param, entries.get(param, {}), values[str(its_name)])
