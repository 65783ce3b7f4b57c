"""A comparison of values as a table, as text, as HTML and as JSON."""

from __future__ import annotations

import json
import math
import textwrap
from html import escape
from typing import TYPE_CHECKING

from ..model.comparison import Compared, Place
from .assets import RED
from .comparison_plot import plot, sources
from .wording import NO_MATH, with_code

if TYPE_CHECKING:
    import pandas as pd

_WIDTH = 110
_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">
<title>{title} · ampexplore</title>
</head>
<body style="max-width:1200px;margin:24px auto;padding:0 16px;font:14px/1.5 system-ui,sans-serif">
<h1 style="font-size:17px">{title}</h1>
{body}
</body>
</html>
"""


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
    theirs = frame({name: [getattr(pair.b, name) for pair in pairs] for name in fields})
    for name in fields:
        table[f"{name}_b"] = theirs[name]
    table.attrs.update(labels=found.labels, notes=list(found.notes))
    return table


def code_of(found: Compared, place: Place) -> str:
    source = found.source(place)
    return source.lines.get(place.line or 0, "").strip() if source else ""


def as_text(found: Compared) -> str:
    first, *others = (textwrap.fill(note, _WIDTH, break_on_hyphens=False) for note in found.notes)
    code = [f"  {p.side}: {found.where(p)}  {code_of(found, p)}".rstrip() for p in found.places if p.site]
    return "\n".join([first, *code, *others])


def as_html(found: Compared) -> str:
    first, *others = map(with_code, found.notes)
    remarks = "".join(f"<p>{note}</p>" for note in others)
    edge = RED if found.verdict == "differs" else "#888888"
    unmarked = [] if any(pair.parts for pair in found.pairs) else [(place, "") for place in found.places]
    return (
        f'<div class="{NO_MATH}"><p style="border-left:4px solid {edge};padding-left:10px"><b>{first}</b></p>'
        f"{sources(found, unmarked) if unmarked else ''}{plot(found)}{remarks}</div>"
    )


def as_page(found: Compared) -> str:
    return _PAGE.format(title=escape(" against ".join(found.titles)), body=as_html(found))


def as_json(found: Compared) -> str:
    """JSON has no infinity, so that is a string."""
    errors = {"rel_error": found.rel_error, "grad_error": found.grad_error}
    return json.dumps(
        {
            "verdict": found.verdict,
            "cause": found.cause,
            "places": [place._asdict() for place in found.places],
            **{name: error if math.isfinite(error or 0) else str(error) for name, error in errors.items()},
            "closer": found.closer,
            "notes": found.notes,
        }
    )
