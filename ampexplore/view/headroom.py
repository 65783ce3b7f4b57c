"""Headroom over the steps of a run, as an SVG picture."""

from __future__ import annotations

import html
import math
import os
import re
from collections import defaultdict
from pathlib import Path

from ..model.destination import check_destination, write_whole
from ..model.trend import Sample
from .wording import NO_MATH

_WIDTH, _HEIGHT = 860, 360
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 580, 44, 316
_COLOURS = ("#d27d00", "#2b7de9", "#0b9a6d", "#d1478c", "#8b6cf0")  # They can be read on light and on dark.
_GREY, _GRID, _RED = "#88888888", "#88888833", "#e5484d"
_MOST_DOTS = 60
_MOST_POINTS = 400
_LONGEST_NAME = 36


class Plot:
    """Shows itself in a notebook. `svg` is its source, and `inline` the same in the colours of the page around it."""

    def __init__(self, shapes: str) -> None:
        opening = (
            f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{_WIDTH}" height="{_HEIGHT}" '
            f'viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="system-ui, sans-serif" font-size="12"'
        )
        self.svg = f'{opening} fill="#3c4043"><rect width="100%" height="100%" fill="#fff"/>{shapes}</svg>'
        self.inline = f'{opening} fill="currentColor" style="max-width:100%;height:auto">{shapes}</svg>'

    def save(self, path: str | os.PathLike[str]) -> Path:
        return write_whole(check_destination(path, "headroom.svg"), self.svg.encode("utf-8", "backslashreplace"))

    def _repr_svg_(self) -> str:
        return self.svg

    def _repr_html_(self) -> str:
        return f'<div class="{NO_MATH}">{self.inline}</div>'

    def __repr__(self) -> str:
        return "<A plot of headroom. Show it in a notebook, or call save('headroom.svg').>"


def plot(samples: list[Sample], fault_step: int | None) -> Plot:
    """One line a module. Those with the least headroom at the end are coloured and named."""
    by_module = defaultdict(list)
    for sample in samples:
        by_module[sample.module].append(sample)
    ranked = sorted(by_module.values(), key=lambda series: (-series[-1].step, series[-1].headroom))
    last_step = max(samples[-1].step, fault_step or 0, 1)
    ceiling = math.ceil(max(sample.headroom for sample in samples)) + 1

    def x(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / last_step, 1)

    def y(headroom: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * headroom / ceiling, 1)

    parts = [_text(_LEFT, 22, "Headroom in forward: doublings left before a value overflows", 'font-weight="600"')]
    for tick in _ticks(ceiling):
        parts += [_rule(_LEFT, y(tick), _RIGHT, y(tick), _GRID)]
        parts += [_text(_LEFT - 8, y(tick) + 4, str(tick), 'text-anchor="end"')]
    parts += [_text(x(tick), _BOTTOM + 18, f"{tick:,}", 'text-anchor="middle"') for tick in _ticks(last_step)]
    parts += [_text((_LEFT + _RIGHT) / 2, _BOTTOM + 36, "step", 'text-anchor="middle"')]
    parts += [_rule(_LEFT, _BOTTOM, _RIGHT, _BOTTOM, _RED), _text(_LEFT + 6, _BOTTOM - 6, "overflow", f'fill="{_RED}"')]
    if fault_step is not None:
        parts += [_rule(x(fault_step), _TOP, x(fault_step), _BOTTOM, _RED, 'stroke-dasharray="4 3"')]
        label = f"fault at step {fault_step:,}"
        parts += [_text(max(x(fault_step) - 6, 200), _TOP + 10, label, f'text-anchor="end" fill="{_RED}"')]
    for place, series in reversed(list(enumerate(ranked))):
        is_named, latest = place < len(_COLOURS), series[-1]
        colour, name = _COLOURS[place] if is_named else _GREY, latest.module or "(top level)"
        points = [f"{x(sample.step)},{y(sample.headroom)}" for sample in _thinned(series)]
        parts.append(
            f'<polyline points="{points[0]} {" ".join(points)}" fill="none" stroke="{colour}" stroke-linecap="round" '
            f'stroke-width="{2 if is_named else 1}"><title>{_escaped(name)}</title></polyline>'
        )
        if len(points) <= _MOST_DOTS:
            dots = "".join(f"M{point}h0.01" for point in points)
            width = 7 if is_named else 4
            parts.append(f'<path d="{dots}" stroke="{colour}" stroke-linecap="round" stroke-width="{width}"/>')
        if is_named:
            parts += _legend(_TOP + 10 + 40 * place, colour, name, latest)
    if (others := len(ranked) - len(_COLOURS)) > 0:
        parts.append(_text(_RIGHT + 20, _TOP + 10 + 40 * len(_COLOURS), f"and {others:,} more, in grey"))
    return Plot("".join(parts))


def _legend(y: float, colour: str, name: str, latest: Sample) -> list[str]:
    short = name if len(name) <= _LONGEST_NAME else "…" + name[1 - _LONGEST_NAME :]
    place = f" at {_short(latest.file)}:{latest.line}" if latest.file else ""
    return [
        _text(_RIGHT + 20, y, short, f'fill="{colour}" font-weight="600"'),
        _text(_RIGHT + 20, y + 15, f"{latest.headroom:.1f} left: {latest.call}{place}"),
    ]


def _thinned(series: list[Sample]) -> list[Sample]:
    """The least of each stretch, so that no dip is lost."""
    size = math.ceil(len(series) / _MOST_POINTS)
    return [min(series[at : at + size], key=lambda sample: sample.headroom) for at in range(0, len(series), size)]


def _ticks(end: int) -> range:
    steps = (digit * 10**power for power in range(len(str(end)) + 1) for digit in (1, 2, 5))
    return range(0, end + 1, next(step for step in steps if end / step <= 7))


def _rule(x1: float, y1: float, x2: float, y2: float, colour: str, more: str = "") -> str:
    return f'<line x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}" stroke="{colour}" {more}/>'


def _text(x: float, y: float, words: str, more: str = "") -> str:
    return f'<text x="{x}" y="{y}" {more}>{_escaped(words)}</text>'


def _escaped(words: str) -> str:
    return html.escape("".join(letter if letter.isprintable() else "?" for letter in words))


def _short(file: str) -> str:
    """A library's file comes with its package."""
    package = re.search(r"(?:site|dist)-packages[\\/](\w+)[\\/]", file)
    return (f"{package[1]}/" if package else "") + os.path.basename(file)[-18:]
