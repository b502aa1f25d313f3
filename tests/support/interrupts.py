"""Ctrl-C at a chosen line of the package."""

import contextlib
import functools
import itertools
import linecache
import os
import sys

import fusestep as fs

_PACKAGE = os.path.dirname(fs.__file__)


@functools.cache
def _can_be_interrupted(file, line):
    """A bare `try:` and the exit of a `with` are traced outside any handler, but never receive a signal."""
    return not linecache.getline(file, line).lstrip().startswith(("with ", "try:"))


@contextlib.contextmanager
def interrupt_at(position, part=""):
    """Raises KeyboardInterrupt before the `position`th line of the package, or of one `part` of it.

    Yields a list that gets the place.
    """
    folder = os.path.join(_PACKAGE, part)
    countdown, place = itertools.count(position, -1), []

    def trace(frame, event, _):
        file, line = frame.f_code.co_filename, frame.f_lineno
        if not file.startswith(folder):
            return None
        if event == "line" and _can_be_interrupted(file, line) and next(countdown) == 0:
            place.append(f"{file}:{line}")
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield place
    except KeyboardInterrupt:
        if not place:
            raise
    else:
        assert not place, f"the interrupt at {place} was swallowed"
    finally:
        sys.settrace(previous)
