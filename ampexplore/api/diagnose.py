"""`Capture.diagnose`."""

from __future__ import annotations

from ..model.finding import Diagnosis
from ..view.findings import Findings, shown
from .captured import Captured


def diagnose(run: Captured, compiled: bool | None = None) -> Findings:
    if compiled is not None and not isinstance(compiled, bool):
        raise TypeError(f"compiled= must be True, False or None, not {compiled!r}.")
    recording = run.recording
    if run.program is None:
        if recording.diagnosis is None:
            reason = f"Accuracy against float32, and the compiler: the code cannot run again, as {run.why_no_rerun}."
            recording.diagnosis = Diagnosis(unchecked=[reason])
        return shown(recording)
    program = run.runnable("diagnose()", values=not recording.settings.fake)

    from ..trace.precision import examination

    recording.diagnosis = examination.diagnose(program, recording, compiled)
    return shown(recording)
