"""The tensors saved for backward, as a table and as text."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from typing import TYPE_CHECKING, NamedTuple

from ..model.graph import WEIGHT_ROLES, Node, Stage
from ..model.recording import Recording
from . import wording

if TYPE_CHECKING:
    import pandas as pd

_MOST_MODULES = 5


class _Saved(NamedTuple):
    """`role`: a "parameter", "buffer" or "input" itself, a "cast" of one, or an "activation"."""

    node: Node
    forward_id: str | None
    name: str
    role: str
    dtype: str
    shape: tuple[int | str, ...]
    nbytes: int | None


def saved_table(recording: Recording, stage: Stage) -> pd.DataFrame:
    from .table import COLUMNS, frame

    if stage.name not in ("eager", "aot_backward"):
        raise ValueError(f"Saved tensors are listed for 'eager' and 'aot_backward', not for {stage.name!r}.")
    saved = _kept(recording, stage) if stage.name == "eager" else [_placeholder(recording, n) for n in stage.saved()]
    return frame(
        {
            "id": [one.node.id for one in saved],
            **{name: [getattr(one, name) for one in saved] for name in ("name", "role", "dtype", "shape")},
            "bytes": [one.nbytes for one in saved],
            **{name: [COLUMNS[name](one.node) for one in saved] for name in ("graph", "module", "file", "line")},
            "forward_id": [one.forward_id for one in saved],
        }
    )


def saved_by_module(recording: Recording, stage: Stage) -> list[str]:
    """A heading and the modules that keep the most in the eager stage. Repeated layers count as one."""
    saved = [one for one in _kept(recording, stage) if one.role not in WEIGHT_ROLES]
    if not saved:
        return []
    total: Counter[str] = Counter()
    modules: dict[str, Counter[str]] = defaultdict(Counter)
    for one in saved:
        for counter in (total, modules[re.sub(r"(?<=\.)\d+(?=\.)", "*", one.node.call.module) or "(top level)"]):
            counter[one.dtype] += one.nbytes or 0
    ranked = sorted(modules, key=lambda name: -modules[name].total())
    shown = ranked[:_MOST_MODULES] if len(ranked) > 1 else []
    lines = [f"  {name.ljust(max(map(len, shown)))}  {wording.bytes_by_dtype(modules[name])}" for name in shown]
    if len(ranked) > _MOST_MODULES:
        lines.append(f"  and {len(ranked) - _MOST_MODULES} more: see saved_tensors()")
    return [f"Saved for backward, beyond the weights: {wording.bytes_by_dtype(total)}", *lines]


def _kept(recording: Recording, stage: Stage) -> list[_Saved]:
    return [
        _Saved(
            node := recording.by_id[kept.node_id],
            node.id,
            kept.name or node.call.name,
            kept.role or ("cast" if kept.name else "activation"),
            kept.dtype,
            kept.shape,
            kept.nbytes,
        )
        for kept in stage.kept
    ]


def _placeholder(recording: Recording, node: Node) -> _Saved:
    value = node.outputs[0]
    origin = recording.origin(recording.by_id[node.forward_id or ""].outputs[0])
    role = "activation" if not origin.name else "cast" if origin.dtype != value.dtype else origin.role or "input"
    name = wording.saved_name(recording, node)
    return _Saved(node, node.forward_id, name, role, value.dtype, value.shape, value.nbytes)
