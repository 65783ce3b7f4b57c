"""Lets a recording begin and end at points of a loop that no `with` block encloses."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ..recorder.eager.function_mode import CallMode
from ..recorder.eager.recorder import Recorder
from ..runtime.internals import function_mode
from ..runtime.internals.dispatcher import drop_python_keys
from ..runtime.internals.hook_points import hook
from ..runtime.internals.modes import count_dispatch_modes, function_modes, pop_dispatch_mode, top_dispatch_mode
from ..runtime.program.roundings import Roundings


@contextmanager
def may_end_in_inference_mode() -> Iterator[None]:
    """Leaving inference mode puts back the dispatch keys that it found, even those of a mode that has ended since."""
    hooks, entered, has_ended = ExitStack(), set(), False

    @hook(hooks, "torch.inference_mode.__enter__")
    def enter(stock: Any, region: Any) -> None:
        if not has_ended and count_dispatch_modes():
            entered.add(region)
        stock(region)

    @hook(hooks, "torch.inference_mode.__exit__")
    def leave(stock: Any, region: Any, *exception: Any) -> None:
        stock(region, *exception)
        if has_ended and region in entered and not count_dispatch_modes():
            drop_python_keys()
        entered.discard(region)

    try:
        yield
    finally:
        has_ended = True
        hooks.close()  # A `with` block has looked up its way out already.


@functools.cache
def leave_forked_workers_alone() -> None:
    """A data loader may start its workers while a step is being recorded, and they would record for ever."""

    def drop_modes() -> None:
        if isinstance(top_dispatch_mode(), Recorder):
            pop_dispatch_mode()
        modes: list[Any] = function_modes()
        for mode in modes:
            if isinstance(mode, (CallMode, Roundings)) or type(mode).__module__.startswith(__package__):
                function_mode.remove(mode)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=drop_modes)
