"""The differences between two stages, as a display and as a table."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..analysis.words import count
from ..model.diff import Behaviour, Difference, StageComparison
from ..model.dtypes import family, short
from ..model.recording import Recording
from .assets import RED, palette
from .display import (
    MONO,
    MUTED,
    RULE,
    Blank,
    DisplayBlock,
    Either,
    Figure,
    Folded,
    Line,
    Margins,
    Paragraph,
    Section,
    Words,
    marked_up,
    muted,
    pill,
    plain,
    separated,
    spelt,
    strong,
)
from .markup import Content, Html, tag

if TYPE_CHECKING:
    import pandas as pd

Recordings = tuple[Recording, Recording]

_MOST_CAUSES_IN_TEXT = 8
_MOST_CAUSES_IN_HTML = 40
_MOST_CONSEQUENCES_IN_TEXT = 3
_MOST_CONSEQUENCES_IN_HTML = 25
_NO_VALUES = "This compares ops and dtypes, and no values. ax.compare(a, b) compares those."

_CELL = "text-align:left;vertical-align:top;padding:5px 10px;background:none;overflow-wrap:anywhere;"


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
    causes = len(comparison.causes)
    compared = count(comparison.compared, "call")
    if not comparison.differences:
        verdict = f"no difference in {compared}" if comparison.compared else "no call in common"
        return f"{a} against {b}: {verdict}"
    following = len(comparison.differences) - causes
    consequences = f" and {count(following, 'consequence')}" if following else ""
    return f"{a} against {b}: {count(causes, 'cause')}{consequences}, in {compared}"


def blocks(comparison: StageComparison, recordings: Recordings) -> list[DisplayBlock]:
    """A page has room for more causes than a terminal, and shows their consequences in full."""
    causes = [_Contrast(entry, comparison.labels, recordings) for entry in _causes(comparison)]
    return [
        Line(strong(_headline(comparison))),
        Either(in_text=_in_brief(causes), in_html=_in_full(causes)),
        Blank(),
        *(Paragraph(muted(note)) for note in [*comparison.notes, _NO_VALUES]),
    ]


def _in_brief(causes: list[_Contrast]) -> list[DisplayBlock]:
    shown: list[DisplayBlock] = []
    for number, cause in enumerate(causes[:_MOST_CAUSES_IN_TEXT], 1):
        following = cause.following()[:_MOST_CONSEQUENCES_IN_TEXT]
        within: list[DisplayBlock] = [cause]
        within += [Paragraph(f"then {later.place}: {later.why}", hang=5) for later in following]
        rest = cause.consequence_count - len(following)
        if rest:
            within.append(Line(f"and {rest:,} more: see table()"))
        shown += [Blank(), Section(f"{number}. {cause.place}  {cause.title}", within, indent=3)]
    if len(causes) > _MOST_CAUSES_IN_TEXT:
        shown += [Blank(), Line(f"{len(causes) - _MOST_CAUSES_IN_TEXT:,} more lines with a cause: see table()")]
    return shown


def _in_full(causes: list[_Contrast]) -> list[DisplayBlock]:
    if not causes:
        return []
    shown: list[DisplayBlock] = [Figure(_grid([tag("th", label, style=_CELL) for label in ("", *causes[0].labels)]))]
    for cause in causes[:_MOST_CAUSES_IN_HTML]:
        shown.append(cause)
        following = cause.following()
        if following:
            within = [*following[:_MOST_CONSEQUENCES_IN_HTML], *_more(len(following) - _MOST_CONSEQUENCES_IN_HTML)]
            title = count(cause.consequence_count, "consequence")
            shown.append(Folded(title, within, is_open=following[0].is_failure))
    return shown + _more(len(causes) - _MOST_CAUSES_IN_HTML)


def _more(number: int) -> list[DisplayBlock]:
    return [Paragraph(muted(f"{number:,} more: see table()."))] if number > 0 else []


class _Contrast:
    """The block for one difference. What the two sides did is on two lines of text, and in two columns of a page."""

    def __init__(self, entry: _Repeats, labels: tuple[str, str], recordings: Recordings, is_cause: bool = True) -> None:
        self._entry = entry
        self._item = item = entry.difference
        self._recordings = recordings
        self._is_cause = is_cause
        is_line_of_a = item.a is not None and item.a.site == item.site
        recording = recordings[0] if is_line_of_a else recordings[1]
        self._code = recording.code(item.site)
        self.place = recording.place(item.site)
        self.labels = labels
        self.title = _title(entry)
        self.why = item.why
        self.is_failure = item.kind in ("error", "nonfinite")
        self.consequence_count = len(entry.consequences)

    def following(self) -> list[_Contrast]:
        entries = _folded(self._entry.consequences)
        return [_Contrast(entry, self.labels, self._recordings, is_cause=False) for entry in entries]

    def lines(self, margins: Margins) -> Iterator[str]:
        if self._code:
            yield f"{margins.indent}> {self._code}"
        width = max(map(len, self.labels)) + 2
        for label, side in zip(self.labels, (self._item.a, self._item.b), strict=True):
            said = "; ".join(filter(None, map(plain, self._about(side))))
            yield margins.wrap(f"{label}:".ljust(width) + said, hang=width)
        yield margins.wrap(self.why)

    def html(self) -> Html:
        cells: list[Content] = [[tag("b", self.title), " ", tag("span", self.place, style=MUTED), _code(self._code)]]
        for side, recording in zip((self._item.a, self._item.b), self._recordings, strict=True):
            said = [tag("div", marked_up(words)) for words in self._about(side)]
            if side and recording.code(side.site) != self._code and side.site != recording.site:
                said += [tag("div", recording.place(side.site), style=MUTED), _code(recording.code(side.site))]
            cells.append(said)
        grid = _grid(
            [tag("td", cell, style=f"{_CELL}border-top:{RULE}") for cell in cells],
            [tag("td", self.why, colspan=3, style=f"{_CELL}padding-top:0")],
        )
        return grid if self._is_cause else tag("div", grid, style="background:rgba(128,128,128,.09);max-width:1000px")

    def _about(self, side: Behaviour | None) -> list[Words]:
        """Say which dtypes a side had, and what went wrong there."""
        if side is None:
            return [muted("does not raise here" if self._item.kind == "error" else "no such call")]
        if side.error:
            return [_flow(side), [_alarm("raises"), textwrap.shorten(side.error, 300, placeholder=" ...")]]
        if side.nonfinite:
            return [_flow(side), [_alarm("!"), f"{side.nonfinite:,} inf or NaN"]]
        return [_flow(side)]


def _title(entry: _Repeats) -> str:
    item = entry.difference
    title = item.call or item.phase
    if item.call and item.phase != "forward":
        title += f" ({item.phase})"
    if item.module:
        title += f" in {item.module}"
    if entry.times > 1:
        title += f", x{entry.times}"
    return title


def _flow(side: Behaviour) -> Words:
    """As "fp32 -> runs in fp16 -> fp32"."""
    steps = []
    if side.takes:
        steps.append(_dtypes(side.takes))
    if side.dtype:
        steps.append(["runs in ", _dtypes([side.dtype])])
    if side.gives and side.gives != (side.dtype,):
        steps.append(_dtypes(side.gives))
    return separated(steps, spelt(" -> ", " → "))


def _dtypes(names: Iterable[str]) -> Words:
    return separated([pill(short(name), palette().get(family(name), RED)) for name in names], ", ")


def _alarm(sign: str) -> Words:
    return spelt("", [pill(sign, RED), " "])


def _code(text: str) -> Html:
    return tag("div", text, style=MONO)


def _grid(*rows: list[Html]) -> Html:
    """The columns have fixed widths, so that tables which follow each other read as one."""
    columns = tag("colgroup", [tag("col", style=f"width:{share}%") for share in (36, 32, 32)])
    layout = "width:100%;max-width:1000px;table-layout:fixed;border-collapse:collapse;margin:0;"
    body = [tag("tr", cells, style="background:none") for cells in rows]
    return tag("table", columns, body, style=f"{layout}font:13px/1.45 system-ui,sans-serif;color:inherit")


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
