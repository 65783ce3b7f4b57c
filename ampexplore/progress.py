"""Says what long work is doing: in a tqdm bar, or to a widget that listens."""

from __future__ import annotations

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
    from tqdm.auto import tqdm

    with tqdm(desc=work, bar_format="{desc} [{elapsed}]", leave=False) as bar, sent_to(bar.set_description_str):
        yield lambda doing: bar.set_description_str(f"{work}: {doing}")
