"""Graphviz's two-dimensional layout of each level: the rows directly inside a pass or a group.

`dot` only places boxes of one size and routes their edges, so levels of the same structure share a
layout, and the viewer draws them in its own theme.
"""

from __future__ import annotations

import hashlib
import shutil
import subprocess
from collections.abc import Iterator
from typing import Any

from ..model.graph import WEIGHT_ROLES, Value
from ..model.recording import Recording
from .outline import Pass
from .rows import Row

NO_DOT = (
    "This layout needs Graphviz's dot on PATH: apt install graphviz, brew install graphviz, "
    "or conda install -c conda-forge graphviz."
)
_PAGE_ROWS = 100  # Long edges make dot slow, so a longer level is cut into pages.
_INPUT_REACH = 8  # For the same reason, an input is drawn again for a reader that is farther away.
_MOST_LINES = 8_000
_SECONDS = 5
_PIXELS = 72
_BOX = f"width={232 / _PIXELS:.3f},height={46 / _PIXELS:.3f}"


def connections(recording: Recording, rows: list[Row]) -> dict[tuple[int | Value, int], str]:
    """The dtype of each edge into a row, from another row or from a value made elsewhere."""
    members = [[node for leaf in row.leaves() for node in leaf.nodes] for row in rows]
    home = {node.id: index for index, nodes in enumerate(members) for node in nodes}
    edges: dict[tuple[int | Value, int], str] = {}
    for index, nodes in enumerate(members):
        for node in nodes:
            results = [value for other in node.after for value in recording.by_id[other].outputs[:1]]
            for value in (*node.inputs, *results):
                source = _through_views(recording, value, home)
                edges[home.get(source.producer or "", source), index] = value.dtype
        edges.pop((index, index), None)
    return edges


def _through_views(recording: Recording, value: Value, home: dict[str, int]) -> Value:
    while value.producer and value.producer not in home:
        maker = recording.by_id[value.producer]
        if maker.kind != "view" or not maker.inputs:
            break
        value = maker.inputs[0]
    return value


def levels(recording: Recording, passes: list[Pass]) -> dict[str, Any]:
    """The pages of every level, and as many of their layouts as fit the budget, outer levels first."""
    if not shutil.which("dot"):
        return {"missing": NO_DOT}
    pages, sources = _pages(recording, passes)
    chosen = {}
    lines = 0
    for key, source in sources.items():
        if lines + source.count("\n") <= _MOST_LINES:
            chosen[key] = source
            lines = lines + source.count("\n")
    return {"pages": pages, "layouts": _lay_out(chosen)}


def layout(recording: Recording, passes: list[Pass], key: str) -> dict[str, Any]:
    """One that did not fit."""
    found = _lay_out({key: _pages(recording, passes)[1][key]})
    if key not in found:
        raise TimeoutError(f"dot gave no layout of this level within {_SECONDS} s.")
    return found[key]


def numbered(passes: list[Pass]) -> dict[Row, int]:
    """Each row's place in a walk that takes a group before its children, as `static/data.js` counts."""

    def walk(rows: list[Row]) -> Iterator[Row]:
        for row in rows:
            yield row
            yield from walk(row.children)

    return {row: index for index, row in enumerate(walk([row for one in passes for row in one.rows]))}


def _pages(recording: Recording, passes: list[Pass]) -> tuple[dict[str, list[dict[str, Any]]], dict[str, str]]:
    numbers = numbered(passes)
    pages: dict[str, list[dict[str, Any]]] = {}
    sources = {}
    waiting = [(one.name, one.rows) for one in passes]
    for name, children in waiting:
        rows = [row for row in children if not row.quiet] or children
        waiting += [(str(numbers[row]), row.children) for row in children if row.children]
        for start in range(0, len(rows), _PAGE_ROWS):
            boxes, edges = _page(recording, rows[start : start + _PAGE_ROWS], numbers)
            source = _dot_source(len(boxes), edges)
            key = hashlib.sha256(source.encode()).hexdigest()[:12]
            sources[key] = source
            pages.setdefault(name, []).append({"boxes": boxes, "edges": edges, "layout": key})
    return pages, sources


def _page(recording: Recording, rows: list[Row], numbers: dict[Row, int]) -> tuple[list[Any], list[list[Any]]]:
    """A box is a row's number, or the name and dtype of an input. Weights and saved tensors get none."""
    boxes: list[Any] = [numbers[row] for row in rows]
    phase = next(rows[0].leaves()).nodes[0].call.phase
    drawn: dict[Value, tuple[int, int]] = {}
    edges = []
    for (source, target), dtype in connections(recording, rows).items():
        if isinstance(source, Value):
            if not (name := _input_name(recording, source, phase)):
                continue
            if source not in drawn or target - drawn[source][1] > _INPUT_REACH:
                drawn[source] = (len(boxes), target)
                boxes.append({"name": name, "dtype": source.dtype})
            source = drawn[source][0]
        edges.append([source, target, dtype])
    return boxes, edges


def _input_name(recording: Recording, value: Value, phase: str) -> str | None:
    origin = recording.origin(value)
    maker = recording.by_id.get(value.producer or "")
    if maker is None or maker.kind == "placeholder":
        return origin.name or origin.role if origin.role == ("input" if phase == "forward" else "gradient") else None
    is_same_pass = (maker.call.phase == "forward") == (phase == "forward")
    return f"from {maker.call.name}" if is_same_pass and origin.role not in WEIGHT_ROLES else None


def _dot_source(boxes: int, edges: list[list[Any]]) -> str:
    lines = [*map(str, range(boxes)), *(f"{source}->{target}" for source, target, _ in edges)]
    settings = f'ranksep=0.36;nodesep=0.3;node[shape=box,fixedsize=true,label="",{_BOX}];edge[arrowhead=none]'
    return "\n".join(("digraph{", settings, *lines, "}\n"))


def _lay_out(sources: dict[str, str]) -> dict[str, dict[str, Any]]:
    """One process does them all, and those that it finished in time are kept."""
    try:
        given = "".join(sources.values()).encode()
        printed = subprocess.run(["dot", "-Tplain"], input=given, capture_output=True, timeout=_SECONDS).stdout
    except subprocess.TimeoutExpired as late:
        printed = late.stdout or b""
    finished = printed.decode().replace("\r", "").replace("\\\n", "").split("stop\n")[:-1]
    return dict(zip(sources, map(_geometry, finished), strict=False))


def _geometry(plain: str) -> dict[str, Any]:
    """Graphviz's "plain" format, in pixels from the top left."""
    (_, _, width, height), *lines = (line.split() for line in plain.splitlines())

    def points(words: list[str]) -> list[int]:
        return [round((float(height) - float(w) if at % 2 else float(w)) * _PIXELS) for at, w in enumerate(words)]

    return {
        "size": points([width, "0"]),
        "boxes": {words[1]: points(words[2:4]) for words in lines if words[0] == "node"},
        "edges": {f"{w[1]} {w[2]}": points(w[4 : 4 + 2 * int(w[3])]) for w in lines if w[0] == "edge"},
    }
