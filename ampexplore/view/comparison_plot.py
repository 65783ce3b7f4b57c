"""The gap between two runs along the model, over the band that rounding explains. A click shows both sides' source.

It needs no script and no style sheet, so it works in a report, in the explorer and in a notebook with no kernel: each
column is the summary of a `details` element, and those that share a name close each other.
"""

from __future__ import annotations

import itertools
import math
import uuid
from collections.abc import Callable, Iterable
from dataclasses import replace
from html import escape

from ..analysis.compare.sentences import described, number
from ..model.comparison import Compared, Place, ValuePair
from .assets import RED

_MOST_COLUMNS = 200
_HEIGHT, _CONTEXT = 210, 2
_GAP, _WIDE, _BAND, _RULE = "#2b7de9", "#888888", "#88888833", "#88888866"
_MONO = "font-family:ui-monospace,Menlo,Consolas,monospace;font-size:12px;"
_SMALL = "font-size:11px;line-height:14px;white-space:nowrap;"
_STROKE = 'fill="none" vector-effect="non-scaling-stroke" stroke-linecap="round" stroke-linejoin="round"'


def plot(found: Compared) -> str:
    if not (pairs := _columns(found.pairs)):
        return ""
    drawn = [_as_drawn(found, pair) for pair in pairs]
    scale = _Scale(drawn)
    group, marked = uuid.uuid4().hex, next((pair for pair in pairs if pair.parts), None)
    clicks = (_column(found, pair, index, len(pairs), group, pair is marked) for index, pair in enumerate(pairs))
    return (
        f'{_legend(found, marked is not None)}<div class="gaps" style="position:relative;margin:6px 0 6px 44px">'
        f"{_drawing(drawn, scale)}{scale.labels()}{_stretches(pairs)}{''.join(clicks)}</div>"
    )


def _as_drawn(found: Compared, pair: ValuePair) -> ValuePair:
    """Where the verdict rests on the runs in float32, their gap is the main curve, over float32's own band."""
    if found.reference_explains is None:
        return pair
    return replace(pair, gap=pair.float32_gap, float32_gap=pair.gap, explained=found.reference_explains)


def _columns(pairs: list[ValuePair]) -> list[ValuePair]:
    """Of neighbours that must share a column, the one where the runs part, or else that with the least explained."""
    size = math.ceil(len(pairs) / _MOST_COLUMNS) or 1
    return [
        max(pairs[start : start + size], key=lambda pair: (pair.parts, (pair.gap or 0) / (pair.explained or 1)))
        for start in range(0, len(pairs), size)
    ]


class _Scale:
    """Powers of ten from the top down. Zero lies on the bottom line, and infinity on the top one."""

    def __init__(self, pairs: list[ValuePair]) -> None:
        gaps = (gap for pair in pairs for gap in (pair.gap, pair.float32_gap, pair.explained))
        powers = [math.log10(gap) for gap in gaps if gap and math.isfinite(gap)] or [0.0]
        self.high = min(math.floor(max(powers)) + 1, 6)
        self.low = min(max(math.floor(min(powers)) - 1, -11), self.high - 2)

    def y(self, gap: float) -> float:
        power = min(max(math.log10(gap), self.low), self.high) if gap > 0 else self.low
        return round(6 + (_HEIGHT - 12) * (self.high - power) / (self.high - self.low), 1)

    def ticks(self) -> list[tuple[float, str]]:
        step = math.ceil((self.high - self.low) / 7)
        powers = range(self.high, self.low + step - 1, -step)
        return [*((self.y(10.0**power), f"1e{power}" if power else "1") for power in powers), (self.y(0), "0")]

    def labels(self) -> str:
        style = f"position:absolute;right:100%;padding-right:6px;{_SMALL}"
        return "".join(f'<span style="{style}top:{y - 7}px">{text}</span>' for y, text in self.ticks())


def _drawing(pairs: list[ValuePair], scale: _Scale) -> str:
    width = len(pairs)
    steps = "".join(f"V{scale.y(pair.explained)}h1" for pair in pairs)
    rules = "".join(f"M0 {y}h{width}" for y, _ in scale.ticks())

    def curve(gap_of: Callable[[ValuePair], float | None], colour: str) -> str:
        gaps = ((index, gap_of(pair)) for index, pair in enumerate(pairs))
        points = [f"{index + 0.5} {scale.y(gap)}" for index, gap in gaps if gap is not None]
        dots = "".join(f"M{point}h0.0001" for point in points)
        return (
            f'<polyline points="{" ".join(points)}" stroke="{colour}" stroke-width="1.5" {_STROKE}/>'
            f'<path d="{dots}" stroke="{colour}" stroke-width="{6 if width < 60 else 3}" {_STROKE}/>'
        )

    marks = "".join(f"M{index + 0.5} 0v{_HEIGHT}" for index, pair in enumerate(pairs) if pair.parts)
    return (
        f'<svg viewBox="0 0 {width} {_HEIGHT}" preserveAspectRatio="none" role="img" aria-label="The gap along the '
        f'model" style="display:block;width:100%;max-width:none;height:{_HEIGHT}px">'
        f'<path d="M0 {scale.y(0)}{steps}V{scale.y(0)}Z" fill="{_BAND}"/>'
        f'<path d="{rules}" stroke="{_BAND}" {_STROKE}/><path d="{marks}" stroke="{RED}" stroke-width="2" {_STROKE}/>'
        f"{curve(lambda pair: pair.float32_gap, _WIDE)}{curve(lambda pair: pair.gap, _GAP)}</svg>"
    )


