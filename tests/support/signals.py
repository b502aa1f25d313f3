"""A real signal at a chosen point of a call, whose handler raises.

Python runs handlers where a function starts and where a C function returns. Those are the points here, as far
as they lie in the package or in a function that it calls directly.
"""

import itertools
import os
import signal
import sys

import fusestep as fs

_PACKAGE = os.path.dirname(fs.__file__)
_MESSAGE = "from a signal handler"


def _is_ours(frame):
    return frame is not None and frame.f_code.co_filename.startswith(_PACKAGE)


def _comes_from_the_handler(error):
    return error is not None and (_MESSAGE in str(error) or _comes_from_the_handler(error.__context__))


def signalled(call, position=None, error=KeyboardInterrupt):
    """Makes the call, with the signal at its `position`th point.

    Returns the number of points passed, the place of the signal and the exception that came out, if any.
    """
    points, places = itertools.count(), []

    def handle(*_):
        raise error(_MESSAGE)

    def watch(frame, event, _):
        reached = _is_ours(frame) or (event == "call" and _is_ours(frame.f_back))
        if event in ("call", "c_return") and reached and next(points) == position:
            places.append(f"{error.__name__} at {frame.f_code.co_filename}:{frame.f_lineno}")
            signal.raise_signal(signal.SIGUSR1)

    raised, previous = None, signal.signal(signal.SIGUSR1, handle)
    sys.setprofile(watch)
    try:
        call()
    except BaseException as caught:
        # The package may take a TypeError or a ValueError for one of its own, and reword it.
        if not _comes_from_the_handler(caught):
            raise
        raised = caught
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGUSR1, previous)
    return next(points), "".join(places), raised
