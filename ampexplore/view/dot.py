"""One module's level as a Graphviz graph. A whole model laid out flat would take `dot` minutes."""

from __future__ import annotations

import difflib
import html
import itertools
import re

import graphviz

from ..model import dtypes
from ..model.graph import Stage, Value
from ..model.recording import Recording
from . import assets, wording
from .levels import connections
from .outline import outline
from .rows import Row

_MOST_INPUTS = 8
_GREY = "#5f6368"
_NOT_XML = re.compile(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


def level_graph(recording: Recording, stage: Stage, module: str) -> graphviz.Digraph:
    _check_module(stage, module)
    graph = graphviz.Digraph(
        graph_attr={"fontname": "Helvetica", "labelloc": "t", "ranksep": "0.28", "nodesep": "0.3"},
        node_attr={"fontname": "Helvetica", "fontsize": "11", "shape": "box", "style": "rounded,filled"},
        edge_attr={"arrowsize": "0.7"},
    )
    heading = [f"{recording.title} {module} · {stage.name} · {wording.settings_line(recording)}"]
    if stage.failure:
        heading.append(wording.failure_headline(recording, stage))
    elif stage.status != "ok":
        heading += stage.notes[:1]
    graph.attr(label="<" + "<br/>".join(map(_text, heading)) + ">")
    for one in outline(recording, stage):
        rows = [row for row in _level(one.rows, module) if not row.quiet]
        if rows:
            with graph.subgraph(name=f"cluster_{one.name}") as cluster:
                cluster.attr(label=one.name, color="#d5d8dd", style="rounded")
                _draw(cluster, recording, one.name, rows, [] if module else list(one.inputs)[:_MOST_INPUTS])
    return graph


def _check_module(stage: Stage, module: str) -> None:
    paths = {node.call.module for node in stage.nodes}
    known = {".".join(path.split(".")[:end]) for path in paths for end in range(path.count(".") + 2)}
    if module and module not in known:
        near = difflib.get_close_matches(str(module), sorted(known - {""}), n=5, cutoff=0)
        raise ValueError(f"No op of stage {stage.name!r} ran in module {module!r}. The nearest: {near}.")


def _level(rows: list[Row], module: str) -> list[Row]:
    """The module's own calls and custom Functions, opened, and its submodules, closed."""
    found = []
    for row in rows:
        is_below = row.module.startswith(f"{module}.") if module else bool(row.module)
        is_closed = (row.kind == "module" and is_below) or (row.opaque and row.module == module)
        if row.nodes or is_closed or row.kind == "routine":
            found += [row] if is_below or row.module == module else []
        elif row.kind == "repeat" and all(_is_within(leaf.module, module) for leaf in row.leaves()):
            found.append(row)
        else:
            found += _level(row.children, module)
    return found


def _is_within(path: str, module: str) -> bool:
    return not module or f"{path}.".startswith(f"{module}.")


def _draw(cluster: graphviz.Digraph, recording: Recording, prefix: str, rows: list[Row], inputs: list[Value]) -> None:
    names = [f"{prefix}_{index}" for index in range(len(rows))]
    given = {value: f"{prefix}_input_{index}" for index, value in enumerate(inputs)}
    for value, name in given.items():
        label = f"<<b>{_text(value.name or value.role)}</b> {_text(value.dtype)}>"
        cluster.node(name, label, color=_colour(value.dtype), fillcolor="white")
    for name, row in zip(names, rows, strict=True):
        colour = assets.RED if row.failed else _colour(row.dtype)
        frames = "2" if row.children else "1"
        cluster.node(name, _label(recording, row), color=colour, fillcolor=f"{colour}22", peripheries=frames)
    boxes: dict[int | Value, str] = {**dict(enumerate(names)), **given}  # type: ignore[dict-item]
    edges = {(boxes[a], names[b]): dtype for (a, b), dtype in connections(recording, rows).items() if a in boxes}
    spine = set(itertools.pairwise(names))
    for pair, dtype in edges.items():
        # A heavy spine and weightless skips keep the calls in one straight column.
        width = "2.4" if dtypes.bits(dtype) >= 32 and dtypes.is_float(dtype) else "1.1"
        cluster.edge(*pair, color=_colour(dtype), penwidth=width, weight="100" if pair in spine else "0")
    for pair in sorted(spine - edges.keys()):
        cluster.edge(*pair, style="invis", weight="100")


def _label(recording: Recording, row: Row) -> str:
    detail = f' <font color="{_GREY}">{_text(row.detail)}</font>' if row.detail else ""
    ran = ", ".join(row.dtypes) + (f" → {row.result}" if row.result else "")
    lines = [f"<b>{_text(row.label)}</b>{detail}  {_text(ran)}"]
    if row.failed and row.main:
        lines.append(f'<font color="{assets.RED}">{_text(wording.failing_operands(recording, row.main))}</font>')
    elif change := row.change:
        arrow = (
            f"{dtypes.short(change.before)} → {dtypes.short(change.after)}  " if change.before and change.after else ""
        )
        lines.append(f'<font point-size="9">{_text(f"{arrow}{change.reason}: {change.text}")}</font>')
    if any(node.may_differ for leaf in row.leaves() for node in leaf.nodes):
        device = recording.settings.rules.upper()
        lines.append(f'<font point-size="9" color="{_GREY}">≈ may differ on {device}</font>')
    return "<" + "<br/>".join(lines) + ">"


def _colour(dtype: str | None) -> str:
    return assets.palette()[dtypes.family(dtype)] if dtype else _GREY


def _text(text: str) -> str:
    """Users' text inside an HTML-like label, where Graphviz would expand `\\N` and refuse what XML forbids."""
    return html.escape(_NOT_XML.sub(" ", text)).replace("\\", "\\\\") or " "
