"""The check of an op: its findings, and the matrix of conditions by results."""

from __future__ import annotations

from collections import Counter
from typing import Any

from ..analysis import words
from ..model.op_check import FAKE_KERNEL, MEMORY, Cell, OpVerdict
from ..model.recording import Recording
from . import assets, display, report
from .display import Blank, DisplayBlock, Figure, Headline
from .findings import Findings
from .markup import Html, tag

_STYLE = Html("""<style>
.ax-matrix { border-collapse: collapse; font-size: 12px; margin: 10px 0; }
.ax-matrix th { font-weight: normal; text-align: left; padding: 1px 12px 1px 0; }
.ax-matrix thead th { font-weight: bold; text-align: center; padding: 2px 8px; }
.ax-matrix th[scope=rowgroup] { font-weight: bold; vertical-align: top; }
.ax-matrix tbody { border-top: 1px solid #8884; }
.ax-matrix td { padding: 1px; }
.ax-matrix button { all: unset; box-sizing: border-box; display: block; width: 100%; min-width: 72px; padding: 1px 8px;
  border-radius: 3px; text-align: center; white-space: nowrap; cursor: pointer; }
.ax-matrix button:is(:hover, :focus-visible, [aria-pressed=true]) { outline: 2px solid #3b82f6; outline-offset: -1px; }
.ax-matrix .right { background: rgba(26, 127, 55, .16); }
.ax-matrix .wrong { background: #c5221f; color: #fff; font-weight: bold; }
.ax-matrix .refused { background: rgba(191, 135, 0, .22); }
.ax-matrix .skipped { background: rgba(127, 127, 127, .16); }
</style>""")
_PAGE_STYLE = Html("""<style>
:root { color-scheme: light dark; font: 14px system-ui, sans-serif; }
#check { padding: 12px 20px; }
#explorer:not(:empty) { height: 100vh; border-top: 1px solid #8886; }
</style>""")


class OpFindings(Findings):
    """The findings of an op's check, which come from its verdict and not from a recording's ops."""

    def __init__(self, verdict: OpVerdict, recording: Recording) -> None:
        self.extend(verdict.findings)
        self.checked, self.unchecked = verdict.checked, [*verdict.incomplete, *verdict.unchecked]
        self._recording, self._reasons = recording, verdict.incomplete
        self.complete = not verdict.incomplete


def summary(title: str, verdict: OpVerdict, findings: OpFindings) -> list[DisplayBlock]:
    """The headline with the count of conditions, and the findings."""
    outcomes = Counter(_outcome_of_row(cells) for cells in _rows(verdict).values())
    counts = ", ".join(
        f"{outcomes[name]} {name}" for name in ("right", "wrong", "refused", "skipped") if outcomes[name]
    )
    line = f"{words.count(outcomes.total(), 'condition')}: {counts}.{verdict.scope and ' '}{verdict.scope}"
    return [Headline(f"{title}: {findings.headline()}"), display.Paragraph(line), *findings._blocks()[1:]]


def _rows(verdict: OpVerdict) -> dict[str, dict[str, Cell]]:
    rows: dict[str, dict[str, Cell]] = {}
    for cell in verdict.cells:
        rows.setdefault(cell.condition, {})[cell.result] = cell
    return rows


def _outcome_of_row(cells: dict[str, Cell]) -> str:
    """A row is right only if a tensor was compared, and not for its memory alone."""
    outcomes = {cell.outcome for cell in cells.values() if cell.outcome != "right" or cell.error is not None}
    return next((name for name in ("wrong", "refused", "right") if name in outcomes), "skipped")


def matrix(verdict: OpVerdict) -> Html:
    """A table with a button in each cell. `matrix.js` makes them work."""
    rows = _rows(verdict)
    first_seen = dict.fromkeys(cell.result for cell in verdict.cells)
    results = sorted(first_seen, key=lambda name: name in (MEMORY, FAKE_KERNEL))
    head = tag("tr", tag("td", colspan=2), (tag("th", name, scope="col") for name in results))
    groups = []
    for family in dict.fromkeys(verdict.families.values()):
        names = [name for name in rows if verdict.families[name] == family]
        heading = tag("th", family, scope="rowgroup", rowspan=len(names))
        lines: list[Html] = []
        for name in names:
            cells = (tag("td", _button(rows[name].get(result))) for result in results)
            lines.append(tag("tr", None if lines else heading, tag("th", name, scope="row"), cells))
        groups.append(tag("tbody", lines))
    return tag("div", _STYLE, tag("table", tag("thead", head), groups, class_="ax-matrix"), style="overflow-x:auto")


def _button(cell: Cell | None) -> Html | None:
    if cell is None:
        return None
    label: str = cell.outcome
    said = [f"{cell.result} under {cell.condition}: {cell.outcome}."]
    if cell.error is not None and cell.allowed is not None and cell.outcome != "skipped":
        label = "inf or NaN" if cell.error == float("inf") else f"{cell.error:.1e}" if cell.error else "exact"
        said.append(f"Its error is {cell.error:.2g}, and {cell.allowed:.2g} is allowed.")
    title = " ".join([*said, cell.detail]).strip()
    return tag("button", label, class_=cell.outcome, title=title, aria_label=title, data_condition=cell.condition)


def matrix_blocks(verdict: OpVerdict) -> list[DisplayBlock]:
    hint = "Each cell has the relative error of one result. Click it to open the explorer on that run."
    return [Blank(), display.Paragraph(display.muted(hint)), Figure(matrix(verdict))]


def page(title: str, blocks: list[DisplayBlock], states: dict[str, Any]) -> str:
    """The report. `states` has, by condition, what the viewer shows of its run, or a sentence on why it cannot."""
    body = [_PAGE_STYLE, tag("div", display.as_html(blocks), id="check"), tag("div", id="explorer")]
    script = f"{assets.script()}{assets.module('matrix', 'startReport')}startReport(render);\n"
    return report.with_script(title, body, states, script)
