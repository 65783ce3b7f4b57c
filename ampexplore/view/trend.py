"""The steps before a watched one: their loss, and their headroom."""

from __future__ import annotations

import math

from ..analysis.words import count, figure
from ..model.trend import Trend
from .assets import RED
from .headroom import plot

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 720, 190, 70, 700, 30, 165


def html(trend: Trend) -> str:
    headroom = "<p>No headroom had been sampled before this step.</p>"
    if trend.headroom:
        headroom = f"<p>{_age(trend)}</p>{plot(trend.headroom, trend.step).inline}"
    return f"{headroom}<p>{_losses(trend.losses)}</p>" if trend.losses else headroom


def _age(trend: Trend) -> str:
    last = trend.headroom[-1].step
    before = "" if trend.step is None else f", {count(trend.step - last, 'step')} before the fault"
    return f"The headroom was last sampled at step {last:,}{before}. Each dot is a sample."


def _losses(losses: list[tuple[int, float]]) -> str:
    finite = [loss for _, loss in losses if math.isfinite(loss)] or [0.0]
    first, (last, latest), low, high = losses[0][0], losses[-1], min(finite), max(finite)

    def x(step: int) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (step - first) / max(last - first, 1), 1)

    def y(loss: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (loss - low) / (high - low or 1), 1)

    points = " ".join(f"{x(step)},{y(loss)}" for step, loss in losses if math.isfinite(loss))
    labels = [
        (_LEFT, 18, "start", "Loss"),
        (_LEFT - 8, _TOP + 4, "end", figure(high)),
        (_LEFT - 8, _BOTTOM + 4, "end", figure(low)),
        (_LEFT, _BOTTOM + 18, "start", f"step {first:,}"),
        (_RIGHT, _BOTTOM + 18, "end", f"step {last:,}: {latest:.4g}"),
    ]
    texts = "".join(f'<text x="{at}" y="{down}" text-anchor="{side}">{text}</text>' for at, down, side, text in labels)
    return (
        f'<svg role="img" aria-label="The loss over the steps" width="{_WIDTH}" height="{_HEIGHT}" font-size="12">'
        f'{texts}<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="#8888"/>'
        f'<path d="M{x(last)} {_TOP}V{_BOTTOM}" stroke="{RED}" stroke-dasharray="4 3"/>'
        f'<polyline points="{points}" fill="none" stroke="#2b7de9" stroke-width="1.5"/></svg>'
    )
