"""Keeps the handlers of signals waiting while the user's objects are not as the user left them."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

# These ask nothing of the training, and some come many times a second.
_ROUTINE = {getattr(signal, name, None) for name in ("SIGCHLD", "SIGWINCH", "SIGPROF", "SIGVTALRM")}


class CleanUp(ExitStack):
    """An `ExitStack` whose callbacks Ctrl-C cannot cut short. It interrupts once they have all run."""

    def __exit__(self, *details: Any) -> Any:
        try:
            with signals_held([signal.SIGINT]):
                return super().__exit__(*details)
        finally:
            super().__exit__(None, None, None)  # For an interrupt that came before it could be held.


def handled_signals() -> list[int]:
    """The signals that have a handler in Python, which might save a checkpoint or set a flag."""
    return [number for number in signal.valid_signals() - _ROUTINE if callable(signal.getsignal(number))]


@contextmanager
def signals_held(numbers: Iterable[int]) -> Iterator[dict[int, FrameType | None]]:
    """Call the handlers of these signals only when the block has ended. Gives the signals that have come so far."""
    held: dict[int, FrameType | None] = {}
    if threading.current_thread() is not threading.main_thread():
        yield held
        return
    handlers = {number: handler for number in numbers if callable(handler := signal.getsignal(number))}
    try:
        for number in handlers:
            signal.signal(number, held.setdefault)
        yield held
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        with ExitStack() as calls:  # One that raises does not keep the others from running.
            for number, frame in reversed(held.items()):
                calls.callback(handlers[number], number, frame)
