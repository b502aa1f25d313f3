"""Private: the full-precision gradient sums of one optimizer's parameters, and their measures."""

import contextlib
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
import torch

from ... import _arrays
from ..._arrays import device_of
from ..._arrays.errors import mixed_devices
from ..._engine.arguments import RowSum
from ..._engine.engine import Engine
from ..._engine.sparse import Reading, read_grads
from ..._engine.sparse_sums import SparseSums
from ...kernels.tables import Tally
from .. import _threads
from .._allocation import empty_like
from .._plain import plain, readable
from .._sharding import placed_like
from .._state import full_dtype


class _Sum:
    """One parameter's sum. It gets dense memory at its first dense term. `tally` is its part."""

    def __init__(self, engine: Engine, param: torch.Tensor, place: int, name: str, tally: Tally) -> None:
        self.place, self.name, self._engine, self._tally = place, name, engine, tally
        self._form = param.shape, param.device, full_dtype(param)
        self._sparse = SparseSums(tally)
        self._dense: tuple[torch.Tensor, RowSum] | None = None

    def fits(self, param: torch.Tensor) -> bool:
        return self._form == (param.shape, param.device, full_dtype(param))

    def _dense_sum(self, param: torch.Tensor) -> tuple[torch.Tensor, RowSum]:
        if self._dense is None:
            with torch.inference_mode(False):
                tensor = empty_like(param, full_dtype(param))
            self._dense = tensor, RowSum(self._engine, repr(self.name), plain(tensor), self._tally)
        return self._dense

    def add(self, param: torch.Tensor, grad: torch.Tensor) -> None:
        if not (self._sparse or grad.is_sparse):
            self._dense_sum(param)[1].add(grad)
            return
        like = _arrays.read(repr(self.name), plain(param))
        blank = _arrays.blank_column(f"the gradient of {self.name!r}", like.structure)
        grads, sparse = read_grads(self._engine, blank, grad, like, Reading())
        self._sparse.add(
            self._engine,
            like,
            grads,
            sparse or {},
            lambda rows: [plain(self._dense_sum(param)[0]) for _ in rows],
        )

    def tensor(self) -> torch.Tensor:
        """For a sum that has a term."""
        if self._sparse and (rows := self._sparse.totals(self._engine).get(0)):
            indices, values = torch.from_numpy(rows.indices[None]), torch.from_numpy(rows.values)
            return torch.sparse_coo_tensor(
                indices, values, self._form[0], device="cpu", is_coalesced=True, check_invariants=False
            )
        assert self._dense is not None, "a sum that is not sparse is dense"
        return self._dense[0]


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
        """The live sums, shaped and sharded like their parameters. That of sparse gradients is sparse."""
        return {param: its.tensor() for param, its in self._sums.items() if self._tally.terms[its.place]}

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
        its = self._sums[param] = _Sum(self._engine, param, place, name, self._tally.part(place))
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
        its.add(param, readable(placed_like(param, grad, f"the gradient of {its.name!r}")))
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
                tensors[its.place] = its.tensor()
        measured = measured and self.is_pending
        yield tensors, tally if measured else None
        if measured:
            # The step has emptied the tally itself, but not the host's copy of a GPU's.
            tally.words.fill(0)
        else:
            tally.clear()
