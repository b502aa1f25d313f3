"""Private: the lock of an optimizer, and what becomes of it in a forked child."""

import os
import threading
import weakref
from contextlib import AbstractContextManager
from typing import Any, NoReturn

_owners: weakref.WeakSet[Any] = weakref.WeakSet()


class _Abandoned(AbstractContextManager[Any]):
    def __enter__(self) -> NoReturn:
        raise RuntimeError(
            "this process was forked while another thread was using the optimizer, so its state may be "
            "half written"
        )

    def __exit__(self, *_: object) -> None:
        pass


def new_lock(owner: object) -> AbstractContextManager[Any]:
    """Makes `owner._lock`, which is reentrant because a schedule or a hook may read the optimizer."""
    _owners.add(owner)
    return threading.RLock()


def _abandon_held_locks() -> None:
    """The thread that holds a lock does not exist in a forked child, which would wait for it for ever."""
    for owner in list(_owners):
        if not hasattr(getattr(owner, "_lock", None), "acquire"):
            continue
        if owner._lock.acquire(blocking=False):
            owner._lock.release()
        else:
            owner._lock = _Abandoned()


os.register_at_fork(after_in_child=_abandon_held_locks)
