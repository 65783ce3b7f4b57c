"""Says what long work is doing: in a tqdm bar, in a line of a notebook, or to a widget that listens."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Report = Callable[[str], None]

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
    with (_line if is_notebook else _bar)(work) as show, sent_to(show):
        yield lambda doing: show(f"{work}: {doing}")


@contextmanager
def _bar(work: str) -> Iterator[Report]:
    """It redraws its line, which would fill a log, so only a terminal gets it."""
    from tqdm import tqdm

    with tqdm(desc=work, bar_format="{desc} [{elapsed}]", leave=False, disable=None) as bar:
        yield bar.set_description_str


@contextmanager
def _line(work: str) -> Iterator[Report]:
    """A notebook's tqdm bar is a widget, which leaves an error in its place when the notebook is opened again."""
    from IPython.display import display

    line = display({"text/plain": f"{work}…"}, raw=True, display_id=True)
    try:
        yield lambda step: line.update({"text/plain": f"{step}…"}, raw=True)
    finally:
        line.update({"text/plain": ""}, raw=True)
