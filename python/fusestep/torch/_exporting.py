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
from ._roster import params_in
from ._sharding import is_dtensor, is_flat_shard
from ._state import MASTER_DTYPES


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

    def _entry(self, live: Any, flat: bool) -> Any:
        """FSDP1 gathers the state of a `flat` shard only if all of it is shaped alike, in one float dtype."""
        if not isinstance(live, dict):
            return live
        entry, moments = dict(live), self._recipe.keys.values()
        if flat:
            narrow = [key for key in (*moments, *MASTER_DTYPES) if getattr(live.get(key), "itemsize", 4) < 4]
            copies = dict.fromkeys(narrow, torch.float32)
        else:
            # No collective takes int16.
            distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
            copies = {"residual": torch.int32} if distributed and "residual" in live else {}
        for key, dtype in copies.items():
            entry[key] = self._lend(live[key].to(dtype, copy=True), plain(live[key]).copy_)
        for key in moments:
            # A plain moment beside codes was set by a host, and replaces them.
            if key + CODES not in entry or not (key in entry or flat or is_dtensor(entry[key + CODES])):
                continue
            codes, scales = entry.pop(key + CODES), entry.pop(key + SCALES)
            if key not in entry:
                # A shard's blocks depend on the number of ranks. bfloat16 holds their values exactly.
                moment = _compact.decoded(codes, scales)
                encode = functools.partial(
                    _compact.convert, source_scales=None, target=codes, target_scales=scales
                )
                entry[key] = self._lend(moment.float() if flat else moment, encode)
        same = entry.keys() == live.keys() and all(entry[key] is live[key] for key in entry)
        return live if same else entry

    @torch.inference_mode(False)
    def convert(self, optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
        """A post-hook of `state_dict`."""
        self.take_up_edits()
        keys = zip(params_in(saved["param_groups"]), params_in(optimizer.param_groups), strict=True)
        flat = {key for key, param in keys if is_flat_shard(param)}
        saved["state"] = {key: self._entry(entry, key in flat) for key, entry in saved["state"].items()}
        saved["param_groups"] = [_settings.stored(self._recipe, group) for group in saved["param_groups"]]
