"""Plots as SVG: axes, ticks, marks and tooltips.

A plot must show where no script may run, and in a capture that is opened with little installed. That rules out the
plotting libraries, and a few kinds of mark are all that the results need.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .markup import Html, tag

Point = tuple[float, float]

# These can be read on light and on dark.
BLUE, GREY, FAINT, ALARM = "#2b7de9", "#888888", "#88888833", "#e5484d"

_MOST_STEPS = 7  # From tick to tick, along one axis.
_LETTER_WIDTH = 7
_LINE_HEIGHT = 18


@dataclass(frozen=True, slots=True)
class Axis:
    """A range of values, with a label for each of its `ticks`. A value outside the range is drawn at its end."""

    low: float
    high: float
    ticks: dict[float, str]
    title: str = ""
    is_logarithmic: bool = False

    def fraction(self, value: float) -> float:
        """How far along the axis a value lies, from 0 to 1."""
        if value <= self.low:
            return 0.0
        if value >= self.high or math.isnan(value):
            return 1.0
        if self.is_logarithmic:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


def linear_axis(low: float, high: float, title: str = "") -> Axis:
    return _with_round_ticks(low, high, title, least_step=0.0, label=lambda tick: f"{tick:.7g}")


def counting_axis(low: int, high: int, title: str = "") -> Axis:
    """An axis whose ticks are whole numbers."""
    return _with_round_ticks(low, high, title, least_step=1.0, label=lambda tick: f"{tick:,.0f}")


def _with_round_ticks(low: float, high: float, title: str, least_step: float, label: Callable[[float], str]) -> Axis:
    """The ticks are the multiples of a step of 1, 2 or 5 times a power of ten."""
    rough = max((high - low) / _MOST_STEPS, least_step)
    if not 1e-300 < rough < math.inf:
        return Axis(low, high, {low: label(low), high: label(high)}, title)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(digit * power for digit in (1, 2, 5, 10) if digit * power >= rough)
    ticks = [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]
    return Axis(low, high, {tick: label(tick) for tick in ticks}, title)


def logarithmic_axis(lowest_power: int, highest_power: int) -> Axis:
    """An axis of powers of ten. Its low end stands for zero, so no value to be told from zero may lie there."""
    step = math.ceil((highest_power - lowest_power) / _MOST_STEPS)
    ticks = {0.0: "0"}
    for power in range(highest_power, lowest_power + step - 1, -step):
        ticks[10.0**power] = f"1e{power}" if power else "1"
    return Axis(10.0**lowest_power, 10.0**highest_power, ticks, is_logarithmic=True)


class Chart:
    """Two axes, and the marks that its methods add. A later mark covers an earlier one.

    Marks are placed by the values of the axes. Only `text` takes pixels, counted from the top left corner; the plot
    itself lies between `left`, `right`, `top` and `bottom`.

    Args:
        description: what a screen reader says.
        legend_width: room on the right, for the caller's own `text`.
    """

    def __init__(
        self, description: str, x: Axis, y: Axis, size: tuple[int, int], title: str = "", legend_width: int = 0
    ) -> None:
        self._description = description
        self._x_axis = x
        self._y_axis = y
        self.width, self.height = size
        self.left = 20 + _LETTER_WIDTH * max(map(len, y.ticks.values()))
        self.right = self.width - 20 - legend_width
        self.top = 32 if title else 8
        self.bottom = self.height - 6 - _LINE_HEIGHT * (2 if x.title else 1)
        self._shapes: list[Html] = []
        if title:
            self.text(self.left, 16, title, is_bold=True)
        self._draw_axes()

    def x(self, value: float) -> float:
        return round(self.left + (self.right - self.left) * self._x_axis.fraction(value), 2)

    def y(self, value: float) -> float:
        return round(self.bottom - (self.bottom - self.top) * self._y_axis.fraction(value), 2)

    def curve(self, points: Sequence[Point], colour: str, thickness: float = 1.5, tooltip: str = "") -> None:
        corners = " ".join(f"{self.x(x)},{self.y(y)}" for x, y in points)
        self._add("polyline", tooltip, points=corners, fill="none", stroke=colour, stroke_width=thickness)

    def dots(self, points: Sequence[Point], colour: str, size: float, tooltip: str = "") -> None:
        # Strokes of almost no length, with round ends: one element, where circles would take hundreds.
        strokes = "".join(f"M{self.x(x)} {self.y(y)}h0.01" for x, y in points)
        self._add("path", tooltip, d=strokes, stroke=colour, stroke_width=size, stroke_linecap="round")

    def columns(self, heights: Sequence[float], colour: str) -> None:
        """Fill from the bottom up to each height, the first from x = 0 to 1, the second from 1 to 2, and so on."""
        steps = "".join(f"V{self.y(height)}H{self.x(index + 1)}" for index, height in enumerate(heights))
        self._add("path", d=f"M{self.x(0)} {self.bottom}{steps}V{self.bottom}Z", fill=colour)

    def limit(self, value: float, label: str) -> None:
        """Draw a red line across the plot, at a value that should not be passed."""
        y = self.y(value)
        self._line((self.left, y), (self.right, y), ALARM, is_dashed=True)
        self.text(self.left + 6, y - 6, label, colour=ALARM)

    def event(self, value: float, label: str = "") -> None:
        """Draw a red line up the plot, at the place where something went wrong."""
        x = self.x(value)
        self._add("line", x1=x, y1=self.top, x2=x, y2=self.bottom, stroke=ALARM, stroke_width=1.5)
        if not label:
            return
        if x - self.left > _LETTER_WIDTH * len(label):
            self.text(x - 6, self.top + 10, label, anchor="end", colour=ALARM)
        else:
            self.text(x + 6, self.top + 10, label, colour=ALARM)

    def stretch(self, start: float, end: float, label: str) -> None:
        """Name a part of the horizontal axis. A name that does not fit is cut, and is whole in the tooltip."""
        x = self.x(start)
        self._line((x, self.bottom), (x, self.bottom + _LINE_HEIGHT), GREY)
        room = int(self.x(end) - x - 4) // _LETTER_WIDTH
        shown = label if len(label) <= room else label[: max(room - 1, 0)] + "…"
        if room > 0:
            self.text(x + 4, self.bottom + 14, shown, tooltip=label)

    def text(
        self,
        x: float,
        y: float,
        words: str,
        anchor: str = "start",
        colour: str | None = None,
        is_bold: bool = False,
        tooltip: str = "",
    ) -> None:
        look = {"text_anchor": anchor, "fill": colour, "font_weight": 600 if is_bold else None}
        self._shapes.append(tag("text", _printable(words), _tooltip(tooltip), x=x, y=y, **look))

    def inline(self) -> Html:
        """For a page, whose colours it takes. It shrinks where there is less room than its size."""
        return self._svg(self._shapes, fill="currentColor", style="display:block;max-width:100%;height:auto")

    def standalone(self) -> Html:
        """For a file: dark on white."""
        paper = tag("rect", width="100%", height="100%", fill="#fff")
        return self._svg([paper, *self._shapes], fill="#3c4043")

    def _svg(self, shapes: list[Html], **look: str) -> Html:
        return tag(
            "svg",
            shapes,
            xmlns="http://www.w3.org/2000/svg",
            role="img",
            aria_label=self._description,
            width=self.width,
            height=self.height,
            viewBox=f"0 0 {self.width} {self.height}",
            font_family="system-ui, sans-serif",
            font_size=12,
            **look,
        )

    def _draw_axes(self) -> None:
        for value, label in self._y_axis.ticks.items():
            y = self.y(value)
            self._line((self.left, y), (self.right, y), FAINT)
            self.text(self.left - 8, y + 4, label, anchor="end")
        self._line((self.left, self.bottom), (self.right, self.bottom), FAINT)
        for value, label in self._x_axis.ticks.items():
            self.text(self.x(value), self.bottom + _LINE_HEIGHT, label, anchor="middle")
        if self._x_axis.title:
            middle = (self.left + self.right) / 2
            self.text(middle, self.bottom + 2 * _LINE_HEIGHT, self._x_axis.title, anchor="middle")

    def _line(self, start: Point, end: Point, colour: str, is_dashed: bool = False) -> None:
        dashes = "4 3" if is_dashed else None
        self._add("line", x1=start[0], y1=start[1], x2=end[0], y2=end[1], stroke=colour, stroke_dasharray=dashes)

    def _add(self, shape: str, tooltip: str = "", **attributes: str | float | None) -> None:
        self._shapes.append(tag(shape, _tooltip(tooltip), **attributes))


def _tooltip(words: str) -> Html | None:
    return tag("title", _printable(words)) if words else None


def _printable(words: str) -> str:
    """XML has no way to write most control characters."""
    return "".join(letter if letter.isprintable() else "?" for letter in words)
