"""A plan as a table and as a display."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..analysis.plans import why_it_stays
from ..model.plan import SavedPlan
from .display import Code, DisplayBlock, Either, Figure, Folded, Headline, Paragraph, with_code
from .plan_pictures import pictures, shown_format

if TYPE_CHECKING:
    import pandas as pd

_MOST_REASONS = 3


def as_table(plan: SavedPlan) -> pd.DataFrame:
    import pandas as pd

    from .noted_table import noted

    layers = plan.layers
    columns = {
        "module": pd.Series([layer.module for layer in layers], dtype=object),
        "format": pd.Series([plan.formats.get(layer.module) for layer in layers], dtype=object),
        "flops": pd.Series([None if layer.reason else layer.flops for layer in layers], dtype=float),
    }
    for name in ("sensitivity", "saturated", "flushed"):
        figures = [getattr(layer, name).get(shown_format(plan, layer)) for layer in layers]
        columns[name] = pd.Series(figures, dtype=float)
    columns["reason"] = pd.Series([layer.reason or None for layer in layers], dtype=object)
    return noted(pd.DataFrame(columns), plan.notes)


def blocks(plan: SavedPlan, code: str) -> list[DisplayBlock]:
    """As text, a plan is its notes alone."""
    verdict, *remarks = map(with_code, plan.notes)
    shown: list[DisplayBlock] = [Headline(verdict), Either(in_html=[Figure(pictures(plan)), *_reasons(plan)])]
    shown += map(Paragraph, remarks)
    if plan.formats:
        shown.append(Either(in_html=[Paragraph("Code that makes the conversion with torchao:"), Code(code)]))
    return shown


def _reasons(plan: SavedPlan) -> list[DisplayBlock]:
    """Say why each layer stays wide, the largest first."""
    if not plan.tolerance:  # Then it was the user's own choice.
        return []
    wide = [layer for layer in plan.layers if not layer.reason and layer.module not in plan.formats]
    wide.sort(key=lambda layer: -layer.flops)
    said: list[DisplayBlock] = [Paragraph(why_it_stays(plan, layer)) for layer in wide]
    rest = said[_MOST_REASONS:]
    if not rest:
        return said
    return [*said[:_MOST_REASONS], Folded(f"{len(rest):,} more that stay", rest)]
