"""The one-file HTML report: the widget's viewer, with no kernel behind it."""

from __future__ import annotations

import base64
import hashlib
import html
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from ..model.graph import Stage
from . import assets, payload, text

if TYPE_CHECKING:
    from .._capture import Capture

_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">
<title>{title} · ampexplore</title>
<style>html, body, #ampexplore {{ margin: 0; height: 100%; }}</style>
</head>
<body>
<div id="ampexplore"></div>
<noscript><pre>{summary}</pre></noscript>
<script type="application/json" id="state">{state}</script>
<script type="module">{script}</script>
</body>
</html>
"""


def page(run: Capture, stages: list[Stage], source: bool) -> str:
    recording = run._recording
    names = tuple(stage.name for stage in stages)
    state = {
        "_head": payload.head(recording, names) | {"fill": True},
        "_packs": {stage.name: payload.pack(recording, stage) for stage in stages},
        "stage": names[0],
        "view": "graph",
        "selected": "",
    }
    script = assets.report_script()
    return _PAGE.format(
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        title=html.escape(recording.title),
        summary=html.escape(text.summary(recording, names)),
        state=json.dumps(state).replace("<", "\\u003c"),
        script=script,
    )


def check_destination(path: str | os.PathLike[str]) -> Path:
    """Fail before the stages are captured, which can take minutes."""
    destination = Path(path).expanduser()
    if destination.is_dir():
        raise IsADirectoryError(f"{destination} is a folder. Give a file name, such as report.html.")
    if not destination.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {destination}: there is no folder {destination.parent}.")
    return destination


def write_page(destination: Path, content: str) -> Path:
    """An earlier report is replaced only by a whole new one."""
    target = destination.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}.part")
    try:
        draft.write_bytes(content.encode("utf-8", "backslashreplace"))
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    return destination
