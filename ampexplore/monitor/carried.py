"""What one step of a loop leaves for the next, so that a `Rewind` is cheap to make at every step."""

from __future__ import annotations

from typing import Any

import torch

from ..runtime.internals.tensors import version_of
from ..runtime.program.variables import Reach

_SMALL_BUFFER = 2**16  # Elements.


class Carried:
    """A cache of searches and copies. What a step did not use is dropped."""

    def __init__(self) -> None:
        self._now: dict[int, Any] = {}
        self._before: dict[int, Any] = {}

    def next_step(self) -> None:
        self._before = self._now
        self._now = {}

    def reach(self, root: Any) -> Reach:
        """Where a module or a function keeps Python state."""
        key = id(root)
        self._now[key] = self._now.get(key) or self._before.get(key) or Reach([root])
        return self._now[key]

    def copy_of(self, buffer: torch.Tensor) -> torch.Tensor:
        """A copy of a buffer as it is now. A large one, such as a mask, is copied again only once it has changed."""
        _, version, copy = self._before.get(id(buffer), (None, None, None))
        # Batch norm writes its statistics without counting a version.
        if copy is None or version != version_of(buffer) or buffer.numel() <= _SMALL_BUFFER:
            copy = buffer.detach().clone()
        self._now[id(buffer)] = buffer, version_of(buffer), copy
        return copy
