"""The worst of the figures that were measured on several batches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from ..model.accuracy import Accuracy, CallSite, ScaleRange, SiteError


def batch_name(index: int) -> str:
    return f"inputs[{index - 1}]" if index else "the captured batch"


def worst_of(measured: list[Accuracy]) -> Accuracy:
    """The first is of the capture's own batch, whose nodes the rows keep."""
    if len(measured) == 1:
        return measured[0]
    rows: dict[CallSite, list[SiteError]] = defaultdict(list)
    for index, accuracy in enumerate(measured):
        for found in accuracy.sites:
            rows[found.site].append(replace(found, nodes=()) if index else found)
    index = max(range(len(measured)), key=lambda at: (measured[at].rel_error or 0, measured[at].grad_error or 0))
    ranges = [accuracy.loss_scales for accuracy in measured if accuracy.loss_scales]
    return replace(
        measured[index],
        sites=[_worst_row(found) for found in rows.values()],
        grad_error=_largest(accuracy.grad_error for accuracy in measured),
        loss_scales=ScaleRange(max(r.low for r in ranges), min(r.high for r in ranges)) if ranges else None,
        notes=[
            f"Each figure is the worst of {len(measured)} batches. The notes are about {batch_name(index)}, whose "
            "outputs are furthest from float32.",
            *measured[index].notes,
        ],
    )


def _worst_row(found: list[SiteError]) -> SiteError:
    weightiest = max(found, key=lambda one: -1 if one.share is None else abs(one.share))
    figures = ("local_error", "rel_error", "max_abs", "grad_max_abs", "grad_flushed")
    worst = replace(found[0], share=weightiest.share, confirmed=weightiest.confirmed)
    worst.headroom = min((one.headroom for one in found if one.headroom is not None), default=None)
    for name in figures:
        setattr(worst, name, _largest(getattr(one, name) for one in found))
    return worst


def _largest(figures: Iterable[float | None]) -> float | None:
    return max((figure for figure in figures if figure is not None), default=None)
