"""Frees the tensors that finished runs have left in reference cycles.

Python collects cycles by the number of objects, whatever their size, and torch does not ask it to when memory runs out.
So the gradients of dozens of runs could wait for a collection, on the user's card.
"""

from __future__ import annotations

import gc

_WORTH_A_COLLECTION = 2**27  # Bytes. A collection takes longer than many runs of a small step.


class _Waiting:
    """The most that runs may have left since the last collection."""

    nbytes = 0


def expect(nbytes: int) -> None:
    """Note that a run may leave this much."""
    _Waiting.nbytes += nbytes


def collect() -> None:
    """Collect garbage now."""
    _Waiting.nbytes = 0
    gc.collect()


def collect_if_large() -> None:
    """Collect garbage, if enough is expected to be worth the time."""
    if _Waiting.nbytes >= _WORTH_A_COLLECTION:
        collect()
