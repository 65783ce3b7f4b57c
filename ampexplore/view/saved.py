"""The tensors saved for backward, as a table."""

from __future__ import annotations

import pandas as pd

from ..model.graph import Stage
from ..model.recording import Recording
from . import wording
from .table import COLUMNS, frame


def saved_table(recording: Recording, stage: Stage) -> pd.DataFrame:
    nodes = stage.saved()
    return frame(
        {
            "id": [node.id for node in nodes],
            "name": [wording.saved_name(recording, node) for node in nodes],
            "dtype": [node.outputs[0].dtype for node in nodes],
            "shape": [node.outputs[0].shape for node in nodes],
            "bytes": [node.outputs[0].nbytes for node in nodes],
            **{name: [COLUMNS[name](n) for n in nodes] for name in ("graph", "module", "file", "line", "forward_id")},
        }
    )
