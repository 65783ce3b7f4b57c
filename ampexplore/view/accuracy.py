"""Measured errors as pandas tables."""

from __future__ import annotations

import math
from typing import Any

import pandas as pd

from ..model.accuracy import Accuracy, SiteError
from .noted_table import noted

_FIGURES = ("local_error", "rel_error", "share", "headroom", "max_abs", "grad_max_abs", "grad_flushed")


def site_table(accuracy: Accuracy) -> pd.DataFrame:
    """The largest share first; without shares, the least headroom. The index is the order of execution."""
    sites = accuracy.sites
    where = _columns([found.site for found in sites], module=object, call=object, file=object, line="Int64")
    what = _columns(sites, dtype=object, **dict.fromkeys(_FIGURES, float), confirmed=bool, nodes=object)
    table = pd.DataFrame(where | what).rename(columns={"headroom": "headroom_ratio"})
    table["headroom_bits"] = table.headroom_ratio.map(math.log2).astype(float)
    return _noted(table.loc[sorted(table.index, key=lambda row: _rank(sites[row]))], accuracy)


def _rank(found: SiteError) -> tuple[bool, float, bool, float]:
    is_proven = found.confirmed and (found.share or 0) > 0.5
    headroom = math.inf if found.headroom is None else found.headroom
    return not is_proven, -abs(found.share or 0), found.local_error != math.inf, headroom


def gradient_table(accuracy: Accuracy) -> pd.DataFrame:
    """The largest error first."""
    columns = _columns(accuracy.gradients, name=object, rel_error=float, norm=float, near_zero=bool, flushed=float)
    table = pd.DataFrame(columns)
    return _noted(table.sort_values("rel_error", ascending=False, kind="stable", ignore_index=True), accuracy)


def _columns(rows: list[Any], **dtypes: Any) -> dict[str, pd.Series]:
    return {name: pd.Series([getattr(row, name) for row in rows], dtype=dtype) for name, dtype in dtypes.items()}


def _noted(table: pd.DataFrame, accuracy: Accuracy) -> pd.DataFrame:
    return noted(
        table,
        accuracy.notes,
        rel_error=accuracy.rel_error,
        grad_error=accuracy.grad_error,
        share_sum=accuracy.share_sum,
        loss_scales=accuracy.loss_scales,
        parted_at=accuracy.parted_at,
    )
