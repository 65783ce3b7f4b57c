"""A comparison of values as a table and as a display."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..model.comparison import Compared, Place
from . import display
from .comparison_plot import plot, sources
from .display import DisplayBlock, Either, Figure, Headline, Line, Paragraph, with_code

if TYPE_CHECKING:
    import pandas as pd

_WIDTH = 110


def as_table(found: Compared) -> pd.DataFrame:
    import pandas as pd

    from .table import frame

    pairs = found.pairs
    fields = ("module", "call", "file", "line")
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
    theirs = frame({name: [getattr(pair.b, name) for pair in pairs] for name in fields})
    for name in fields:
        table[f"{name}_b"] = theirs[name]
    table.attrs.update(labels=found.labels, notes=list(found.notes))
    return table


def blocks(found: Compared) -> list[DisplayBlock]:
    verdict, *remarks = map(with_code, found.notes)
    lines = [
        Line(f"  {place.side}: {found.where(place)}  {_code(found, place)}") for place in found.places if place.site
    ]
    pictures = [Figure(plot(found))]
    if found.places and not any(pair.parts for pair in found.pairs):  # No column of the plot has these places.
        pictures.insert(0, Figure(sources(found, [(place, "") for place in found.places])))
    return [
        Headline(verdict, "error" if found.verdict == "differs" else "note"),
        Either(in_text=lines, in_html=pictures),
        *map(Paragraph, remarks),
    ]


def _code(found: Compared, place: Place) -> str:
    source = found.source(place)
    return source.lines.get(place.line or 0, "").strip() if source else ""


def as_text(found: Compared) -> str:
    return display.as_text(blocks(found), _WIDTH)


def as_page(found: Compared) -> str:
    return display.as_page(" against ".join(found.titles), blocks(found))
