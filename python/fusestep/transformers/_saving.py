"""Private: makes `Trainer.save_model` write the float32 masters of 16-bit weights."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers.utils import CONFIG_NAME

from ..torch._masters import shown_in_state_dicts
from ..torch._roster import params_in
from ..torch._sharding import is_flat_shard
from ..torch._state import MASTER_DTYPES

_NARROW = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def _narrow_params(optimizer: Any) -> set[torch.Tensor]:
    """The weights that have masters. DeepSpeed's optimizer has none, and FSDP1's have no names."""
    params = params_in(optimizer.param_groups) if optimizer else ()
    return {param for param in params if param.dtype in _NARROW.values() and not is_flat_shard(param)}


def _declare_float32(config: Path) -> None:
    """`from_pretrained` would otherwise round the masters to the dtype that the config names."""

    def widened(section: dict[str, Any]) -> dict[str, Any]:
        return section | {"dtype": "float32"} if str(section.get("dtype")) in _NARROW else section

    if config.exists():
        settings = json.loads(config.read_text("utf-8"), object_hook=widened)
        config.write_text(json.dumps(settings, indent=2) + "\n", "utf-8")


def export_masters(trainer: Any, current_optimizer: Callable[[], Any]) -> None:
    """Wraps the trainer's `save_model`, and its load of the best checkpoint."""
    save, load_best = trainer.save_model, trainer._load_best_model
    exporting = False

    def save_model(output_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        nonlocal exporting
        # A checkpoint that can be resumed has the low bits in its optimizer's state. push_to_hub makes an
        # internal call too, without a folder, and may do so from inside the user's own.
        is_checkpoint = output_dir is not None and kwargs.get("_internal_call", False)
        params = _narrow_params(optimizer := current_optimizer())
        if not params or (is_checkpoint and not trainer.args.save_only_model):
            return save(output_dir, *args, **kwargs)
        nested, exporting = exporting, True
        try:
            with (
                contextlib.nullcontext() if nested else shown_in_state_dicts(trainer.model, optimizer, params)
            ):
                result = save(output_dir, *args, **kwargs)
        finally:
            exporting = nested
        if trainer.args.should_save:
            _declare_float32(Path(trainer.args.output_dir if output_dir is None else output_dir, CONFIG_NAME))
        return result

    def load_best_model() -> None:
        load_best()
        # The low bits of the last step do not belong to the best checkpoint's weights.
        if params := _narrow_params(optimizer := current_optimizer()):
            for param in params:
                for key in MASTER_DTYPES:
                    optimizer.state.get(param, {}).pop(key, None)
            trainer._load_optimizer_and_scheduler(trainer.state.best_model_checkpoint)

    trainer.save_model, trainer._load_best_model = save_model, load_best_model
