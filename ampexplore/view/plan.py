"""A plan as a table, as text, and as a map of the model beside a plot of error against cheap FLOPs."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from html import escape
from typing import TYPE_CHECKING

from ..analysis.plans import error_per_flop, why_it_stays
from ..analysis.words import percent
from ..model.plan import SCALED_FORMATS, Layer, SavedPlan, flop_shares
from .assets import RED
from .wording import NO_MATH, with_code, wrapped

if TYPE_CHECKING:
    import pandas as pd

_COLOURS = {"fp8": "#2b7de9", "fp8-rowwise": "#0e9aa7", "mxfp8": "#7a5af8", "mxfp4": "#d9730d", "nvfp4": "#2f9e44"}
_MOST_REASONS = 3
_STAYS = "#888888"
_IN_BLOCK = re.compile(r"^((?:.*?\.)?\d+)\.(.+)$")
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 350, 230, 50, 325, 24, 190


def _shown_format(plan: SavedPlan, layer: Layer) -> str:
    """The figures of a layer that stays are those of the mildest format that it was offered."""
    return plan.formats.get(layer.module) or min(layer.sensitivity, key=layer.sensitivity.__getitem__, default="")


def as_table(plan: SavedPlan) -> pd.DataFrame:
    import pandas as pd

    from .accuracy import NotedTable

    layers = [(layer, _shown_format(plan, layer)) for layer in plan.layers]
    columns = {
        "module": pd.Series([layer.module for layer, _ in layers], dtype=object),
        "format": pd.Series([plan.formats.get(layer.module) for layer, _ in layers], dtype=object),
        "flops": pd.Series([None if layer.reason else layer.flops for layer, _ in layers], dtype=float),
    }
    for name in ("sensitivity", "saturated", "flushed"):
        columns[name] = pd.Series([getattr(layer, name).get(shown) for layer, shown in layers], dtype=float)
    table = NotedTable(columns | {"reason": pd.Series([layer.reason or None for layer, _ in layers], dtype=object)})
    table.attrs["notes"] = list(plan.notes)
    return table


def as_text(plan: SavedPlan) -> str:
    return "\n".join(map(wrapped, plan.notes))


def as_html(plan: SavedPlan, code: str) -> str:
    first, *others = map(with_code, plan.notes)
    plots = _plot(f"{plan.metric} of each run", plan.trials, plan.rel_error, "tolerance", plan.tolerance)
    if plan.grad_tolerance:
        pairs = zip(plan.trials, plan.grad_trials, strict=True)
        trials = [(share, error) for (share, _), error in pairs if error is not None]
        plots += _plot("error of the gradients", trials, plan.grad_error, "grad_tolerance", plan.grad_tolerance)
    pictures = f'<div style="display:flex;flex-wrap:wrap;gap:8px 28px;align-items:start">{_map(plan)}{plots}</div>'
    conversion = f"<p>Code that makes the conversion with torchao:</p><pre>{escape(code)}</pre>" * bool(plan.formats)
    remarks = "".join(f"<p>{note}</p>" for note in others)
    return f'<div class="{NO_MATH}"><p><b>{first}</b></p>{pictures}{_reasons(plan)}{remarks}{conversion}</div>'


def _reasons(plan: SavedPlan) -> str:
    """Why each layer stays wide, the largest first. Without a tolerance, it was the user's own choice."""
    wide = [layer for layer in plan.layers if plan.tolerance and not (layer.reason or layer.module in plan.formats)]
    wide.sort(key=lambda layer: -layer.flops)
    said = [f"<p>{escape(why_it_stays(plan, layer))}</p>" for layer in wide]
    if rest := said[_MOST_REASONS:]:
        said[_MOST_REASONS:] = [f"<details><summary>{len(rest):,} more that stay</summary>{''.join(rest)}</details>"]
    return "".join(said)


