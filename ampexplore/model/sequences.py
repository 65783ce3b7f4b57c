"""The two ways to pair the items of two sequences, such as the calls of two runs. Each user brings its own key.

- By count: the n-th item with a key is the twin of the other sequence's n-th with that key. This is for two runs of
  the same code. It survives items that only one side has, unless they share a key with others.
- In order: the longest stretches of equal keys are paired, as in a diff of two texts. This is for code that a compiler
  or an edit has changed, where an item may have come or gone among others with its key.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from difflib import SequenceMatcher
from typing import Generic, TypeVar

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


class Occurrences(Generic[K]):
    """Pairs by count while a run goes on: two items are twins if they get the same key and number in their runs."""

    def __init__(self) -> None:
        self._counts: Counter[K] = Counter()

    def number(self, key: K) -> int:
        """Count one more item with this key, and give how many came before it."""
        earlier = self._counts[key]
        self._counts[key] = earlier + 1
        return earlier


def twins_by_count(ours: Sequence[T], theirs: Sequence[T], key: Callable[[T], Hashable]) -> list[T | None]:
    """For each of `ours`, its twin among `theirs`, or None if they have fewer items with its key."""
    by_label = dict(zip(_labels(theirs, key), theirs, strict=True))
    return [by_label.get(label) for label in _labels(ours, key)]


def _labels(items: Sequence[T], key: Callable[[T], Hashable]) -> list[tuple[Hashable, int]]:
    occurrences: Occurrences[Hashable] = Occurrences()
    return [(name, occurrences.number(name)) for name in map(key, items)]


def pairs_in_order(
    ours: Sequence[Hashable], theirs: Sequence[Hashable], quickly: bool = False
) -> list[tuple[int, int]]:
    """The positions of equal keys in two sequences, rising on both sides.

    The time can grow with the square of their length. `quickly` avoids that in long ones, by starting no stretch at a
    key that is common.
    """
    blocks = SequenceMatcher(None, ours, theirs, autojunk=quickly).get_matching_blocks()
    return [(block.a + step, block.b + step) for block in blocks for step in range(block.size)]
