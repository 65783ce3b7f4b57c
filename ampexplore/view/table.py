"""Stages as pandas tables."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..analysis.compute import ran_in
from ..model.graph import Node, Stage
from ..model.recording import Recording
from . import wording

if TYPE_CHECKING:
    import pandas as pd


def _max_abs(node: Node) -> float | None:
    return max((value.max_abs for value in node.outputs if value.max_abs is not None), default=None)


def _nonfinite(node: Node) -> int | None:
    counts = [value.nonfinite for value in node.outputs if value.nonfinite is not None]
    return sum(counts) if counts else None


COLUMNS: dict[str, Callable[[Node], Any]] = {
    "id": lambda node: node.id,
    "inputs": lambda node: node.reads,
    "graph": lambda node: node.call.graph,
    "phase": lambda node: node.call.phase,
    "op": lambda node: node.op,
    "call": lambda node: node.call.name,
    "module": lambda node: node.call.module,
    "file": lambda node: node.call.site and node.call.site.file,
    "line": lambda node: node.call.site and node.call.site.line,
    "in_dtypes": lambda node: tuple(value.dtype for value in node.inputs),
    "out_dtypes": lambda node: tuple(value.dtype for value in node.outputs),
    "out_shapes": lambda node: tuple(value.shape for value in node.outputs),
    "device": lambda node: node.device,
    "autocast": lambda node: node.autocast,
    "reason": lambda node: node.reason,
    "forward_id": lambda node: node.forward_id,
    "source_id": lambda node: node.source_id,
    "max_abs": _max_abs,
    "nonfinite": _nonfinite,
    "why": lambda node: node.why,
    "kind": lambda node: node.kind,
    "group": lambda node: node.call.group,
    "name": lambda node: next((value.name for value in node.outputs if value.name), None),
    "fx_node": lambda node: node.name or None,
    "eager_id": lambda node: node.eager_id,
    "reused": lambda node: node.reused,
    "error": lambda node: node.error,
    "may_differ": lambda node: node.may_differ,
    "math_mode": lambda node: node.math_mode,
    "compute_dtype": ran_in,
}
# Text columns hold None for "nothing" on every version of pandas; floats keep comparisons plain booleans.
_NUMERIC = {"graph": "int64", "line": "Int64", "bytes": "Int64", "max_abs": "float64", "nonfinite": "float64"}


def frame(columns: dict[str, list[Any]]) -> pd.DataFrame:
    import pandas as pd  # A report needs the columns, and can do without this slow import.

    return pd.DataFrame({name: pd.Series(cells, dtype=_NUMERIC.get(name, object)) for name, cells in columns.items()})


def op_table(recording: Recording, stage: Stage) -> pd.DataFrame:
    table = frame({name: [cell(node) for node in stage.nodes] for name, cell in COLUMNS.items()})
    table.attrs.update(status=stage.status, notes=wording.remarks(recording, stage))
    return table


def plain_columns(stage: Stage) -> list[dict[str, Any]]:
    """The same table for the viewer, with each cell as `to_csv` writes it."""
    return [
        {"name": name, "numeric": name in _NUMERIC, "cells": [_plain(name, cell(node)) for node in stage.nodes]}
        for name, cell in COLUMNS.items()
    ]


def _plain(name: str, cell: Any) -> str:
    return "" if cell is None else str(float(cell) if _NUMERIC.get(name) == "float64" else cell)


def break_table(stage: Stage) -> pd.DataFrame:
    return frame(
        {
            "reason": [item.reason for item in stage.breaks],
            "file": [item.site and item.site.file for item in stage.breaks],
            "line": [item.site and item.site.line for item in stage.breaks],
        }
    )
