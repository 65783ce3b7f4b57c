"""A comparison of values as a table and as text."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING

from ..model.comparison import Compared, Place

if TYPE_CHECKING:
    import pandas as pd

_WIDTH = 110


def as_table(found: Compared) -> pd.DataFrame:
    import pandas as pd

    from .table import frame

    pairs, fields = found.pairs, ("module", "call", "file", "line")
    table = frame(
        {
            "phase": [pair.a.phase for pair in pairs],
            **{name: [getattr(pair.a, name) for pair in pairs] for name in fields},
            "name": [pair.name or None for pair in pairs],
            "dtype_a": [pair.dtypes[0] or None for pair in pairs],
            "dtype_b": [pair.dtypes[1] or None for pair in pairs],
        }
    )
    for name in ("gap", "explained", "float32_gap"):
        table[name] = pd.Series([getattr(pair, name) for pair in pairs], dtype="float64")
    table["parts"] = pd.Series([pair.parts for pair in pairs], dtype=bool)
    for name, column in frame({name: [getattr(pair.b, name) for pair in pairs] for name in fields}).items():
        table[f"{name}_b"] = column
    table.attrs.update(labels=found.labels, notes=list(found.notes))
    return table


def code_of(found: Compared, place: Place) -> str:
    source = found.source(place)
    return source.lines.get(place.line or 0, "").strip() if source else ""


def as_text(found: Compared) -> str:
    first, *others = (textwrap.fill(note, _WIDTH, break_on_hyphens=False) for note in found.notes)
    code = [f"  {p.side}: {found.where(p)}  {code_of(found, p)}".rstrip() for p in found.places if p.site]
    return "\n".join([first, *code, *others])
