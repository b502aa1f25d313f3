"""Private: recognises training frameworks by the call stack, where they offer an optimizer no hook.

Each case would otherwise lose a setting in silence, or fail on a valid checkpoint. tests/hosts and
tests/pytorch run every one against the real package.
"""

import itertools
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

import torch

from . import _loading, _settings, _state

# Enough for a host's own layers, a scheduler's wrapper, PyTorch's hooks and a subclass.
_MAX_DEPTH = 24


def _callers() -> Iterator[FrameType]:
    return (frame for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe(2)), _MAX_DEPTH))


def callers_named(function: str) -> Iterator[Mapping[str, Any]]:
    """The local variables of each nearby caller of this name, innermost first."""
    return (frame.f_locals for frame in _callers() if frame.f_code.co_name == function)


def is_called_from(package: str) -> bool:
    return any(frame.f_globals.get("__name__", "").startswith(package + ".") for frame in _callers())


def refuse_deepspeed_partitions(settings: _settings.Settings) -> None:
    """DeepSpeed hands an optimizer flat partitions, and under ZeRO calls `step` once for each of them."""
    for frame in _callers():
        if not frame.f_globals.get("__name__", "").startswith("deepspeed.runtime."):
            continue
        host = frame.f_locals.get("self")
        partitions = getattr(host, "bit16_groups", None) or getattr(host, "fp16_groups", ())
        one_at_a_time = frame.f_code.co_name == "_optimizer_step" and len(partitions) > 1
        flattened = bool(partitions) or hasattr(host, "bf16_groups")
        if one_at_a_time or (flattened and settings.clipping.tensor_norm is not None):
            raise ValueError(
                "DeepSpeed steps flat partitions of the model, so a clip by norm or skip_nonfinite would "
                'cover the wrong elements; remove it, and set "gradient_clipping" in DeepSpeed\'s config'
            )


def _watched(name: str, **readers: Callable[[Any, Any, Mapping[str, Any]], Any]) -> property:
    """An attribute that a function named in `readers` sees as `its_entry(optimizer, value, its_variables)`.

    The value stays in the instance's `__dict__`, which PyTorch's `__setstate__` writes directly.
    """

    def get(optimizer: Any) -> Any:
        if name not in optimizer.__dict__:
            raise AttributeError(name)
        value = optimizer.__dict__[name]
        if torch.compiler.is_compiling() or (frame := sys._getframe(1)).f_code.co_name not in readers:
            return value
        return readers[frame.f_code.co_name](optimizer, value, frame.f_locals)

    return property(
        get, lambda optimizer, value: optimizer.__dict__.update({name: value}), doc="As PyTorch's."
    )


def _groups_as_saved(_: Any, groups: Any, variables: Mapping[str, Any]) -> Any:
    """Without those of our settings that PyTorch's class never saved, whose look-up would raise KeyError."""
    saved = {key.rpartition(".")[2] for key in variables["state_dict"]}
    return [
        {
            key: value
            for key, value in group.items()
            if key in saved or key not in (*_settings.ADDED, "lazy_rows")
        }
        for group in groups
    ]


def _state_as_saved(optimizer: Any, state: Any, variables: Mapping[str, Any]) -> Any:
    """The keys of the saved entry, which may be in another format than the live one."""
    param, prefix = variables["param"], f"state.{variables['fqn']}."
    keys = _state.all_keys(optimizer._recipe)
    others = [key for key in state.get(param, ()) if key not in keys]
    saved = [key for key in keys if prefix + key in variables["state_dict"]]
    return {param: dict.fromkeys(saved + others)}


def _groups_to_unscale(optimizer: Any, groups: Any, _: Mapping[str, Any]) -> Any:
    """`GradScaler.unscale_` reads nothing else of an optimizer before it refuses float16 gradients."""
    optimizer._scaler.widen_gradients(param for group in groups for param in group["params"])
    return groups


def _groups_to_overwrite(optimizer: Any, groups: Any, variables: Mapping[str, Any]) -> Any:
    """ZeroRedundancyOptimizer loads into its own groups, and reads these only to copy its own over them."""
    module = sys.modules.get("torch.distributed.optim")
    host: Any = variables.get("self")
    if module and isinstance(host, module.ZeroRedundancyOptimizer) and host.optim is optimizer:
        merged = _loading.merged_groups(optimizer, host.param_groups, {})
        for hosts_group, group in zip(host.param_groups, merged, strict=True):
            hosts_group.update({key: group[key] for key in optimizer.defaults})
    return groups


def _refuse_replacement(optimizer: Any, defaults: Any, _: Mapping[str, Any]) -> Any:
    if any(
        group.get(key) for group in optimizer.param_groups for key in (*_settings.SHARED, *_settings.BITS)
    ):
        raise ValueError(
            "Accelerate is about to replace fusestep.torch.AdamW by DeepSpeedCPUAdam, which ignores its "
            'clips and formats; set "zero_force_ds_cpu_optimizer": false and '
            '"zero_allow_untested_optimizer": true in DeepSpeed\'s config'
        )
    return defaults


# torch.distributed.checkpoint reads from a flattened state exactly the keys that the optimizer has.
param_groups = _watched(
    "param_groups",
    _unflatten_optim_state_dict=_groups_as_saved,
    _unscale_grads_=_groups_to_unscale,
    load_state_dict=_groups_to_overwrite,
)
state = _watched("state", _unflatten_optim_state_dict=_state_as_saved)
defaults = _watched("defaults", map_pytorch_optim_to_deepspeed=_refuse_replacement)
