"""Private: verifies that the ranks hold the same gradients, when no `norm_group` says that they do not.

A collective would hang a rank that steps alone, so the ranks post their norms in the process group's store.
An optimizer has no name that the ranks share. A posting therefore counts as confirmed when a peer posts an
equal one, and as refuted when a peer has posted only others by the end of a short wait.
"""

import json
import math
import os
import time
import weakref
from typing import Any, NamedTuple

import torch.distributed as dist

# How long a rank waits for its peers. One that comes later still finds the posting, and compares it.
PATIENCE_SECONDS = 5.0
# A rank that has already waited in vain is probably alone again.
_SHORT_PATIENCE_SECONDS = 0.25
# Replicas that compute a gradient separately, as in tensor parallelism, may round it differently.
_TOLERANCE = 1e-5


class _Posting(NamedTuple):
    serial: int  # in its rank's sequence
    norms: list[float]

    def equals(self, other: "_Posting") -> bool:
        return all(
            math.isclose(a, b, rel_tol=_TOLERANCE) for a, b in zip(self.norms, other.norms, strict=True)
        )


class _Peer:
    """The postings of this rank and of one other that have not been paired yet."""

    def __init__(self, rank: int, postings_read: int) -> None:
        self.rank, self.postings_read = rank, postings_read
        self.ours: list[_Posting] = []
        self.theirs: list[_Posting] = []

    def pair(self) -> None:
        for mine in list(self.ours):
            if match := next(filter(mine.equals, self.theirs), None):
                # Unpaired postings from before a pair were made by optimizers that step alone.
                del self.ours[: self.ours.index(mine) + 1], self.theirs[: self.theirs.index(match) + 1]


class _Board:
    """This process's view of the postings, shared by its optimizers.

    The counts of postings are in the store too, since torchrun's store outlives a destroyed process group.
    """

    def __init__(self) -> None:
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = dist.PrefixStore(  # type: ignore[attr-defined]
            f"fusestep/norms/{attempt}", dist.distributed_c10d._get_default_store()
        )
        self._rank, size = dist.get_rank(), dist.get_world_size()
        # Distances that are powers of two reach across every axis of a mesh, with little traffic.
        ranks = [(self._rank + 2**k) % size for k in range((size - 1).bit_length())]
        self._peers = [_Peer(rank, self._count(f"read/{rank}", 0)) for rank in ranks]
        self.waited_in_vain = False

    def _count(self, what: str, increase: int) -> int:
        return int(self._store.add(f"{self._rank}/{what}", increase))

    def post(self, norms: list[float]) -> _Posting:
        posting = _Posting(self._count("posted", 1) - 1, norms)
        self._store.set(f"{self._rank}/{posting.serial}", json.dumps(norms))
        for peer in self._peers:
            peer.ours.append(posting)
        return posting

    def unconfirmed_by(self, posting: _Posting) -> list[_Peer]:
        for peer in self._peers:
            while self._store.check([key := f"{peer.rank}/{peer.postings_read}"]):
                peer.theirs.append(_Posting(peer.postings_read, json.loads(self._store.get(key))))
                peer.postings_read = self._count(f"read/{peer.rank}", 1)
            peer.pair()
        return [peer for peer in self._peers if posting in peer.ours]

    def refute(self, posting: _Posting, peer: _Peer) -> str:
        """Describes the difference, and leaves the description for the peer, which may have moved on."""
        theirs = peer.theirs[-1]
        ours, other = next(
            pair for pair in zip(posting.norms, theirs.norms, strict=True) if pair[0] != pair[1]
        )
        difference = f"{ours:.7g} on rank {self._rank} but {other:.7g} on rank {peer.rank}"
        self._store.set(f"{peer.rank}/{theirs.serial}/refuted", difference)
        return difference

    def refutation(self, posting: _Posting) -> str | None:
        key = f"{self._rank}/{posting.serial}/refuted"
        return self._store.get(key).decode() if self._store.check([key]) else None

    def forget(self, posting: _Posting) -> None:
        for peer in self.unconfirmed_by(posting):
            peer.ours.clear()
            peer.theirs.clear()


_boards: weakref.WeakKeyDictionary[Any, _Board] = weakref.WeakKeyDictionary()


def _board() -> _Board:
    if (world := dist.group.WORLD) not in _boards:
        _boards[world] = _Board()
    return _boards[world]


def has_peers() -> bool:
    # The "fake" back end runs one process as if it were many, to estimate memory.
    return (
        dist.is_available()
        and dist.is_initialized()
        and dist.get_world_size() > 1
        and dist.get_backend() != "fake"
    )


class ReplicaCheck:
    """One optimizer's comparison. It ends once finite, non-zero norms have been confirmed."""

    def __init__(self) -> None:
        self._confirmed = self._alone = False
        self._unanswered: _Posting | None = None
        self._steps_unanswered = 0
        self._difference: str | None = None

    def wants_norms(self) -> bool:
        """Whether this step must call `compare`. Raises if the ranks are known to differ."""
        if self._confirmed or not has_peers():
            return False
        if self._unanswered and not self._difference:
            self._steps_unanswered += 1
            # Asking at steps 1, 2, 4 and so on costs a rank that is truly alone next to nothing.
            if self._steps_unanswered.bit_count() == 1:
                self._difference = _board().refutation(self._unanswered)
        self._raise_if_refuted()
        return self._unanswered is None

    def compare(self, norms: list[float], conclusive: bool) -> None:
        """Equal norms are `conclusive` unless they are zero or not finite, which different tensors can be."""
        if self._alone and not conclusive:
            return
        board = _board()
        posting = board.post([norm if math.isfinite(norm) else math.inf for norm in norms])
        start, pause = time.monotonic(), 1e-4
        while (silent := board.unconfirmed_by(posting)) and not (difference := board.refutation(posting)):
            rival = next((peer for peer in silent if peer.theirs), None)
            patience = _SHORT_PATIENCE_SECONDS if board.waited_in_vain and not rival else PATIENCE_SECONDS
            if (self._alone and not rival) or time.monotonic() - start > patience:
                difference = board.refute(posting, rival) if rival else None
                break
            time.sleep(pause := min(2 * pause, 0.1))

        if not silent:
            self._confirmed, self._alone, board.waited_in_vain = conclusive, False, False
        elif difference:
            self._difference = difference
            board.forget(posting)
            self._raise_if_refuted()
        else:
            self._alone = board.waited_in_vain = True
            self._unanswered = posting if conclusive else None

    def _raise_if_refuted(self) -> None:
        if self._difference:
            raise RuntimeError(
                f"the gradient norm is {self._difference}, so a clip or a skip would cover one rank alone. "
                'If the ranks hold different parts of one model, pass norm_group="world" or their process '
                'group; if each trains on its own, pass norm_group="self"'
            )
