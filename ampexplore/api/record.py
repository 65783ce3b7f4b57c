"""`record`: observes a block of the user's own as it runs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..model.recording import Recording
from ..trace.training import block
from ..view import wording
from .capture import Capture
from .captured import Captured


@contextmanager
def record(*, rules: str | None = None) -> Iterator[Capture]:
    """Record the eager ops of a block, with its own autocast regions, scaler and optimizer.

    Its effects stand and its exceptions pass through. The capture is filled in when the block ends.

    Args:
        rules: whose cast lists apply: "cuda", "cpu", "xpu" or "mps". By default the tensors' device's.
    """
    recording = Recording("recorded block", block.settings_for(rules), str(torch.__version__))
    run = Captured(recording, "it was recorded from a block, whose effects stand. ax.capture can run code again")
    try:
        with block.observed(recording):
            yield Capture(run)
    except Exception as error:
        run.exception = error
        raise
    finally:
        recording.notes += wording.rules_notes(recording.settings)
