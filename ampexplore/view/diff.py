"""A comparison as text, as a table, and side by side in HTML."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from html import escape
from typing import TYPE_CHECKING, Any

from ..analysis.words import count
from ..model.diff import Behaviour, Difference, StageComparison
from ..model.dtypes import family, short
from ..model.recording import Recording
from .assets import RED, palette
from .wording import NO_MATH, wrapped

if TYPE_CHECKING:
    import pandas as pd

Recordings = tuple[Recording, Recording]

_MOST_CAUSES_IN_TEXT, _MOST_CAUSES_IN_HTML = 8, 40
_MOST_CONSEQUENCES_IN_TEXT, _MOST_CONSEQUENCES_IN_HTML = 3, 25
_NO_VALUES = "This compares ops and dtypes, and no values. ax.compare(a, b) compares those."

# Inline styles on the page's own colours: they survive a notebook's sanitiser, and fit any theme.
_CELL = "text-align:left;vertical-align:top;padding:5px 10px;background:none;overflow-wrap:anywhere;"
_RULE = "border-top:1px solid rgba(128,128,128,.4);"
_MONO = "font-family:ui-monospace,Menlo,Consolas,monospace;font-size:12px;"
_MUTED = "opacity:.72;"


@dataclass(slots=True)
class _Repeats:
    """A difference, how often it repeats on its line, and what follows from all of these."""

    difference: Difference
    times: int = 0
    consequences: list[Difference] = field(default_factory=list)


def _folded(differences: list[Difference], following: dict[int, list[Difference]] | None = None) -> list[_Repeats]:
    entries: dict[Any, _Repeats] = {}
    for index, item in enumerate(differences):
        sides = [side and (side.takes, side.dtype, side.gives) for side in (item.a, item.b)]
        entry = entries.setdefault((item.kind, item.phase, item.call, item.site, *sides), _Repeats(item))
        entry.times += 1
        entry.consequences += following[index] if following else ()
    return list(entries.values())


def _causes(comparison: StageComparison) -> list[_Repeats]:
    following = defaultdict(list)
    for item in sorted(comparison.differences, key=lambda item: (item.kind != "error", item.kind != "nonfinite")):
        if item.cause is not None:
            following[item.cause].append(item)
    return _folded(comparison.causes, following)


def _headline(comparison: StageComparison) -> str:
    a, b = comparison.labels
    causes, compared = len(comparison.causes), count(comparison.compared, "call")
    if not comparison.differences:
        verdict = f"no difference in {compared}" if comparison.compared else "no call in common"
        return f"{a} against {b}: {verdict}"
    following = len(comparison.differences) - causes
    consequences = f" and {count(following, 'consequence')}" if following else ""
    return f"{a} against {b}: {count(causes, 'cause')}{consequences}, in {compared}"


def _title(entry: _Repeats) -> str:
    item = entry.difference
    name = f"{item.call} ({item.phase})" if item.call and item.phase != "forward" else item.call or item.phase
    return name + (f" in {item.module}" if item.module else "") + (f", x{entry.times}" if entry.times > 1 else "")


def _where(item: Difference, recordings: Recordings) -> tuple[str, str]:
    recording = recordings[item.a is None or item.a.site != item.site]
    return recording.place(item.site), recording.code(item.site)


def _absent(item: Difference) -> str:
    return "does not raise here" if item.kind == "error" else "no such call"


def _flow(side: Behaviour, show: Callable[[str], str], arrow: str) -> str:
    """As "fp32 -> runs in fp16 -> fp16"."""
    parts = [", ".join(map(show, side.takes)), side.dtype and f"runs in {show(side.dtype)}"]
    if side.gives != (side.dtype,):
        parts.append(", ".join(map(show, side.gives)))
    return f" {arrow} ".join(filter(None, parts))


def _outcome(side: Behaviour) -> str:
    if side.error:
        return textwrap.shorten(side.error, 300, placeholder=" ...")
    return f"{side.nonfinite:,} inf or NaN" if side.nonfinite else ""


def as_text(comparison: StageComparison, recordings: Recordings) -> str:
    lines, causes = [_headline(comparison)], _causes(comparison)
    width = max(map(len, comparison.labels)) + 2
    for number, entry in enumerate(causes[:_MOST_CAUSES_IN_TEXT], 1):
        item = entry.difference
        place, code = _where(item, recordings)
        lines += ["", f"{number}. {place}  {_title(entry)}", *([f"   > {code}"] if code else [])]
        for label, side in zip(comparison.labels, (item.a, item.b), strict=True):
            said = "; ".join(filter(None, [_flow(side, short, "->"), _outcome(side)])) if side else _absent(item)
            lines.append(wrapped(f"{label + ':':<{width}}{said}", "   ", " " * (3 + width)))
        lines.append(wrapped(item.why, "   "))
        following = _folded(entry.consequences)
        for later in following[:_MOST_CONSEQUENCES_IN_TEXT]:
            place = _where(later.difference, recordings)[0]
            lines.append(wrapped(f"then {place}: {later.difference.why}", "   ", " " * 8))
        if rest := len(entry.consequences) - len(following[:_MOST_CONSEQUENCES_IN_TEXT]):
            lines.append(f"   and {rest:,} more: see table()")
    if len(causes) > _MOST_CAUSES_IN_TEXT:
        lines += ["", f"{len(causes) - _MOST_CAUSES_IN_TEXT:,} more lines with a cause: see table()"]
    return "\n".join([*lines, "", *map(wrapped, [*comparison.notes, _NO_VALUES])])


def as_html(comparison: StageComparison, recordings: Recordings) -> str:
    causes = _causes(comparison)
    parts = [f'<div style="font-weight:bold;padding:5px 10px">{escape(_headline(comparison))}</div>']
    if causes:
        heads = "".join(f'<th style="{_CELL}">{escape(label)}</th>' for label in ("", *comparison.labels))
        parts.append(_grid(f'<tr style="background:none">{heads}</tr>'))
    for entry in causes[:_MOST_CAUSES_IN_HTML]:
        parts.append(_grid(_rows(entry, recordings)))
        if following := _folded(entry.consequences):
            rows = "".join(_rows(later, recordings) for later in following[:_MOST_CONSEQUENCES_IN_HTML])
            rest = _remark(_more(len(following) - _MOST_CONSEQUENCES_IN_HTML))
            is_open = " open" if following[0].difference.kind in ("error", "nonfinite") else ""
            parts.append(
                f'<details{is_open}><summary style="cursor:pointer;padding:0 10px 6px;{_MUTED}">'
                f"{count(len(entry.consequences), 'consequence')}</summary>"
                f'<div style="background:rgba(128,128,128,.09)">{_grid(rows)}{rest}</div></details>'
            )
    parts += map(_remark, [_more(len(causes) - _MOST_CAUSES_IN_HTML), *comparison.notes, _NO_VALUES])
    style = "font:13px/1.45 system-ui,sans-serif;max-width:1000px;width:100%"
    return f'<div class="{NO_MATH}" style="{style}">{"".join(parts)}</div>'


def _more(number: int) -> str:
    return f"{number:,} more: see table()." if number > 0 else ""


def _remark(text: str) -> str:
    return f'<div style="padding:3px 10px;{_MUTED}">{escape(text)}</div>' if text else ""


def _grid(rows: str) -> str:
    columns = '<colgroup><col style="width:36%"><col style="width:32%"><col style="width:32%"></colgroup>'
    style = "width:100%;table-layout:fixed;border-collapse:collapse;margin:0;font:inherit;color:inherit"
    return f'<table style="{style}">{columns}{rows}</table>'


def _rows(entry: _Repeats, recordings: Recordings) -> str:
    item = entry.difference
    place, code = _where(item, recordings)
    cells = [f'<b>{escape(_title(entry))}</b> <span style="{_MUTED}">{escape(place)}</span>{_code(code)}']
    for side, recording in zip((item.a, item.b), recordings, strict=True):
        if side is None:
            cells.append(f'<span style="{_MUTED}">{_absent(item)}</span>')
            continue
        cell = _flow(side, lambda dtype: _pill(short(dtype), palette().get(family(dtype), RED)), "&rarr;")
        if outcome := _outcome(side):
            cell += f"<div>{_pill('raises' if side.error else '!', RED)} {escape(outcome)}</div>"
        own = recording.place(side.site), recording.code(side.site)
        if own[1] != code and side.site != recording.site:
            cell += f'<div style="{_MUTED}">{escape(own[0])}</div>{_code(own[1])}'
        cells.append(cell)
    first = "".join(f'<td style="{_CELL}{_RULE}">{cell}</td>' for cell in cells)
    second = f'<td colspan="3" style="{_CELL}padding-top:0">{escape(item.why)}</td>'
    return f'<tr style="background:none">{first}</tr><tr style="background:none">{second}</tr>'


def _code(text: str) -> str:
    return f'<div style="{_MONO}">{escape(text)}</div>' if text else ""


def _pill(text: str, colour: str) -> str:
    style = f"{_MONO}font-weight:bold;padding:1px 6px;border-radius:4px;color:#fff;background-color:{colour}"
    return f'<span style="{style}">{escape(text)}</span>'


_COLUMNS: dict[str, Callable[[Difference], Any]] = {
    "kind": lambda item: item.kind,
    "phase": lambda item: item.phase,
    "module": lambda item: item.module,
    "call": lambda item: item.call,
    "file": lambda item: item.site and item.site.file,
    "line": lambda item: item.site and item.site.line,
}
_SIDE_COLUMNS: dict[str, Callable[[Behaviour], Any]] = {
    "dtype": lambda side: side.dtype,
    "in_dtypes": lambda side: side.takes,
    "out_dtypes": lambda side: side.gives,
    "error": lambda side: side.error,
    "id": lambda side: side.node_id,
}


def as_table(comparison: StageComparison) -> pd.DataFrame:
    from .table import frame

    items = comparison.differences
    columns = {name: [cell(item) for item in items] for name, cell in _COLUMNS.items()}
    columns |= {"why": [item.why for item in items], "cause": [item.cause for item in items]}
    for name, cell in _SIDE_COLUMNS.items():
        columns[f"a_{name}"] = [item.a and cell(item.a) for item in items]
        columns[f"b_{name}"] = [item.b and cell(item.b) for item in items]
    table = frame(columns).astype({"cause": "Int64"})
    table.attrs.update(labels=comparison.labels, notes=list(comparison.notes))
    return table
