"""The job of `--watch`, which reports the step that a `Monitor` catches."""

from __future__ import annotations

from contextlib import ExitStack

from ...analysis.checks.nonfinite import OF_NONFINITE
from ...model.recording import Recording
from ...monitor.monitor import Monitor
from ...monitor.rewind import Rewind
from ...monitor.sampling import Sampler, starts_spoilt
from ...monitor.script_steps import ScriptSteps
from ...monitor.step import Fault, ShownBy, Symptom
from ...view import watching
from ..capture import Capture
from ..captured import Captured
from .job import Job, Outlet, ScriptOptions, StopScript


class WatchedRun(Job):
    """Reports the first step that goes wrong, or else a fault that spoils every step a little."""

    def __init__(self, request: ScriptOptions, outlet: Outlet) -> None:
        super().__init__(request, outlet)
        self.monitor: Monitor[Captured] = Monitor(
            lambda program: Captured.of(program, ""), self._report, Sampler(), request.spike, counts_updates=True
        )
        self.steps = ScriptSteps(self.monitor, request.rules, request.inference, self.has_launcher, self._when_done)
        self.finder = self.steps.finder
        self._lacks_origin = False

    @property
    def went_nonfinite(self) -> bool:
        fault = self.monitor.fault
        return fault is not None and fault.symptom not in (Symptom.SPIKE, Symptom.EXCEPTION, Symptom.HIDDEN)

    @property
    def has_stopped_at_fault(self) -> bool:
        """Whether the script has exited after the bad step, or failed within it, or of an inf or NaN, as guards do."""
        is_within = self.steps.failed_step == self.step
        is_of_values = bool(OF_NONFINITE.search(str(self.failure)))
        return self.went_nonfinite and (is_within or is_of_values or isinstance(self.failure, SystemExit))

    @property
    def is_complete(self) -> bool:
        if self._lacks_origin:
            return False
        if fault := self.monitor.fault:
            return fault.is_explained or (fault.symptom is Symptom.RECEIVED and self.has_launcher)
        return self.capture is not None or not self.monitor.overflows.in_doubt

    def verdict(self) -> str:
        """Say what was seen, for a watch that has no capture to show. It is empty if there was no step."""
        fault = self.monitor.fault
        if fault and fault.doubt:
            said = [fault.sentence, fault.doubt]
        elif fault:
            said = [fault.sentence, *fault.notes]
        elif self.monitor.overflows.in_doubt:
            said = [f"Incomplete. {watching.in_doubt(self.monitor.overflows.in_doubt)}"]
        elif self._count_steps():
            said = self._about_healthy_steps()
        else:
            return ""
        if self.steps.rank is not None and not self.has_launcher:
            said.append("The script started its other ranks itself, so they were not watched. Under torchrun they are.")
        return " ".join(said)

    def _count_steps(self) -> int:
        if self._request.inference:
            return self.finder.served
        return self.finder.reached  # The last may have had no update.

    def _about_healthy_steps(self) -> list[str]:
        inference = self._request.inference
        count = self._count_steps()
        said = [watching.all_finite(count, inference, self._request.spike, self.steps.has_seen_update, self.steps.rank)]
        overflows = self.monitor.overflows
        if overflows.count:
            said.append(watching.skipped(overflows.count, overflows.steps, overflows.has_untried))
        if self.steps.losses.passed_over:
            number, place = self.steps.losses.passed_over
            said.append(watching.passed_over(number, place.file, place.line))
        said.append(watching.unchecked(self.monitor.sampler.met_compiled_code, inference))
        return said

    def _hook(self, stack: ExitStack) -> None:
        self.steps.hook(stack)

    def _when_done(self) -> None:
        if self._request.stop and self._is_running:
            raise StopScript

    def _conclude(self) -> None:
        self.finder.give_up()
        self.steps.conclude(self.failure)
        fault = self.monitor.fault
        if fault and fault.is_explained and not self.capture:  # A signal's handler has raised before the report.
            self._report(fault)
        elif self.monitor.flawed and not fault:
            self.step, recording = self.monitor.flawed
            self._show(_recording_alone(recording), "No step went non-finite. This is a part of one, as it ran.")

    def _rewind(self) -> Rewind | None:
        program = self.capture._captured.program if self.capture else None
        return getattr(program, "rewind", None)

    def _report(self, fault: Fault[Captured]) -> None:
        """The monitor calls this with the fault, once it has examined the step."""
        self.step = fault.step
        what = fault.sentence
        if fault.observed:
            self._show(_recording_alone(fault.observed), " ".join([what, *fault.notes]))
        elif fault.run and fault.is_explained:
            replay = "" if fault.has_update else " This is a replay of that step, without its update."
            self._show(fault.run, " ".join([what + replay, *fault.notes]))
        elif self._is_running:
            details = fault.notes if fault.shown_by is ShownBy.WORDS else [fault.doubt]
            self._outlet.say(" ".join([what, *details]))

    def _show(self, run: Captured, note: str) -> None:
        assert self.step is not None
        run.recording.title = self._title()
        run.recording.trend = self.monitor.sampler.trend(self.step)
        self._lacks_origin = starts_spoilt(run.recording)
        self.capture = Capture(run)
        if self._lacks_origin:
            note += f" {watching.starts_spoilt(self.step)}"
        self._deliver(note)


def _recording_alone(recording: Recording) -> Captured:
    return Captured(recording, "this is a recording of the real step")
