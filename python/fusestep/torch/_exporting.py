"""Private: turns the live state into a state dict that checkpoints can save, gather and reshard."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from . import _compact, _settings
from ._compact import CODES, SCALES
from ._plain import plain
from ._recipes import Recipe
from ._sharding import is_dtensor


class _Copy:
    """A tensor that a state dict holds in place of live state, and the way to write its edits back."""

    def __init__(self, tensor: torch.Tensor, write_back: Callable[[torch.Tensor], object]) -> None:
        # Detached tensors share the memory and the version counters, without keeping `tensor` alive.
        self._wrapper, self._part = tensor.detach(), plain(tensor).detach()
        self._write_back = write_back
        self._seen = self._versions()

    def _versions(self) -> tuple[int, int]:
        return self._wrapper._version, self._part._version

    def take_up_edits(self) -> None:
        if (versions := self._versions()) != self._seen:
            self._write_back(self._part)
            self._seen = versions


class Exports:
    """The copies in one optimizer's state dicts.

    `torch.distributed.checkpoint.load` writes into a state dict's tensors, and counts on their being the
    optimizer's own. So an edited copy is written back before the state is next used, or when it is dropped.
    """

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.outstanding: dict[_Copy, None] = {}

    def take_up_edits(self) -> None:
        for copy in list(self.outstanding):
            copy.take_up_edits()

    def _release(self, copy: _Copy) -> None:
        copy.take_up_edits()
        del self.outstanding[copy]

    def _lend(self, tensor: torch.Tensor, write_back: Callable[[torch.Tensor], object]) -> torch.Tensor:
        copy = _Copy(tensor, write_back)
        self.outstanding[copy] = None
        weakref.finalize(plain(tensor), self._release, copy).atexit = False
        return tensor

    def _entry(self, live: Any) -> Any:
        if not isinstance(live, dict):
            return live
        entry = dict(live)
        # No collective takes int16.
        if "residual" in entry and torch.distributed.is_available() and torch.distributed.is_initialized():
            residual = entry["residual"]
            entry["residual"] = self._lend(residual.to(torch.int32, copy=True), plain(residual).copy_)
        for key in self._recipe.keys.values():
            # A plain moment beside codes was set by a host, and replaces them.
            if key + CODES not in entry or not (key in entry or is_dtensor(entry[key + CODES])):
                continue
            codes, scales = entry.pop(key + CODES), entry.pop(key + SCALES)
            if key not in entry:
                # A shard's blocks depend on the number of ranks. bfloat16 holds their values exactly.
                encode = functools.partial(
                    _compact.convert, source_scales=None, target=codes, target_scales=scales
                )
                entry[key] = self._lend(_compact.decoded(codes, scales), encode)
        same = entry.keys() == live.keys() and all(entry[key] is live[key] for key in entry)
        return live if same else entry

    @torch.inference_mode(False)
    def convert(self, _: object, saved: dict[str, Any]) -> None:
        """A post-hook of `state_dict`."""
        self.take_up_edits()
        saved["state"] = {key: self._entry(entry) for key, entry in saved["state"].items()}
        saved["param_groups"] = [_settings.stored(self._recipe, group) for group in saved["param_groups"]]
