"""The plot of headroom over the steps of a run."""

from __future__ import annotations

import math
import os
import re
from collections import defaultdict
from pathlib import Path

from ..model.destination import check_destination, write_whole
from ..model.trend import Sample
from . import display
from .chart import BLUE, Chart, Point, counting_axis

_TITLE = "Headroom in forward: doublings left before a value overflows"
_COLOURS = ("#d27d00", BLUE, "#0b9a6d", "#d1478c", "#8b6cf0")  # They can be read on light and on dark.
_UNNAMED = "#88888888"
_MOST_DOTS = 60
_MOST_POINTS = 400
_LONGEST_NAME = 36


class Plot:
    """Shows itself in a notebook. `svg` is its source, and `inline` the same in the colours of the page around it."""

    def __init__(self, chart: Chart) -> None:
        self.svg = chart.standalone()
        self.inline = chart.inline()

    def save(self, path: str | os.PathLike[str]) -> Path:
        return write_whole(check_destination(path, "headroom.svg"), self.svg.encode("utf-8", "backslashreplace"))

    def _repr_svg_(self) -> str:
        return self.svg

    def _repr_html_(self) -> str:
        return display.as_html([display.Figure(self.inline)])

    def __repr__(self) -> str:
        return "<A plot of headroom. Show it in a notebook, or call save('headroom.svg').>"


def plot(samples: list[Sample], fault_step: int | None) -> Plot:
    """Draw one line for each module. Those with the least headroom at the end are coloured and named."""
    last_step = max(samples[-1].step, fault_step or 0, 1)
    ceiling = math.ceil(max(sample.headroom for sample in samples)) + 1
    steps = counting_axis(0, last_step, "step")
    chart = Chart("The headroom over the steps", steps, counting_axis(0, ceiling), (860, 360), _TITLE, legend_width=260)
    chart.limit(0, "overflow")
    if fault_step is not None:
        chart.event(fault_step, f"fault at step {fault_step:,}")

    by_module = defaultdict(list)
    for sample in samples:
        by_module[sample.module].append(sample)
    ranked = sorted(by_module.values(), key=lambda series: (-series[-1].step, series[-1].headroom))
    named = list(zip(ranked, _COLOURS, strict=False))
    others = ranked[len(named) :]
    for series in others:
        _draw(chart, series, _UNNAMED, thickness=1, dot_size=4)
    for series, colour in reversed(named):  # The nearest to overflow lies on top.
        _draw(chart, series, colour, thickness=2, dot_size=7)
    _legend(chart, named, len(others))
    return Plot(chart)


def _draw(chart: Chart, series: list[Sample], colour: str, thickness: int, dot_size: int) -> None:
    points = _thinned(series)
    chart.curve(points, colour, thickness, tooltip=_name(series[0]))
    if len(points) <= _MOST_DOTS:
        chart.dots(points, colour, dot_size, tooltip=_name(series[0]))


def _thinned(series: list[Sample]) -> list[Point]:
    """Keep the least of each stretch, so that no dip is lost."""
    size = math.ceil(len(series) / _MOST_POINTS)
    points: list[Point] = []
    for start in range(0, len(series), size):
        least = min(series[start : start + size], key=lambda sample: sample.headroom)
        points.append((least.step, least.headroom))
    return points


def _legend(chart: Chart, named: list[tuple[list[Sample], str]], others: int) -> None:
    x = chart.right + 20
    y = chart.top + 10
    for series, colour in named:
        latest = series[-1]
        name = _name(latest)
        if len(name) > _LONGEST_NAME:
            name = "…" + name[1 - _LONGEST_NAME :]
        place = f" at {_short(latest.file)}:{latest.line}" if latest.file else ""
        chart.text(x, y, name, colour=colour, is_bold=True)
        chart.text(x, y + 15, f"{latest.headroom:.1f} left: {latest.call}{place}")
        y += 40
    if others:
        chart.text(x, y, f"and {others:,} more, in grey")


def _name(sample: Sample) -> str:
    return sample.module or "(top level)"


def _short(file: str) -> str:
    """A library's file comes with its package."""
    name = os.path.basename(file)[-18:]
    package = re.search(r"(?:site|dist)-packages[\\/](\w+)[\\/]", file)
    return f"{package[1]}/{name}" if package else name
