"""Private: keeps signal handlers out of the moment in which a variable's memory has been donated."""

# The functions of `signal` wrap these in enums, and would take longer than a small step does.
import _signal  # type: ignore[import-not-found,unused-ignore]
import contextlib
import threading
from collections.abc import Iterator
from typing import Any

_SIGNALS = sorted(_signal.valid_signals())


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Puts off every Python signal handler until the block ends.

    Ctrl-C or a timeout between a launch and the storing of its results would lose the variables.
    """
    if threading.current_thread() is not threading.main_thread():
        yield  # only the main thread runs handlers
        return
    handlers = {n: x for n, x in zip(_SIGNALS, map(_signal.getsignal, _SIGNALS), strict=True) if callable(x)}
    caught: dict[int, Any] = {}
    is_put_off = True

    def put_off(number: int, frame: Any) -> None:
        if is_put_off:
            caught[number] = frame
        else:  # one handler has raised before the others were put back
            _signal.signal(number, handlers[number])
            handlers[number](number, frame)

    try:
        for number in handlers:
            _signal.signal(number, put_off)
        yield
    finally:
        is_put_off = False
        for number, handler in handlers.items():
            _signal.signal(number, handler)
        if caught:
            with contextlib.ExitStack() as each_in_turn:  # which goes on after one has raised
                for number, frame in reversed(caught.items()):
                    each_in_turn.callback(handlers[number], number, frame)
