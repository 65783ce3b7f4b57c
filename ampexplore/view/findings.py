"""Findings as text and as HTML."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from ..analysis import checks, words
from ..model.finding import Finding
from ..model.graph import Site
from ..model.recording import Recording
from . import wording

_MOST_IN_SUMMARY = 3
_COLOURS = {"error": "#d1242f", "warning": "#bf8700", "note": "#8d949e"}
_DIFF_COLOURS = {"-": "rgba(209,36,47,.18)", "+": "rgba(26,127,55,.2)"}
_CODE_STYLE = "margin:4px 0;padding:6px 8px;background:rgba(127,127,127,.12);border-radius:4px;white-space:pre-wrap"


class Findings(list[Finding]):
    """A list of findings that shows itself as a verdict.

    `checked` and `unchecked` say what they cover. `complete` is False if `diagnose` could not make a measurement that
    it set out to make.
    """

    def __init__(self, found: Iterable[Finding], recording: Recording) -> None:
        super().__init__(found)
        self.checked, self.unchecked = checks.checked(recording), checks.unchecked(recording)
        self._recording, self._reasons = recording, checks.incomplete(recording)
        self.complete = not self._reasons

    def headline(self) -> str:
        return verdict(self, self._reasons)

    def __repr__(self) -> str:
        lines = [wording.wrapped(self.headline())]
        for finding in self:
            lines += ["", *finding_lines(self._recording, finding)]
        for title, sentences in self._coverage():
            lines += ["", title, *(wording.wrapped(sentence, "  - ", "    ") for sentence in sentences)]
        return "\n".join(lines)

    def _coverage(self) -> list[tuple[str, list[str]]]:
        """A clean verdict must say of what."""
        checked = self.checked if all(finding.severity == "note" for finding in self) else []
        return [(title, said) for title, said in (("Checked:", checked), ("Not checked:", self.unchecked)) if said]

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        alarms = [_html(self._recording, finding) for finding in self if finding.severity != "note"]
        notes = [_html(self._recording, finding) for finding in self if finding.severity == "note"]
        parts = [f"<p><b>{escape(self.headline())}</b></p>", *alarms]
        if notes:
            title = words.count(len(notes), "note")
            parts.append(f"<details{'' if alarms else ' open'}><summary>{title}</summary>{''.join(notes)}</details>")
        for title, sentences in self._coverage():
            items = "".join(f"<li>{escape(sentence)}</li>" for sentence in sentences)
            parts.append(f'<div style="opacity:.75;margin-top:8px">{title}<ul style="margin:0">{items}</ul></div>')
        return f'<div class="{wording.NO_MATH}" style="max-width:60em;line-height:1.45">{"".join(parts)}</div>'


def shown(recording: Recording) -> Findings:
    return Findings(checks.findings(recording), recording)


def verdict(found: Iterable[Finding], incomplete: Sequence[str] = ()) -> str:
    """As "1 error, 2 notes". `incomplete` has a sentence for each measurement that failed."""
    counts = Counter(finding.severity for finding in found)
    parts = [words.count(number, severity) for severity, number in counts.items()]
    has_alarms = counts["error"] or counts["warning"]
    if incomplete and has_alarms:
        return f"{', '.join(parts)}, and the diagnosis is incomplete"
    if incomplete:
        return f"{without_alarms(incomplete)} What was measured has no errors or warnings"
    if not has_alarms:
        parts.insert(0, "No errors or warnings")
    return ", ".join(parts)


def without_alarms(incomplete: Sequence[str]) -> str:
    """The verdict of a diagnosis that found nothing, and could not look everywhere."""
    return f"Incomplete. Not checked: {' '.join(incomplete)}"


def text_lines(recording: Recording) -> list[str]:
    """The top of `print(run)`: errors and warnings in full, and a count of the rest."""
    found = checks.findings(recording)
    alarms = [finding for finding in found if finding.severity != "note"][:_MOST_IN_SUMMARY]
    lines = [line for finding in alarms for line in (*finding_lines(recording, finding), "")]
    if len(found) > len(alarms) or checks.incomplete(recording):
        lines += [wording.wrapped(f"{verdict(found, checks.incomplete(recording))}: see findings."), ""]
    return lines


def finding_lines(recording: Recording, finding: Finding) -> list[str]:
    lines = [f"{finding.severity} [{finding.check}] {_where(recording, finding)}".rstrip()]
    if code := recording.code(_site(finding.file, finding.line)):
        lines.append(f"  > {code}")
    if caller := _site(finding.user_file, finding.user_line):
        lines.append(f"  called from {recording.place(caller)}: {recording.code(caller)}".rstrip(": "))
    lines.append(wording.wrapped(finding.message, "  "))
    heading, advice, code = fix_parts(finding)
    if advice:
        lines.append(wording.wrapped(f"{heading} {advice}", "  "))
        lines += [f"      {line}".rstrip() for line in code.splitlines()]
    if finding.confirmed:
        lines.append(wording.wrapped(f"Confirmed: {finding.confirmed}", "  "))
    return lines


def fix_parts(finding: Finding) -> tuple[str, str, str]:
    """A heading that says whether the fix was run, the advice, and its patch or code."""
    advice, _, code = finding.fix.partition("\n")
    return "Fix:" if finding.confirmed else "Fix (not run):", advice, (finding.patch or code).rstrip("\r\n")


def _site(file: str | None, line: int | None) -> Site | None:
    return Site(file, line) if file and line else None


def _where(recording: Recording, finding: Finding) -> str:
    parts = [recording.place(_site(finding.file, finding.line)), finding.module and f"in {finding.module}"]
    if finding.phase != "forward":
        parts.append(f"({finding.phase})")
    return " ".join(filter(None, parts))


def _diff_html(diff: str) -> str:
    lines = []
    for line in diff.splitlines(keepends=True):
        colour = None if line.startswith(("--- a/", "+++ b/")) else _DIFF_COLOURS.get(line[:1])
        lines.append(f'<span style="background:{colour}">{escape(line)}</span>' if colour else escape(line))
    return "".join(lines)


def _html(recording: Recording, finding: Finding) -> str:
    colour = _COLOURS[finding.severity]
    parts = [
        f'<div><b style="color:{colour}">{finding.severity}</b> <b>{escape(finding.check)}</b> '
        f"{escape(_where(recording, finding))}</div>"
    ]
    if code := recording.code(_site(finding.file, finding.line)):
        parts.append(f'<pre style="{_CODE_STYLE}">{escape(code)}</pre>')
    if caller := _site(finding.user_file, finding.user_line):
        parts.append(
            f"<div>Called from {escape(recording.place(caller))}: <code>{escape(recording.code(caller))}</code></div>"
        )
    parts.append(f"<div>{escape(finding.message)}</div>")
    heading, advice, code = fix_parts(finding)
    if advice:
        parts.append(f'<div style="margin-top:4px"><b>{heading}</b> {escape(advice)}</div>')
    if code:
        parts.append(f'<pre style="{_CODE_STYLE}">{_diff_html(code) if finding.patch else escape(code)}</pre>')
    if finding.confirmed:
        parts.append(f"<div><b>Confirmed:</b> {escape(finding.confirmed)}</div>")
    return f'<div style="border-left:3px solid {colour};padding:2px 10px;margin:10px 0">{"".join(parts)}</div>'
