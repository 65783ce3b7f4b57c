"""Outputs that outlive the kernel: the verdict as plain HTML, and the whole explorer in a frame."""

from __future__ import annotations

import html
from typing import TYPE_CHECKING

from IPython.display import display

from ..view import findings
from ..view.report import verdict

if TYPE_CHECKING:
    from .capture import Capture

_FRAME = (
    'sandbox="allow-scripts allow-downloads" title="ampexplore" style="width:100%;height:780px;border:1px solid #8886"'
)


def verdict_output(run: Capture, name: str) -> dict[str, str]:
    """A widget hides the element of this class name for as long as it lives."""
    return {"text/html": f'<div class="{name}">{verdict(run._recording, run.findings)}</div>', "text/plain": repr(run)}


def show_static(run: Capture) -> None:
    """A frame survives when a trusted notebook is opened again, and the verdict even when it is not trusted."""
    frame = f'<iframe {_FRAME} srcdoc="{html.escape(run._page(None))}"></iframe>'
    found = run.findings
    summary = html.escape(findings.verdict(found))
    page = f"<div>{frame}<details><summary>{summary}</summary>{verdict(run._recording, found)}</details></div>"
    display({"text/html": page, "text/plain": repr(run)}, raw=True)
