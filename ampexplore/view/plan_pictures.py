"""The pictures of a plan: a map of the model, and plots of the error against the share of cheap FLOPs."""

from __future__ import annotations

import math
import re
from collections import defaultdict

from ..analysis.plans import error_per_flop, why_it_stays
from ..analysis.words import percent
from ..model.plan import SCALED_FORMATS, Layer, SavedPlan, flop_shares
from .chart import BLUE, GREY, Axis, Chart, Point, linear_axis
from .markup import Html, tag

_COLOURS = {"fp8": BLUE, "fp8-rowwise": "#0e9aa7", "mxfp8": "#7a5af8", "mxfp4": "#d9730d", "nvfp4": "#2f9e44"}
_IN_BLOCK = re.compile(r"^(?:(?P<stack>.*?)\.)?(?P<number>\d+)\.(?P<within>.+)$")
_SHARES = Axis(0, 1, {share: f"{share:.0%}" for share in (0, 0.25, 0.5, 0.75, 1)}, "FLOPs in cheap formats")


def pictures(plan: SavedPlan) -> Html:
    plots = [_plot(f"{plan.metric} of each run", plan.trials, plan.rel_error, "tolerance", plan.tolerance)]
    if plan.grad_tolerance:
        pairs = zip(plan.trials, plan.grad_trials, strict=True)
        trials = [(share, error) for (share, _), error in pairs if error is not None]
        plots.append(_plot("error of the gradients", trials, plan.grad_error, "grad_tolerance", plan.grad_tolerance))
    return tag("div", _map(plan), plots, style="display:flex;flex-wrap:wrap;gap:8px 28px;align-items:start")


def shown_format(plan: SavedPlan, layer: Layer) -> str:
    """The format whose figures are shown. For a layer that stays, it is the mildest that was offered."""
    return plan.formats.get(layer.module) or min(layer.sensitivity, key=layer.sensitivity.__getitem__, default="")


def _plot(title: str, trials: list[Point], chosen: float | None, bound_name: str, bound: float | None) -> Html:
    """Each dot is a real run, and the large one has the `chosen` error."""
    finite = [error for _, error in trials if math.isfinite(error)]
    top = 1.1 * max([*finite, bound or 0.0]) or 1.0
    chart = Chart("The error against the share of cheap FLOPs", _SHARES, linear_axis(0, top), (350, 230), title)
    if bound:
        chart.limit(bound, f"{bound_name} {bound:g}")
    for share, error in sorted(trials, key=lambda trial: trial[1] == chosen):
        tooltip = f"{percent(share)}: {error:.3g}"
        if error == chosen:
            chart.dots([(share, error)], BLUE, 10, tooltip)
        else:
            chart.dots([(share, error)], GREY, 6, tooltip)
    return chart.inline()


def _map(plan: SavedPlan) -> Html:
    """One column for each numbered block, and one row for each layer within them. The rest follow, a row each."""
    rows = _rows(plan)
    numbers = sorted({number for row in rows.values() for number in row if number}, key=int) or [""]
    common = min(plan.offered, key=SCALED_FORMATS.__getitem__)  # All cells are on one scale.
    costs = {layer.module: error_per_flop(layer, common) for row in rows.values() for layer in row.values()}
    most = max(filter(math.isfinite, costs.values()), default=0.0) or 1.0

    cells = [tag("span"), *(tag("span", number, style="text-align:center") for number in numbers)]
    for name, row in rows.items():
        cells.append(tag("span", name or "the top module", style="text-align:right;padding-right:6px"))
        for number in numbers:
            layer = row.get(number)
            if layer is None and number == numbers[0]:
                layer = row.get("")
            cells.append(_cell(plan, layer, costs[layer.module] / most) if layer else tag("span"))

    columns = f"grid-template-columns:auto repeat({len(numbers)},16px)"
    grid = tag("div", cells, style=f"display:grid;{columns};gap:2px;font-size:11px;line-height:18px;width:max-content")
    return tag("div", _legend(plan, common), grid, style="max-width:100%;overflow-x:auto")


def _rows(plan: SavedPlan) -> dict[str, dict[str, Layer]]:
    """The eligible layers, by a name such as "layers.*.mlp" and then by their block's number, which may be ""."""
    rows: dict[str, dict[str, Layer]] = defaultdict(dict)
    for layer in plan.layers:
        if layer.reason:
            continue
        match = _IN_BLOCK.match(layer.module)
        if match:
            name = f"{match['stack'] or ''}.*.{match['within']}".lstrip(".")
            rows[name][match["number"]] = layer
        else:
            rows[layer.module][""] = layer
    return rows


def _cell(plan: SavedPlan, layer: Layer, relative_cost: float) -> Html:
    chosen = plan.formats.get(layer.module)
    if plan.tolerance and not chosen:
        title = why_it_stays(plan, layer)
    else:
        shown = shown_format(plan, layer)
        title = f"{layer.module}: {chosen or 'stays'}; alone in {shown} it costs about {layer.sensitivity[shown]:.2g}"
    colour = _COLOURS[chosen] if chosen else GREY
    fullness = math.sqrt(min(1.0, relative_cost))  # The cost is a squared error.
    fill = f"linear-gradient(to top,{colour} {fullness:.0%},{colour}44 0)"
    return tag("span", class_="layer", title=title, style=f"height:18px;background:{fill}")


def _legend(plan: SavedPlan, common: str) -> Html:
    colours = {name: _COLOURS[name] for name in flop_shares(plan.layers, plan.formats)}
    keys = [[tag("span", " ■ ", style=f"color:{colour}"), name] for name, colour in (colours | {"stays": GREY}).items()]
    meaning = f". The fuller a cell, the more error per FLOP saved in {common}."
    return tag("div", keys, meaning, style="font-size:12px")
