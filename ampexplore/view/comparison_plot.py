"""The gap between two runs along the model, over the band that rounding explains. A click shows both sides' source.

It needs no script and no style sheet, so it works in a report, in the explorer and in a notebook with no kernel: each
column is the summary of a `details` element, and those that share a name close each other.
"""

from __future__ import annotations

import itertools
import math
import uuid
from collections.abc import Iterable
from dataclasses import replace

from ..analysis.compare.sentences import described, number
from ..model.comparison import Compared, Place, ValuePair
from .chart import ALARM, BLUE, FAINT, GREY, Axis, Chart, logarithmic_axis
from .display import MONO, MUTED, RULE
from .markup import Html, joined, tag

_MOST_COLUMNS = 200
_LINES_AROUND = 2
_HIGHLIGHT = f"background:{BLUE}26"


def plot(found: Compared) -> Html:
    pairs = _one_for_each_column(found.pairs)
    if not pairs:
        return Html()
    chart = _chart([_as_drawn(found, pair) for pair in pairs])
    marked = next((pair for pair in pairs if pair.parts), None)
    group = uuid.uuid4().hex
    columns = [
        _column(found, pair, _over_column(chart, index), group, is_open=pair is marked)
        for index, pair in enumerate(pairs)
    ]
    picture = tag("div", chart.inline(), columns, class_="gaps", style="position:relative;margin:6px 0")
    return joined([_legend(found, has_mark=marked is not None), picture])


def _one_for_each_column(pairs: list[ValuePair]) -> list[ValuePair]:
    """Of neighbours that must share a column, the one where the runs part, or else that with the least explained."""

    def interest(pair: ValuePair) -> tuple[bool, float]:
        return pair.parts, (pair.gap or 0) / (pair.explained or 1)

    size = math.ceil(len(pairs) / _MOST_COLUMNS) or 1
    return [max(pairs[start : start + size], key=interest) for start in range(0, len(pairs), size)]


def _as_drawn(found: Compared, pair: ValuePair) -> ValuePair:
    """Where the verdict rests on the runs in float32, their gap is the main curve, over float32's own band."""
    if found.reference_explains is None:
        return pair
    return replace(pair, gap=pair.float32_gap, float32_gap=pair.gap, explained=found.reference_explains)


def _chart(pairs: list[ValuePair]) -> Chart:
    chart = Chart("The gap along the model", Axis(0, len(pairs), {}), _gap_axis(pairs), (900, 230))
    chart.columns([pair.explained for pair in pairs], FAINT)
    for index, pair in enumerate(pairs):
        if pair.parts:
            chart.event(index + 0.5)

    dot_size = 6 if len(pairs) < 60 else 3
    for colour, gaps in ((GREY, [pair.float32_gap for pair in pairs]), (BLUE, [pair.gap for pair in pairs])):
        points = [(index + 0.5, gap) for index, gap in enumerate(gaps) if gap is not None]
        chart.curve(points, colour)
        chart.dots(points, colour, dot_size)

    start = 0
    for name, alike in itertools.groupby(map(_stretch_of, pairs)):
        end = start + len(list(alike))
        chart.stretch(start, end, name)
        start = end
    return chart


def _gap_axis(pairs: list[ValuePair]) -> Axis:
    """The powers of ten that hold all gaps, within 1e-11 and 1e6, and one more below them to stand for zero."""
    gaps = [gap for pair in pairs for gap in (pair.gap, pair.float32_gap, pair.explained)]
    powers = [math.floor(math.log10(gap)) for gap in gaps if gap and math.isfinite(gap)] or [0]
    highest = min(max(powers) + 1, 6)
    lowest = max(min(powers) - 1, -11)
    return logarithmic_axis(min(lowest, highest - 2), highest)


def _stretch_of(pair: ValuePair) -> str:
    """Name the part of the horizontal axis in which a pair lies."""
    is_forward = pair.a.phase == "forward"
    if not pair.dtypes[0]:
        return "the results, when the graph is compiled up to a call"
    if pair.is_change:
        return "changes"
    if pair.is_result:
        return "outputs" if is_forward else "gradients"
    return "forward" if is_forward else "backward"