def _map(plan: SavedPlan) -> str:
    """One column for each numbered block, and one row for each layer within them. The rest follow, a row each."""
    grid: dict[str, dict[str, Layer]] = defaultdict(dict)
    for layer in (layer for layer in plan.layers if not layer.reason):
        match = _IN_BLOCK.match(layer.module)
        stack, _, number = match[1].rpartition(".") if match else ("", "", "")
        grid[f"{stack}.*.{match[2]}".lstrip(".") if match else layer.module][number] = layer
    blocks = sorted({number for row in grid.values() for number in row if number}, key=int) or [""]
    common = min(plan.offered, key=SCALED_FORMATS.__getitem__)  # All cells are on one scale.
    sizes = [error_per_flop(layer, common) for row in grid.values() for layer in row.values()]
    most = max(filter(math.isfinite, sizes), default=0.0) or 1.0

    def cell(layer: Layer | None) -> str:
        if layer is None:
            return "<span></span>"
        name, shown = plan.formats.get(layer.module), _shown_format(plan, layer)
        colour, height = _COLOURS.get(name or "", _STAYS), 100 * min(1.0, error_per_flop(layer, common) / most) ** 0.5
        title = f"{layer.module}: {name or 'stays'}; alone in {shown} it costs about {layer.sensitivity[shown]:.2g}"
        if plan.tolerance and not name:
            title = why_it_stays(plan, layer)
        fill = f"linear-gradient(to top,{colour} {height:.0f}%,{colour}44 0)"
        return f'<span class="layer" title="{escape(title)}" style="height:18px;background:{fill}"></span>'

    head = "".join(f'<span style="text-align:center">{number}</span>' for number in blocks)
    rows = (
        f'<span style="text-align:right;padding-right:6px">{escape(name or "the top module")}</span>'
        + "".join(cell(row.get(number, row.get("") if number == blocks[0] else None)) for number in blocks)
        for name, row in grid.items()
    )
    keys = [*((name, _COLOURS[name]) for name in flop_shares(plan.layers, plan.formats)), ("stays", _STAYS)]
    legend = " ".join(f'<span style="color:{colour}">■</span> {name}' for name, colour in keys)
    style = (
        f"display:grid;grid-template-columns:auto repeat({len(blocks)},16px);gap:2px;font-size:11px;line-height:18px"
    )
    return (
        f'<div style="max-width:100%;overflow-x:auto"><div style="font-size:12px">{legend}. '
        f"The fuller a cell, the more error per FLOP saved in {common}.</div>"
        f'<div style="{style};width:max-content"><span></span>{head}{"".join(rows)}</div></div>'
    )


def _plot(title: str, trials: list[tuple[float, float]], chosen: float | None, name: str, bound: float | None) -> str:
    """Each dot is a real run, and the large one has the `chosen` error. The line is the `bound` of that `name`."""
    finite = [error for _, error in trials if math.isfinite(error)]
    top = max([*finite, bound or 0.0]) * 1.1 or 1.0

    def x(share: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * share, 1)

    def y(error: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * min(max(error, 0) / top, 1), 1)

    def text(at: float, down: float, words: str, anchor: str = "middle") -> str:
        return f'<text x="{at}" y="{down}" text-anchor="{anchor}" fill="currentColor">{words}</text>'

    parts = [f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="#8888"/>']
    parts += [text(x(share), _BOTTOM + 15, f"{share:.0%}") for share in (0, 0.25, 0.5, 0.75, 1)]
    parts += [text(_LEFT - 6, y(error) + 4, f"{error:.2g}", "end") for error in (0, top / 2, top)]
    parts += [
        text(x(0.5), _BOTTOM + 32, "FLOPs in cheap formats"),
        text(_LEFT, 12, title, "start"),
    ]
    if bound:
        parts.append(f'<path d="M{_LEFT} {y(bound)}H{_RIGHT}" stroke="{RED}" stroke-dasharray="4 3"/>')
        parts.append(text(_LEFT + 4, y(bound) - 4, f"{name} {bound:g}", "start"))
    for share, error in sorted(trials, key=lambda trial: trial[1] == chosen):
        look = 'r="5" fill="#2b7de9"' if error == chosen else 'r="3" fill="#888888"'
        parts.append(
            f'<circle cx="{x(share)}" cy="{y(error)}" {look}><title>{percent(share)}: {error:.3g}</title></circle>'
        )
    return (
        f'<svg role="img" aria-label="The error against the share of cheap FLOPs" width="{_WIDTH}" height="{_HEIGHT}" '
        f'font-size="11">{"".join(parts)}</svg>'
    )
