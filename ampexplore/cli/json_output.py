"""What `--json` prints. Each result is one line, so that the output of several ranks is JSON Lines."""

from __future__ import annotations

import dataclasses
import json
import math
from typing import Any

from ..analysis import checks, fallback, ranks
from ..api.capture import Capture
from ..api.comparison import Comparison
from ..api.plan import Plan
from ..api.repair import Repair
from ..model.finding import Finding
from ..view.flags import for_the_command


def of_capture(run: Capture, findings: list[tuple[Finding, list[int]]], is_complete: bool, **more: Any) -> str:
    """Each finding comes with the ranks that have it."""
    recording = run._captured.recording
    notes = [*run.notes(), *checks.incomplete(recording)]
    return json.dumps(
        {
            "fallback": fallback.of(recording),
            "findings": [_finding(finding, where) for finding, where in findings],
            "complete": is_complete,
            "notes": [for_the_command(note) for note in notes],
            **more,
        }
    )


def without_capture(verdict: str, is_complete: bool, **more: Any) -> str:
    """The same fields, for a watch that has no step to show."""
    empty: dict[str, Any] = {"fallback": None, "findings": [], "files": [], "repair": None, "plan": None}
    return json.dumps({**empty, "complete": is_complete, "notes": [verdict], **more})


def of_comparison(comparison: Comparison) -> str:
    return json.dumps(
        {
            "verdict": comparison.verdict,
            "cause": comparison.cause,
            "places": [place._asdict() for place in comparison.places],
            "rel_error": _number(comparison.rel_error),
            "grad_error": _number(comparison.grad_error),
            "closer": comparison.closer,
            "notes": comparison.notes,
        }
    )


def repair_fields(repair: Repair) -> dict[str, Any]:
    return {
        "ok": repair.ok,
        "sites": [site._asdict() for site in repair.sites],
        "code": repair.code,
        "patch": repair.patch,
        "rel_error": _number(repair.rel_error),
    }


def plan_fields(plan: Plan) -> dict[str, Any]:
    return {
        "ok": plan.ok,
        "complete": plan.complete,
        "formats": plan.formats,
        "flop_share": plan.flop_share,
        "code": plan.code,
        "notes": plan.notes,
        "rel_error": _number(plan.rel_error),
        "grad_error": _number(plan.grad_error),
    }


def origin_fields(merged: ranks.Merged) -> dict[str, Any] | None:
    """Where the first inf or NaN of a job arose, if that was in this step."""
    if not merged.origins or merged.origins[0].inherited:
        return None
    origin = merged.origins[0]
    call = origin.node.call
    file, line = call.site or (None, None)
    return {
        "rank": origin.rank,
        "id": origin.node.id,
        "op": origin.node.op,
        "call": call.name,
        "module": call.module,
        "phase": call.phase,
        "file": file,
        "line": line,
    }


def _finding(finding: Finding, where: list[int]) -> dict[str, Any]:
    sentences = {"message": for_the_command(finding.message), "fix": for_the_command(finding.fix)}
    return {**dataclasses.asdict(finding), **sentences, "ranks": where}


def _number(error: float | None) -> float | str | None:
    """JSON has no inf or NaN, so these are strings."""
    if error is None or math.isfinite(error):
        return error
    return str(error)
