"""The ops and dtypes that a backend must support."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import pandas as pd

from ..model.graph import Node, Stage
from .table import COLUMNS, frame

_SIGNATURE = ("op", "in_dtypes", "out_dtypes")
_SUMMARIES: dict[str, Callable[[list[Node]], Any]] = {
    "count": len,
    "phases": lambda nodes: tuple(dict.fromkeys(node.call.phase for node in nodes)),
    "calls": lambda nodes: tuple(dict.fromkeys(node.call.name for node in nodes)),
}
_OF_THE_FIRST = ("kind", "id", "file", "line")


def backend_table(stages: list[Stage]) -> pd.DataFrame:
    """One row for each op with each combination of dtypes. `id`, `file` and `line` are its first use's."""
    uses = defaultdict(list)
    for node in (node for stage in stages for node in stage.nodes):
        if node.kind != "placeholder" and node.op != "operator.getitem":
            uses[tuple(COLUMNS[name](node) for name in _SIGNATURE)].append(node)
    rows = [uses[signature] for signature in sorted(uses)]

    def of_the_first(names: tuple[str, ...]) -> dict[str, list[Any]]:
        return {name: [COLUMNS[name](nodes[0]) for nodes in rows] for name in names}

    summaries = {name: [summary(nodes) for nodes in rows] for name, summary in _SUMMARIES.items()}
    return frame(of_the_first(_SIGNATURE) | summaries | of_the_first(_OF_THE_FIRST)).astype({"count": "int64"})
