"""The two ways to search by trial: bisecting for a boundary, and pruning a set to what is needed.

Both know nothing of what they search. The caller gives a function that makes one try, which usually runs the user's
code, and says how it went. That function keeps whatever else the try has shown, and may raise to end the search.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Boundary(NamedTuple):
    """The last number known to lie `before` a boundary, and the first known to lie `past` it."""

    before: int
    past: int


def find_boundary(
    before: int,
    past: int,
    is_past: Callable[[int], bool | None],
    first_try: int | None = None,
    may_go_on: Callable[[], bool] = lambda: True,
) -> Boundary:
    """Bisect the numbers between `before` and `past` for the first that `is_past`. Those two are not tried.

    `is_past` gives None for a number that cannot be tried. The two ends of the result are neighbours, unless such
    numbers lie between them or `may_go_on` has ended the search.
    """
    untried = list(range(before + 1, past))
    index = len(untried) // 2
    if first_try is not None:
        index = max(0, min(first_try - before - 1, len(untried) - 1))
    while untried and may_go_on():
        number = untried[index]
        answer = is_past(number)
        if answer is None:
            del untried[index]
        elif answer:
            past = number
            untried = untried[:index]
        else:
            before = number
            untried = untried[index + 1 :]
        index = len(untried) // 2
    return Boundary(before, past)


def prune_once(items: list[T], suffices: Callable[[list[T]], bool], chunk: int = 1) -> list[T]:
    """Try to leave out each `chunk` of items in turn, the last first, and give those that are left."""
    for end in range(len(items), 0, -chunk):
        rest = items[: max(0, end - chunk)] + items[end:]
        if suffices(rest):
            items = rest
    return items


def prune(items: list[T], suffices: Callable[[list[T]], bool], chunk: int = 1) -> list[T]:
    """Leave out items until no single one can go: `chunk` at a time, and then ever fewer."""
    while True:
        rest = prune_once(items, suffices, chunk)
        if chunk == 1 and len(rest) == len(items):
            return rest
        items = rest
        chunk = max(1, min(chunk, len(items)) // 2)
