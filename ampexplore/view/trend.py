"""The steps before a watched one: their loss, and their headroom."""

from __future__ import annotations

import math

from ..analysis.words import count
from ..model.trend import Trend
from . import headroom
from .chart import BLUE, Chart, counting_axis, linear_axis
from .display import DisplayBlock, Figure, Paragraph


def blocks(trend: Trend) -> list[DisplayBlock]:
    shown: list[DisplayBlock] = [Paragraph(_about_samples(trend))]
    if trend.headroom:
        shown.append(Figure(headroom.plot(trend.headroom, trend.step).inline))
    if trend.losses:
        shown.append(Figure(_loss_chart(trend.losses).inline()))
    return shown


def _about_samples(trend: Trend) -> str:
    if not trend.headroom:
        return "No headroom had been sampled before this step."
    last = trend.headroom[-1].step
    before = "" if trend.step is None else f", {count(trend.step - last, 'step')} before the fault"
    return f"The headroom was last sampled at step {last:,}{before}. Each dot is a sample."


def _loss_chart(losses: list[tuple[int, float]]) -> Chart:
    finite = [(step, loss) for step, loss in losses if math.isfinite(loss)]
    values = [loss for _, loss in finite] or [0.0]
    first_step = losses[0][0]
    last_step, last_loss = losses[-1]
    steps = counting_axis(first_step, last_step, "step")
    chart = Chart("The loss over the steps", steps, linear_axis(min(values), max(values)), (600, 210), "Loss")
    chart.event(last_step, f"step {last_step:,}: {last_loss:.4g}")
    chart.curve(finite, BLUE)
    return chart
