"""Says what long work is doing: in a terminal's bar, in lines of a log or a notebook, or to a widget that listens."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Report = Callable[[str], None]

# In seconds. A log gets no line for short work, and then one for a new step or for a long wait.
_LEAST_GAP, _LONGEST_GAP = 3.0, 20.0
_TICK = 1.0

_listener: ContextVar[Report | None] = ContextVar("ampexplore_progress", default=None)


@contextmanager
def sent_to(listener: Report) -> Iterator[None]:
    """Have all progress within the block go to `listener`. It may raise, to stop the work."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def shown(work: str) -> Iterator[Report]:
    """Gives a function to call with each step of `work`. Work within it shares its bar."""
    if (listener := _listener.get()) is not None:
        listener(work)
        yield lambda doing: listener(f"{work}: {doing}")
        return
    is_notebook = "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    display = _line if is_notebook else _bar if is_terminal else _log
    with display(work) as show, sent_to(show):
        yield lambda doing: show(f"{work}: {doing}")


@contextmanager
def _bar(work: str) -> Iterator[Report]:
    """One line that is drawn anew, with the time so far."""
    from tqdm import tqdm

    with tqdm(desc=work, bar_format="{desc} [{elapsed}]", leave=False) as bar, _ticking(bar.refresh):
        yield bar.set_description_str


@contextmanager
def _log(work: str) -> Iterator[Report]:
    """Whole lines, and few of them."""
    log = _LoggedProgress(work)
    with _ticking(log.write_if_due):
        yield log.begin_step


class _LoggedProgress:
    def __init__(self, work: str) -> None:
        self._step, self._written = work, ""
        self._start = self._written_at = time.monotonic()

    def begin_step(self, step: str) -> None:
        self._step = step

    def write_if_due(self) -> None:
        step, now = self._step, time.monotonic()
        gap = _LONGEST_GAP if step == self._written else _LEAST_GAP
        if now - self._written_at >= gap and sys.stderr is not None:
            self._written, self._written_at = step, now
            # In one write, since ranks share the stream.
            print(f"ampexplore: {step} [{now - self._start:.0f} s]\n", end="", file=sys.stderr, flush=True)


@contextmanager
def _ticking(tick: Callable[[], object]) -> Iterator[None]:
    """Call `tick` from a thread of its own, since one run of a large model may take minutes."""
    ended = threading.Event()

    def keep_ticking() -> None:
        while not ended.wait(_TICK):
            tick()

    thread = threading.Thread(target=keep_ticking, name="ampexplore progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


@contextmanager
def _line(work: str) -> Iterator[Report]:
    """A notebook's tqdm bar is a widget, which leaves an error in its place when the notebook is opened again."""
    from IPython.display import display

    line = display({"text/plain": f"{work}…"}, raw=True, display_id=True)
    try:
        yield lambda step: line.update({"text/plain": f"{step}…"}, raw=True)
    finally:
        line.update({"text/plain": ""}, raw=True)
