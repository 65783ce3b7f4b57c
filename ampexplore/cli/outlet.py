"""What `ampexplore run` does with a step, as soon as there is one: it saves it, examines it and writes its report."""

from __future__ import annotations

import argparse
from pathlib import Path

from .. import progress
from ..analysis import fallback
from ..api.capture import Capture
from ..api.outputs import write_report
from ..api.plan import Plan
from ..api.repair import Repair
from ..errors import StaleCapture
from ..view.findings import text_lines
from ..view.flags import for_the_command
from .console import refusing, say, writable


class CommandOutlet:
    """The `Outlet` of the command's job, which follows its options.

    - `diagnoses`: the options ask for a diagnosis.
    - `for_ranks`: the file to save in a job of several ranks, each of which adds its number to the name.
    - `written`: the files so far, the report last.
    """

    def __init__(self, options: argparse.Namespace, script: str) -> None:
        self._options = options
        with refusing():
            self._report = writable(options.html, "report.html", but_not=[script])
            self._saved = options.save and writable(options.save, "capture.ampx", but_not=[script, self._report])
        self.diagnoses = options.diagnose or options.repair or options.watch
        self.for_ranks = self._saved or Path("ampexplore.ampx").absolute()
        self.written: list[Path] = []
        self.repair: Repair | None = None
        self.plan: Plan | None = None

    def say(self, words: str) -> None:
        say(words)

    def save(self, run: Capture) -> None:
        file, _ = self._paths(run)
        self.written = [run.save(file)] if file else []

    def examine(self, run: Capture) -> None:
        recording = run._captured.recording
        if self.diagnoses and recording.diagnosis is None:
            say(f"diagnosing {recording.title}.")
            run.diagnose()
            self.repair = self._repaired(run)
        if self._options.plan and not self.plan:
            self.plan = self._planned(run)

    def write(self, run: Capture) -> None:
        recording = run._captured.recording
        file, page = self._paths(run)
        with progress.shown("Writing the report"):
            page = write_report(run._captured, page, reword=for_the_command)
        self.written = [run.save(file), page] if file else [page]  # With the decompositions that the page worked out.
        if note := fallback.of(recording):  # Now, as the script may go on for days.
            say(note)
        is_urgent = self.diagnoses and (self._options.watch or recording.world_size > 1)
        if is_urgent and (alarms := text_lines(recording)):
            repair = [self.repair._for_terminal] if self.repair else []
            say("\n".join([recording.title, *alarms, *repair]))
        say(f"wrote {' and '.join(map(str, self.written))}.")

    def _repaired(self, run: Capture) -> Repair | None:
        if not (self._options.repair and run._captured.program):
            return None
        try:
            return run.repair()
        except StaleCapture as refusal:
            run._captured.recording.notes.append(f"There is no repair. {refusal}")
            return None

    def _planned(self, run: Capture) -> Plan | None:
        try:
            return run.plan(self._options.plan, self._options.tolerance)
        except (RuntimeError, ValueError) as refusal:
            run._captured.recording.notes.append(f"There is no plan. {refusal}")
            return None

    def _paths(self, run: Capture) -> tuple[Path | None, Path]:
        """Where to save the capture, if anywhere, and where to write the report."""
        recording = run._captured.recording
        if recording.world_size == 1:
            return self._saved, self._report
        return with_rank(self.for_ranks, recording.rank), with_rank(self._report, recording.rank)


def with_rank(path: Path, rank: int | str) -> Path:
    return path.with_stem(f"{path.stem}.rank{rank}")