def _stretches(pairs: list[ValuePair]) -> str:
    """Names for the horizontal axis, each as wide as its columns."""

    def name(pair: ValuePair) -> str:
        if not pair.dtypes[0]:
            return "the results, when the graph is compiled up to a call"
        if pair.is_change:
            return "changes"
        if pair.is_result:
            return "outputs" if pair.a.phase == "forward" else "gradients"
        return "forward" if pair.a.phase == "forward" else "backward"

    style = f"min-width:0;overflow:hidden;text-overflow:ellipsis;border-left:1px solid {_RULE};{_SMALL}"
    cells = (
        f'<span title="{text}" style="flex:{len(list(alike))} 0 0;{style}">&nbsp;{text}</span>'
        for text, alike in itertools.groupby(map(name, pairs))
    )
    return f'<div style="display:flex">{"".join(cells)}</div>'


def _legend(found: Compared, has_mark: bool) -> str:
    main, other, band = "the gap as the code ran", f"the gap in {found.reference}", "what rounding explains"
    if found.reference_explains is not None:
        main, other, band = other, main, f"what counts as equal in {found.reference}"
    keys = [(_GAP, 3, main), (_BAND, 10, band)]
    if any(pair.float32_gap is not None for pair in found.pairs):
        keys.append((_WIDE, 3, other))
    keys += [(RED, 3, "where the runs part")] * has_mark
    swatch = "display:inline-block;vertical-align:middle;width:16px;"
    items = (f'<span><span style="{swatch}height:{h}px;background:{c}"></span> {text}</span>' for c, h, text in keys)
    hint = "<span><i>Click the plot to see the source.</i></span>"
    return f'<div style="display:flex;flex-wrap:wrap;gap:2px 16px;margin-top:8px;{_SMALL}">{"".join(items)}{hint}</div>'


def _column(found: Compared, pair: ValuePair, index: int, count: int, group: str, is_open: bool) -> str:
    box = f"position:absolute;top:0;left:{100 * index / count:.3f}%;width:{100 / count:.3f}%;height:{_HEIGHT}px;"
    title = escape(pair.name or described(found, pair.a).replace("`", ""))
    figures = [f"the gap is {number(pair.gap)}"] if pair.gap is not None else []
    figures.append(f"rounding explains up to {number(pair.explained)}")
    if pair.float32_gap is not None:
        figures.append(f"in {found.reference} it is {number(pair.float32_gap)}")
    places = list(zip((pair.a, pair.b), pair.dtypes, strict=True))
    if pair.parts and not {pair.a, pair.b}.issuperset(found.places):
        places = [(place, "") for place in found.places]  # They part at calls whose values have no counterpart.
    return (
        f'<details name="{group}" style="margin:0"{" open" * is_open}>'
        f'<summary title="{title}" aria-label="{title}" style="{box}display:block;cursor:pointer"></summary>'
        f'<div style="{box}pointer-events:none;background:{_GAP}26"></div>'
        f'<div style="margin-top:8px"><b>{title}</b>: {"; ".join(figures)}.</div>'
        f"{sources(found, places)}</details>"
    )


def sources(found: Compared, places: Iterable[tuple[Place, str]]) -> str:
    """Side by side, each place with its dtype and the lines around it."""
    cells = []
    for place, dtype in places:
        label = found.labels[place.side == "b"]
        side = place.side if label == place.side else f"{place.side} ({label})"
        what = described(found, place).replace("`", "") + (f", {dtype}" if dtype else "")
        head = (
            f'<div style="padding:2px 8px;border-bottom:1px solid {_RULE}"><b>{escape(side)}</b> {escape(what)}</div>'
        )
        cells.append(
            f'<div style="flex:1 1 340px;min-width:0;border:1px solid {_RULE}">{head}{_lines(found, place)}</div>'
        )
    return f'<div style="display:flex;flex-wrap:wrap;gap:8px;margin-top:6px">{"".join(cells)}</div>'


def _lines(found: Compared, place: Place) -> str:
    if not place.line:
        return '<div style="padding:2px 8px;opacity:.7">No line of yours makes this call: torch does.</div>'
    if not (source := found.source(place)):
        return ""
    around = range(place.line - _CONTEXT, place.line + _CONTEXT + 1)
    near = {line: source.lines[line] for line in around if line in source.lines}
    indent = min((len(text) - len(text.lstrip()) for text in near.values() if text.strip()), default=0)
    rows = (
        f'<div style="padding:0 8px;{f"background:{_GAP}26" if line == place.line else "opacity:.7"}">'
        f"{line:>4}  {escape(text[indent:])}</div>"
        for line, text in near.items()
    )
    return f'<div style="{_MONO}white-space:pre-wrap;overflow-wrap:anywhere">{"".join(rows)}</div>'
