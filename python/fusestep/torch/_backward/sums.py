"""Private: the full-precision gradient sums of one optimizer's parameters, and their measures."""

import contextlib
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from ..._arrays import device_of
from ..._arrays.errors import mixed_devices
from ..._engine.arguments import RowSum
from ..._engine.engine import Engine
from ...kernels.tables import Tally
from .. import _threads
from .._allocation import empty_like
from .._plain import plain, readable
from .._sharding import placed_like
from .._state import full_dtype


class _Sum(NamedTuple):
    place: int
    name: str
    tensor: torch.Tensor
    adder: RowSum

    def fits(self, param: torch.Tensor) -> bool:
        tensor = self.tensor
        return (tensor.shape, tensor.device, tensor.dtype) == (param.shape, param.device, full_dtype(param))


class Sums:
    """A parameter's sum is allocated at its first gradient, and kept. The tally says which sums are pending.

    On a GPU the tally is on the device, where reading it would wait, so the host keeps a copy of its counts.
    """

    def __init__(self) -> None:
        self._engine = Engine(None)
        self._sums: dict[torch.Tensor, _Sum] = {}
        self._places: dict[torch.Tensor, tuple[int, str]] = {}
        self._tally = Tally(1)

    @property
    def is_pending(self) -> bool:
        return bool(self._tally.terms.any())

    def holds(self, param: torch.Tensor) -> bool:
        return (its := self._sums.get(param)) is not None and bool(self._tally.terms[its.place])

    def pending(self) -> dict[torch.Tensor, torch.Tensor]:
        """The live sums, shaped and sharded like their parameters."""
        return {param: its.tensor for param, its in self._sums.items() if self._tally.terms[its.place]}

    def rearrange(self, places: dict[torch.Tensor, tuple[int, str]], count: int) -> None:
        """Starts again with each parameter's place among `count` and its name, and keeps pending sums."""
        new = Sums()
        new._places, new._tally = places, Tally(count)
        for param, total in self.pending().items():
            if param in places:
                new.add(param, total.to(param.device))
        self.__dict__ = new.__dict__

    def _allocate(self, param: torch.Tensor) -> _Sum:
        place, name = self._places[param]
        if (device := device_of(plain(param))) is not None:
            device.refuse_capture(
                "a first gradient allocates its sum", "take one step outside the graph first"
            )
        if device != (present := self._tally.twins and self._tally.twins.device):
            if other := next(iter(self._sums.values()), None):
                raise mixed_devices(repr(name), device, repr(other.name), present)
            self._tally = Tally(len(self._tally.terms), device)
        with torch.inference_mode(False):
            tensor = empty_like(param, full_dtype(param))
        adder = RowSum(self._engine, repr(name), plain(tensor), self._tally.part(place))
        its = self._sums[param] = _Sum(place, name, tensor, adder)
        return its

    def _sum_for(self, param: torch.Tensor) -> _Sum:
        if (its := self._sums.get(param)) is not None and its.fits(param):
            return its
        # Any other sum shows whether the whole model has moved to another device.
        if its is not None or not all(old.fits(owner) for owner, old in islice(self._sums.items(), 1)):
            self.rearrange(self._places, len(self._tally.terms))
        return self._sums.get(param) or self._allocate(param)

    def add(self, param: torch.Tensor, grad: torch.Tensor) -> None:
        its = self._sum_for(param)
        self._engine.use_threads(_threads.current())
        its.adder.add(readable(placed_like(param, grad, f"the gradient of {its.name!r}")))
        if self._tally.twins is not None:
            self._tally.terms[its.place] += 1

    def drop(self, params: Iterable[torch.Tensor] | None = None) -> None:
        """Those of `params`, or all."""
        tally, count = self._tally, len(self._tally.terms)
        places = [self._sums[param].place for param in filter(self.holds, params or ())]
        if params is None or len(places) == np.count_nonzero(tally.terms):
            tally.clear()
            return
        for place in places:
            # The tally's words are a run each of sums of squares, of largest magnitudes and of counts.
            words = slice(place, 3 * count, count)
            if tally.twins is not None:
                tally.twins.vector(tally.words).view(torch.int64)[words].zero_()
            tally.words[words] = 0

    @contextlib.contextmanager
    def used_up(self, measured: bool) -> Iterator[tuple[list[torch.Tensor | None], Tally | None]]:
        """Goes around a step. It gives each place's pending sum, and with `measured` their tally."""
        if not all(its.fits(param) for param, its in self._sums.items()):
            self.rearrange(self._places, len(self._tally.terms))
        tally = self._tally
        tensors: list[torch.Tensor | None] = [None] * len(tally.terms)
        for its in self._sums.values():
            if tally.terms[its.place]:
                tensors[its.place] = its.tensor
        measured = measured and self.is_pending
        yield tensors, tally if measured else None
        if measured:
            tally.words.fill(
                0
            )  # the step has emptied the tally itself, which leaves a GPU's copy on the host
        else:
            tally.clear()
