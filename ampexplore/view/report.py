"""The one-file HTML report: the widget's viewer, with no kernel behind it."""

from __future__ import annotations

import base64
import hashlib
import json
from typing import Any

from ..analysis import checks
from ..model.finding import Finding
from ..model.recording import Recording
from . import assets, display, payload, wording
from .findings import Findings
from .flags import Reword
from .markup import Content, Html, filled, script_data, tag
from .redaction import redacted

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
{body}
<script type="application/json" id="state">{state}</script>
<script type="module">{script}</script>
</body>
</html>
"""


def page(recording: Recording, names: tuple[str, ...], source: bool, reword: Reword = str) -> str:
    """Write the report of these stages. Its sentences go through `reword`, and the user's code does not."""
    if source:
        findings = checks.findings(recording)
    else:
        recording, findings = redacted(recording)
    state = viewer_state(recording, findings, names, reword)
    body = [tag("div", id="ampexplore"), tag("noscript", verdict(recording, findings, reword))]
    return with_script(recording.title, body, state, assets.report_script())


def viewer_state(
    recording: Recording, findings: list[Finding], names: tuple[str, ...], reword: Reword = str
) -> dict[str, Any]:
    """What the viewer's model holds in a report of these stages."""
    keys = [f"{kind}/{name}" for name in names for kind in ("stage", "table", "levels")]
    packs = payload.packs(recording, [*keys, "trees", "cost/eager"], reword)
    head = payload.head(recording, findings, names, reword)
    # A reload goes back to what was on show, unless another report has taken the file's place.
    name = hashlib.sha256(json.dumps([head, packs]).encode()).hexdigest()
    return {
        "_head": head | {"fill": True, "edition": 0, "name": f"ampexplore-{name}"},
        "_packs": packs,
        "stage": names[0],
        "view": "result" if recording.latest_result in head["results"] else "graph",
        "_result": recording.latest_result,
        "selected": "",
    }


def with_script(title: str, body: Content, state: Any, script: str) -> str:
    """A page that may run this one script, which finds `state` as JSON in the element of that id."""
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return filled(_PAGE, digest=digest, title=title, body=body, state=script_data(state), script=Html(script))


def verdict(recording: Recording, findings: list[Finding], reword: Reword = str) -> Html:
    """What is wrong, as HTML that needs no script."""
    eager = recording.stages["eager"]
    changes = wording.reasons_line(eager.nodes) or "none"
    lines = [f"{recording.title}: {wording.settings_line(recording)}. Changes of precision: {changes}."]
    if eager.failure:
        lines.append(f"{wording.failure_headline(recording, eager)}: {eager.failure.message}")
    return display.as_html([*map(display.Paragraph, lines), *Findings(findings, recording, reword)._blocks()])
