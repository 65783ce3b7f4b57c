"""Lets a clean-up finish before Ctrl-C takes effect."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


class CleanUp(ExitStack):
    """An `ExitStack` whose callbacks Ctrl-C cannot cut short. It interrupts once they have all run."""

    def __exit__(self, *details: Any) -> Any:
        try:
            with _interrupts_held():
                return super().__exit__(*details)
        finally:
            super().__exit__(None, None, None)  # For an interrupt that came before it could be held.


@contextmanager
def _interrupts_held() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held: list[Any] = []
    try:
        signal.signal(signal.SIGINT, lambda *received: held.append(received))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])
