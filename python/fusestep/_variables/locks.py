"""Private: the locks that make each read, write and step of a variable happen at one instant."""

import operator
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")
Lock = Any

_RLock: Any = type(threading.RLock())
_lock_of = operator.attrgetter("_lock")
_every_lock: set[weakref.ref[Lock]] = set()


def new_variable_lock() -> Lock:
    lock = threading.RLock()
    _every_lock.add(weakref.ref(lock, _every_lock.discard))
    return lock


def locks_of(variables: Iterable[Any]) -> list[Lock]:
    """The locks of these unwrapped variables and their slots, sorted so that no two threads deadlock."""
    return sorted(set(map(_lock_of, variables)), key=id)


def holding(locks: list[Lock], action: Callable[[], T]) -> T:
    """Calls `action` with `locks`, from `locks_of`, held. No exception from a signal handler leaves one held.

    A handler can run between any two Python calls. So one C call takes the locks and notes them, and one C
    call releases them, which a context manager written in Python could not promise.
    """
    held: list[Lock] = []
    releases = map(_RLock.release, held)
    try:
        held.extend(filter(_RLock.acquire, locks))
        return action()
    finally:
        any(releases)


class _Forking(threading.local):
    """A fork waits for other threads' writes, so that the child gets whole values and no lock is held."""

    def __init__(self) -> None:
        self.held: list[Lock] = []


_forking = _Forking()


def _before_fork() -> None:
    living = filter(None, map(operator.call, list(_every_lock)))
    _forking.held.extend(filter(_RLock.acquire, sorted(living, key=id)))


def _after_fork() -> None:
    while _forking.held:
        _forking.held.pop().release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
