"""Tells the inf and NaN that code puts into its outputs on purpose from those that are a fault."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import torch

from ..analysis.masks import padded_outputs, unmasked_outputs
from ..model.recording import Recording
from ..runtime.stats.distance import is_finite


class IntendedNonfinite(NamedTuple):
    """What the recording says of the outputs, by their names. Any other output may hold -inf as a mask.

    - `padded`: the code fills inf or NaN into these.
    - `unmasked`: no mask reaches these.
    """

    padded: Collection[str] = ()
    unmasked: Collection[str] = ()

    @classmethod
    def of(cls, recording: Recording) -> IntendedNonfinite:
        return cls(padded_outputs(recording), unmasked_outputs(recording))

    def is_sound(self, name: str, output: torch.Tensor) -> bool:
        """Whether an output has no inf or NaN but what is intended."""
        if name in self.padded or is_finite(output):
            return True
        can_hold_mask = name not in self.unmasked and output.numel() > 1
        return can_hold_mask and is_finite(output.clamp(min=0))
