"""`assert_clean`, for the user's own tests."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from difflib import get_close_matches

from ..analysis import checks
from ..model.finding import Finding
from ..model.op_check import OP_CHECKS
from ..model.recording import Recording
from ..view.findings import finding_lines, verdict
from .capture import Capture
from .op_check import OpCheck

_INCOMPLETE = "incomplete"
_CHECKS = (*checks.CHECKS, *OP_CHECKS)


def assert_clean(run: Capture | OpCheck, *, ignore: Iterable[str] | str = ()) -> None:
    """Raise AssertionError if a capture or the check of an op has any error or warning, or is incomplete.

    It is for your own tests. It runs the code again as `diagnose` does, unless that has been done or cannot be.

    Args:
        run: a capture, or what `check_op` gave.
        ignore: names of checks ("overflow"), lines ("model.py:15"), or both ("overflow@model.py:15").
            "incomplete" lets a diagnosis pass that could not make all its measurements.
            A comment on the blamed line does the same: `# ampexplore: ignore` or `# ampexplore: ignore[overflow]`.
    """
    __tracebackhide__ = True
    if not isinstance(run, (Capture, OpCheck)):
        raise TypeError(
            f"assert_clean takes a Capture or an OpCheck, not {type(run).__name__}. "
            "Write assert_clean(ax.capture(model, (x,)))."
        )
    ignored = [ignore] if isinstance(ignore, str) else list(ignore)
    rules = [_parsed(rule) for rule in ignored if rule != _INCOMPLETE]
    if isinstance(run, OpCheck):
        title, recording = run._title, run._recording
        found, reasons = run.findings, run._verdict.incomplete
    else:
        title, recording = run._captured.recording.title, run._captured.recording
        found = run.findings if recording.diagnosis else run.diagnose()
        reasons = checks.incomplete(recording)
    alarms = [f for f in found if f.severity != "note" and not _is_ignored(recording, f, rules)]
    if alarms:
        texts = ("\n".join(finding_lines(recording, finding)) for finding in alarms)
        raise AssertionError("\n\n".join([f"{title}: {verdict(alarms)}", *texts]))
    if reasons and _INCOMPLETE not in ignored:
        raise AssertionError(f"{title}: {verdict([], reasons)}")


def _parsed(rule: str) -> tuple[str | None, str | None, int | None]:
    if not isinstance(rule, str):
        raise TypeError(f"ignore= takes strings, not {type(rule).__name__}.")
    place = re.fullmatch(r"(?:([a-z0-9-]+)@)?(.+):(\d+)", rule)
    check = place[1] if place else rule
    if check is not None and check not in _CHECKS:
        close = "".join(f" Did you mean {name!r}?" for name in get_close_matches(check, _CHECKS, 1))
        raise ValueError(f"ignore={rule!r} is neither the name of a check nor a line such as 'model.py:15'.{close}")
    return (check, place[2], int(place[3])) if place else (check, None, None)


def _is_ignored(recording: Recording, finding: Finding, rules: list[tuple[str | None, str | None, int | None]]) -> bool:
    for site in finding.sites or (None,):
        comment = re.search(r"#\s*ampexplore:\s*ignore(?:\[(.*?)\])?", recording.code(site))
        if comment and (comment[1] is None or finding.check in map(str.strip, comment[1].split(","))):
            return True
        for check, file, line in rules:
            is_here = (
                site
                and line == site.line
                and (f"{os.sep}{site.file}".endswith(f"{os.sep}{file}") or recording.place(site) == f"{file}:{line}")
            )
            if check in (None, finding.check) and (file is None or is_here):
                return True
    return False
