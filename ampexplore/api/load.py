"""Opens a saved capture. Nothing here imports torch."""

from __future__ import annotations

import os

from ..model import file
from .capture import Capture


def load(path: str | os.PathLike[str], *, max_bytes: int = file.MAX_BYTES) -> Capture:
    """Open a file that `Capture.save` wrote. It draws, tabulates and gives findings, and runs no code.

    Raises ValueError, naming the cause, if the file is cut off, damaged, foreign or of a newer
    format, or if it unpacks to more than `max_bytes`.
    """
    return Capture(file.read(path, max_bytes), "it was loaded from a file")
