"""Keeps a pause of the training, for work of our own, from harming the job."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ..runtime.internals import ranks
from ..runtime.internals.hook_points import hook
from ..runtime.program.interrupts import handled_signals, signals_held

# A fault takes two pauses, one to replay and one to diagnose. The run in progress and the report come on top.
_SHARE_OF_TIMEOUT = 0.25
_ENDING = (signal.SIGINT, signal.SIGTERM)


class PutOff(BaseException):
    """Ends our work early. No `except Exception` in a replay catches it. `for_good`: the job has been told to end."""

    def __init__(self, reason: str, for_good: bool = False) -> None:
        super().__init__(reason)
        self.for_good = for_good


@contextmanager
def pause(others_wait: bool = True) -> Iterator[None]:
    """Hold all signals until the block has ended, and raise `PutOff` within it when the training must go on.

    That is when a signal has come, or when other ranks have waited too long. It is raised at the next call of a module.
    """
    timeout = ranks.least_timeout() if others_wait else None
    start, thread = time.monotonic(), threading.get_ident()

    def check() -> None:
        for number in held:
            raise PutOff(f"{signal.Signals(number).name} came", for_good=number in _ENDING)
        if timeout and time.monotonic() - start > timeout * _SHARE_OF_TIMEOUT:
            raise PutOff(f"the other ranks wait for no more than {timeout:g} s")

    with signals_held(handled_signals()) as held, ExitStack() as stack, torch.inference_mode(False):

        @hook(stack, "torch.nn.Module.__call__")
        def call(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling() and threading.get_ident() == thread:
                check()
            return stock(*args, **kwargs)

        yield