def _legend(found: Compared, has_mark: bool) -> Html:
    as_it_ran = "the gap as the code ran"
    in_reference = f"the gap in {found.reference}"
    if found.reference_explains is None:
        keys = [_key(BLUE, as_it_ran), _key(FAINT, "what rounding explains", height=10)]
        second_curve = in_reference
    else:
        keys = [_key(BLUE, in_reference), _key(FAINT, f"what counts as equal in {found.reference}", height=10)]
        second_curve = as_it_ran
    if any(pair.float32_gap is not None for pair in found.pairs):
        keys.append(_key(GREY, second_curve))
    if has_mark:
        keys.append(_key(ALARM, "where the runs part"))
    hint = tag("i", "Click the plot to see the source.")
    return tag("div", keys, hint, style="display:flex;flex-wrap:wrap;gap:2px 16px;margin-top:8px;font-size:11px")


def _key(colour: str, meaning: str, height: int = 3) -> Html:
    swatch = f"display:inline-block;vertical-align:middle;width:16px;height:{height}px;background:{colour}"
    return tag("span", tag("span", style=swatch), " ", meaning)


def _over_column(chart: Chart, index: int) -> str:
    """Give the style of a box that covers one column, also where the chart has shrunk to fit the page."""

    def length(pixels: float) -> str:
        return f"min({pixels:.2f}px,{100 * pixels / chart.width:.3f}%)"

    left = chart.x(index)
    width = chart.x(index + 1) - left
    return f"position:absolute;top:0;left:{length(left)};width:{length(width)};aspect-ratio:{width:.2f}/{chart.bottom};"


def _column(found: Compared, pair: ValuePair, box: str, group: str, is_open: bool) -> Html:
    title = pair.name or described(found, pair.a).replace("`", "")
    figures = []
    if pair.gap is not None:
        figures.append(f"the gap is {number(pair.gap)}")
    figures.append(f"rounding explains up to {number(pair.explained)}")
    if pair.float32_gap is not None:
        figures.append(f"in {found.reference} it is {number(pair.float32_gap)}")
    places = list(zip((pair.a, pair.b), pair.dtypes, strict=True))
    if pair.parts and not {pair.a, pair.b}.issuperset(found.places):
        places = [(place, "") for place in found.places]  # They part at calls whose values have no counterpart.
    return tag(
        "details",
        tag("summary", title=title, aria_label=title, style=f"{box}display:block;cursor:pointer"),
        tag("div", style=f"{box}pointer-events:none;{_HIGHLIGHT}"),
        tag("div", tag("b", title), f": {'; '.join(figures)}.", style="margin-top:8px"),
        sources(found, places),
        name=group,
        open=is_open,
        style="margin:0",
    )


def sources(found: Compared, places: Iterable[tuple[Place, str]]) -> Html:
    """Show places side by side, each with its dtype and the lines around it."""
    cells = []
    for place, dtype in places:
        label = found.labels[place.side == "b"]
        side = place.side if label == place.side else f"{place.side} ({label})"
        what = described(found, place).replace("`", "")
        if dtype:
            what += f", {dtype}"
        head = tag("div", tag("b", side), " ", what, style=f"padding:2px 8px;border-bottom:{RULE}")
        cells.append(tag("div", head, _lines(found, place), style=f"flex:1 1 340px;min-width:0;border:{RULE}"))
    return tag("div", cells, style="display:flex;flex-wrap:wrap;gap:8px;margin-top:6px")


def _lines(found: Compared, place: Place) -> Html | None:
    if not place.line:
        return tag("div", "No line of yours makes this call: torch does.", style=f"padding:2px 8px;{MUTED}")
    source = found.source(place)
    if not source:
        return None
    around = range(place.line - _LINES_AROUND, place.line + _LINES_AROUND + 1)
    near = {line: source.lines[line] for line in around if line in source.lines}
    indent = min((len(text) - len(text.lstrip()) for text in near.values() if text.strip()), default=0)
    rows = []
    for line, text in near.items():
        look = _HIGHLIGHT if line == place.line else MUTED
        rows.append(tag("div", f"{line:>4}  {text[indent:]}", style=f"padding:0 8px;{look}"))
    return tag("div", rows, style=f"{MONO}white-space:pre-wrap;overflow-wrap:anywhere")
