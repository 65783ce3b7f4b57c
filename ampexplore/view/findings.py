"""Findings as text and as HTML."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from ..analysis import checks, words
from ..model.finding import Finding
from ..model.graph import Site
from ..model.op_check import OpFinding
from ..model.recording import Recording
from . import display
from .display import Blank, Bullets, Code, DisplayBlock, Folded, Headline, Line, Paragraph, Section, mono, strong
from .flags import Reword

_MOST_IN_SUMMARY = 3


class Findings(list[Finding]):
    """A list of findings that shows itself as a verdict.

    `checked` and `unchecked` say what they cover. `complete` is False if a part of the step was not seen, a check
    has crashed, or `diagnose` could not make a measurement that it set out to make. `unchecked` has those reasons too,
    beside what was never meant to be checked.
    """

    def __init__(self, found: Iterable[Finding], recording: Recording, reword: Reword = str) -> None:
        super().__init__(reworded(finding, reword) for finding in found)
        self._recording = recording
        self._reasons = list(map(reword, checks.incomplete(recording)))
        self.checked = list(map(reword, checks.checked(recording)))
        self.unchecked = list(map(reword, checks.unchecked(recording)))
        self.complete = not self._reasons

    def headline(self) -> str:
        return verdict(self, self._reasons)

    def _blocks(self) -> list[DisplayBlock]:
        blocks = [Headline(self.headline()), *finding_blocks(self._recording, self)]
        return blocks + coverage_blocks(self, self.checked, self.unchecked)

    def __repr__(self) -> str:
        return display.as_text(self._blocks())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        return display.as_html(self._blocks())


def shown(recording: Recording) -> Findings:
    return Findings(checks.findings(recording), recording)


def reworded(finding: Finding, reword: Reword) -> Finding:
    """A copy whose sentences have been through `reword`, and whose code has not."""
    advice, line_end, code = finding.fix.partition("\n")
    fix = reword(advice) + line_end + code
    return replace(finding, message=reword(finding.message), fix=fix, confirmed=reword(finding.confirmed))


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
        lines += [display.wrapped(f"{verdict(found, checks.incomplete(recording))}: see findings."), ""]
    return lines


def finding_blocks(recording: Recording, found: Iterable[Finding]) -> list[DisplayBlock]:
    """A section for each finding. The notes are folded away if there is anything graver."""
    alarms: list[DisplayBlock] = []
    notes: list[DisplayBlock] = []
    note_count = 0
    for finding in found:
        if finding.severity == "note":
            notes += [Blank(), finding_section(recording, finding)]
            note_count += 1
        else:
            alarms += [Blank(), finding_section(recording, finding)]
    if not notes:
        return alarms
    return [*alarms, Folded(words.count(note_count, "note"), notes, is_open=not alarms)]


def coverage_blocks(found: Iterable[Finding], checked: Sequence[str], unchecked: Sequence[str]) -> list[DisplayBlock]:
    """What was not checked, and for a clean verdict also what was."""
    blocks: list[DisplayBlock] = []
    if checked and all(finding.severity == "note" for finding in found):
        blocks += [Blank(), Bullets("Checked:", checked)]
    if unchecked:
        blocks += [Blank(), Bullets("Not checked:", unchecked)]
    return blocks


def finding_section(recording: Recording, finding: Finding) -> Section:
    blocks: list[DisplayBlock] = []
    if code := recording.code(_site(finding.file, finding.line)):
        blocks.append(Code(code, prefix="> "))
    if caller := _site(finding.user_file, finding.user_line):
        called_from = f"called from {recording.place(caller)}"
        code = recording.code(caller).rstrip(": ")
        blocks.append(Line([called_from, ": ", mono(code)] if code else called_from))
    blocks.append(Paragraph(finding.message))
    heading, advice, code = fix_parts(finding)
    if advice:
        blocks.append(Paragraph([strong(heading), " ", advice]))
    if code:
        blocks.append(Code(code, prefix="    ", is_patch=bool(finding.patch)))
    if finding.confirmed:
        blocks.append(Paragraph([strong("Confirmed:"), " ", finding.confirmed]))
    if isinstance(finding, OpFinding) and finding.code:
        blocks += [Line(strong("To reproduce:")), Code(finding.code, prefix="    ")]
    severity = strong(finding.severity, finding.severity)
    return Section([severity, " [", strong(finding.check), "] ", _where(recording, finding)], blocks, finding.severity)


def finding_lines(recording: Recording, finding: Finding) -> list[str]:
    return display.as_lines([finding_section(recording, finding)])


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
