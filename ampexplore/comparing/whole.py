"""Results that are kept as they are, so that their gaps are exact."""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass

import torch

from ..analysis.masks import NO_MASK
from ..runtime.stats.distance import at_least_float32, chunks, distance, mismatches, plain
from ..runtime.stats.projection import masks_in

_LEAST_GAP = 1e-60  # Squared. Masks of two sizes are no error, but they are not identical.


@dataclass(slots=True, frozen=True, eq=False)
class Whole:
    """A tensor on the host, whose masks begin at `edge`."""

    tensor: torch.Tensor
    edge: float = NO_MASK

    def sums_with(self, other: Whole) -> tuple[float, float]:
        """The squares of the difference, and of this one. Integers are apart by the share that differs."""
        x, y = plain(self.tensor).reshape(-1), plain(other.tensor).reshape(-1)
        if x.shape != y.shape:
            return math.inf, 0.0
        if not (x.is_floating_point() or y.is_floating_point()):
            return (mismatches(y, x) / max(len(x), 1)) ** 2, 1.0
        found = distance(y, x, min(self.edge, other.edge, key=abs))
        if not found.difference and ((x != y) & ~x.isnan()).any():
            return _LEAST_GAP, found.reference or 1.0
        return found.difference, found.reference

    def digest(self) -> str:
        """Equal for equal numbers, whatever their dtypes."""
        total = 0
        for part in chunks(self.tensor):
            total = zlib.crc32((part.double() + 0).nan_to_num(math.nan, math.inf, -math.inf).numpy().data, total)
        return f"{total:08x}"

    def pattern(self) -> str:
        """Equal for tensors that have masks, inf and NaN in the same places."""
        total = 0
        for part in map(at_least_float32, chunks(self.tensor)):
            kinds = (part.isposinf() + 2 * part.isnan()).masked_fill(masks_in(part, self.edge), 3)
            total = zlib.crc32(kinds.byte().numpy().data, total)
        return f"{total:08x}"
