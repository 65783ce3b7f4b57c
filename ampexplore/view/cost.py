"""The cost of a step as a table, and as the data of the explorer's cost view."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..analysis import savings
from ..analysis.cost import Cost, StepCost, Where
from ..model import dtypes
from ..model.graph import Node
from ..model.recording import Recording
from .table import frame

if TYPE_CHECKING:
    import pandas as pd


def cost_table(recording: Recording) -> pd.DataFrame:
    import pandas as pd

    from .noted_table import noted

    step = StepCost(recording)
    places = sorted(step.sites, key=lambda at: (-step.sites[at].flops.total(), -step.sites[at].written.total()))
    costs = [step.sites[where] for where in places]
    table = frame(
        {
            "module": [where.module for where in places],
            "call": [where.call for where in places],
            "file": [where.site and where.site.file for where in places],
            "line": [where.site and where.site.line for where in places],
            "phase": [where.phase for where in places],
            "dtype": [where.dtype for where in places],
        }
    )
    # Floats, so that NaN can stand for a count that is unknown. They also hold sums that int64 would not.
    table["flops"] = pd.Series([_flops(step, where) for where in places], dtype="float64")
    table["bytes_written"] = pd.Series([cost.written.total() for cost in costs], dtype="int64")
    table["cast_bytes"] = pd.Series([cost.casts.total() for cost in costs], dtype="int64")
    table["saved_bytes"] = pd.Series([cost.saved.total() for cost in costs], dtype="int64")
    return noted(
        table,
        notes=[f"{savings.headline(step)}.", *step.limits()],
        half_flop_share=step.half_flop_share,
        saved_bytes=step.total.saved.total(),
        saved_bytes_in_float32=step.saved_in_float32,
    )


def _flops(step: StepCost, where: Where) -> int | None:
    is_known = step.stage.has_flops and step.mains[where].flops is not None
    return step.sites[where].flops.total() if is_known else None


@dataclass(slots=True)
class _Item:
    """A row of the view: a module with its `parts`, or a line of code with the `node` that a click selects."""

    label: str
    node: Node | None = None
    modules: dict[str, None] = field(default_factory=dict)
    cost: Cost = field(default_factory=Cost)
    parts: dict[object, _Item] = field(default_factory=dict)


def payload(recording: Recording) -> dict[str, Any]:
    """Numbered layers count as one, and so do a call and its derivative."""
    step = StepCost(recording)
    by_line = _Item("")
    by_module = _Item("")
    paths = [where.module.split(".") for where in step.sites]
    blocks = {".".join(path[:end]) for path in paths for end in range(1, len(path))}
    for where, cost in step.sites.items():
        module = _without_numbers(where.module, blocks)
        holder = by_module
        for name in re.findall(r"[^.]+(?:\.\*)*", module):
            holder = holder.parts.setdefault(name, _Item(name))
            holder.cost.add(cost)
        # The optimizer's ops are torch's own, and all have the line of its `step`.
        label = step.mains[where].call.routine or where.call
        for parent in (by_line, holder):
            line = parent.parts.setdefault((where.site, label), _Item(label, step.mains[where]))
            line.modules[module] = None
            line.cost.add(cost)
    used = step.total.written + step.total.saved + step.total.flops
    return {
        "headline": savings.headline(step),
        "reasons": [
            {"topic": one.topic, "claim": one.claim, "detail": one.detail, "node": one.node and one.node.id}
            for one in savings.reasons(step)
        ],
        "limits": list(step.limits()),
        "total": _amounts(step.total),
        "lines": _items(recording, by_line),
        "modules": _items(recording, by_module),
        "dtypes": {
            name: {"short": dtypes.short(name), "family": dtypes.family(name)}
            for name in sorted(used, key=lambda name: (not dtypes.is_float(name), -dtypes.bits(name)))
        },
    }


def _without_numbers(module: str, blocks: set[str]) -> str:
    """ "layers.3.mlp.0" as "layers.*.mlp.0". `blocks` hold other modules; the layers of a Sequential are not alike."""
    path = module.split(".")
    is_block = (name.isdigit() and ".".join(path[: end + 1]) in blocks for end, name in enumerate(path))
    return ".".join("*" if is_numbered else name for name, is_numbered in zip(path, is_block, strict=True))


def _amounts(cost: Cost) -> dict[str, Counter[str]]:
    return {"flops": cost.flops, "written": cost.written, "casts": cost.casts, "saved": cost.saved}


def _items(recording: Recording, parent: _Item) -> list[dict[str, Any]]:
    found = []
    for item in parent.parts.values():
        label = item.label
        while len(item.parts) == 1 and (only := next(iter(item.parts.values()))).node is None:
            label = f"{label}.{only.label}"
            item = only
        site = item.node.call.site if item.node else None
        found.append(
            {
                "label": label,
                "node": item.node.id if item.node else None,
                "place": recording.place(site),
                "code": recording.code(site),
                "modules": list(filter(None, item.modules)),
                "amounts": _amounts(item.cost),
                "parts": _items(recording, item),
            }
        )
    return found
