"""What the viewer is sent: a head for the whole capture, and packs for its parts. `static/data.js` reads them."""

from __future__ import annotations

import base64
import gzip
import json
import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

from ..analysis import checks
from ..model.accuracy import SiteError
from ..model.finding import Finding
from ..model.recording import ID_PREFIXES, STAGE_TITLES, Recording
from . import (
    cost,
    decomposition,
    display,
    levels,
    plan,
    repair_display,
    table,
    torchao_code,
    trend,
    wording,
)
from .compact_json import lean, rounded
from .findings import fix_parts, reworded
from .flags import Reword
from .outline import Pass, outline
from .stage_payload import StageWriter


def head(
    recording: Recording, findings: list[Finding], offered: tuple[str, ...], reword: Reword = str
) -> dict[str, Any]:
    """What holds for all stages. Its sentences go through `reword`."""
    sites = recording.accuracy.sites if recording.accuracy else []
    error_notes = recording.accuracy.notes if recording.accuracy else []
    return {
        "title": recording.title,
        "settings": wording.settings_line(recording),
        "torch": recording.torch_version,
        "notes": list(map(reword, recording.notes)),
        "step": recording.trend.step if recording.trend else None,
        "madeUpLoss": recording.made_up_loss,
        "incomplete": list(map(reword, checks.incomplete(recording))),
        "unchecked": list(map(reword, checks.unchecked(recording))),
        "stages": [
            {"name": n, "title": STAGE_TITLES[n], "prefix": ID_PREFIXES[n], "captured": n in recording.stages}
            for n in offered
        ],
        "findings": [_finding(recording, reworded(finding, reword)) for finding in findings],
        "isDiagnosed": bool(recording.diagnosis and recording.diagnosis.mixed),
        "results": _results(recording, reword),
        "errorNotes": list(map(reword, error_notes)),
        "errors": [_site_error(site) for site in sites],
    }


def pack(recording: Recording, key: str) -> str:
    """One part of the data as gzipped JSON in base64: a tenth of the size, and no text that HTML could misread."""
    return packs(recording, [key])[key]


def packs(recording: Recording, keys: list[str], reword: Reword = str) -> dict[str, str]:
    """Several parts, which share the work of outlining a stage."""
    passes_of = lru_cache(1)(lambda name: outline(recording, recording.stages[name]))
    return {key: _packed(_part(recording, passes_of, reword, *key.split("/"))) for key in keys}


def _packed(part: Any) -> str:
    text = json.dumps(part, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=6, mtime=0)).decode()


def _part(recording: Recording, passes_of: Callable[[str], list[Pass]], reword: Reword, kind: str, *names: str) -> Any:
    if kind == "trees":
        return decomposition.payload(recording)
    if kind == "cost":
        return cost.payload(recording)
    stage = recording.stages[names[0]]
    if kind == "table":
        return table.plain_columns(stage)
    passes = passes_of(stage.name)
    if kind == "stage":
        return StageWriter(recording, stage).data(passes, reword)
    if kind == "levels":
        return levels.levels(recording, passes)
    return levels.layout(recording, passes, names[1])


def _site_error(site: SiteError) -> dict[str, Any]:
    return lean(
        nodes=site.nodes,
        share=rounded(site.share),
        local=rounded(site.local_error),
        spoils=site.local_error == math.inf,
        exceeds=site.headroom is not None and site.headroom < 1,
    )


def _results(recording: Recording, reword: Reword) -> dict[str, dict[str, str]]:
    """Each has a tab. The viewer lists the sites of the accuracy itself, so that they can be picked."""
    results: dict[str, dict[str, str]] = {"Accuracy": {}} if recording.accuracy else {}
    if recording.trend:
        results["Steps before"] = {"html": display.as_html(trend.blocks(recording.trend))}
    if recording.plan:
        saved_plan = replace(recording.plan, notes=list(map(reword, recording.plan.notes)))
        code = torchao_code.source(saved_plan, recording.settings.mode == "train")
        results["Plan"] = {"html": display.as_html(plan.blocks(saved_plan, code))}
    if recording.repair:
        repair = replace(recording.repair, notes=list(map(reword, recording.repair.notes)))
        results["Repair"] = {"html": display.as_html(repair_display.blocks(repair, recording))}
    return results


def _finding(recording: Recording, finding: Finding) -> dict[str, Any]:
    title, *rest = re.split(r"(?<=[^.\s]\.)\s+", finding.message, maxsplit=1)
    heading, advice, code = fix_parts(finding)
    return {
        "check": finding.check,
        "severity": finding.severity,
        "title": title,
        "rest": "".join(rest),
        "fix": advice,
        "code": finding.patch or code,  # A patch needs its last line end.
        "heading": heading,
        "confirmed": finding.confirmed,
        "place": ", called from ".join(map(recording.place, finding.sites)),
        "sites": finding.sites,
        "module": finding.module,
        "nodes": finding.nodes,
    }
