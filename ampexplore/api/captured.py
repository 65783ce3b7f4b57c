"""What a `Capture` holds. The features take this, and know nothing of `Capture`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from ..analysis.checks.errors import is_out_of_memory
from ..errors import NoRoom
from ..model.accuracy import Accuracy
from ..model.finding import Diagnosis
from ..model.graph import Stage
from ..model.recording import STAGE_TITLES, Recording
from ..view import wording

if TYPE_CHECKING:
    from ..diagnose.fitting import CapturedBatch
    from ..recorder.stages import Graphs
    from ..runtime.program.program import Program


@dataclass(eq=False, repr=False)
class Captured:
    """The recording, and what a file cannot hold: the program (or why there is none) and its results."""

    recording: Recording
    why_no_rerun: str = "it has been released"
    program: Program | None = None
    graphs: Graphs = field(default_factory=dict)
    output: Any = None
    exception: Exception | None = None
    plan_again: Callable[[float], Any] | None = None  # The latest `plan()`, for another tolerance.
    was_to_replay: bool = False  # A block was recorded with `replay=True`, and cannot run again after all.

    @classmethod
    def of(cls, program: Program, title: str) -> Captured:
        """Run the program, and record its eager stage."""
        import torch

        from ..recorder import stages

        def new_recording() -> Recording:
            recording = Recording(title, settings, str(torch.__version__), uses_compile=program.was_compiled)
            recording.notes += wording.rules_notes(settings)
            return recording

        given = program
        settings = program.settings
        recording = new_recording()
        program, outcome = stages.add_eager(given, recording)
        if settings.device != "cpu" and is_out_of_memory(recording.stages["eager"].failure):
            from ..diagnose.fitting import captured_tightly
            from ..runtime.memory import garbage

            with suppress(NoRoom):  # Then the first attempt stands.
                second = new_recording()
                program, outcome = captured_tightly(given, second, _all_outputs())
                recording = second
            garbage.collect()  # The first attempt's exception leads to the caller's frames, and so to its tensors.
        run = cls(recording, program=program, output=outcome.output, exception=outcome.exception)
        _alive.add(run)
        if recording.evidence.device_lost:
            run.program = None
            run.why_no_rerun = "its device has stopped answering"
        return run

    @property
    def stages(self) -> tuple[str, ...]:
        offered = set(self.recording.stages)
        if self.program:
            from ..recorder import stages

            offered |= stages.offered(self.program)
        return tuple(name for name in STAGE_TITLES if name in offered)

    def runnable(self, work: str, values: bool = True) -> Program:
        """The program, for work that runs it again and perhaps needs the values that it had."""
        if self.program is None:
            raise RuntimeError(f"{work} runs the code again, which this capture cannot: {self.why_no_rerun}.")
        if values:
            if self.program.settings.fake:
                raise RuntimeError(f"{work} needs real values, and this capture was made with fake=True.")
            self.program.check_fresh()
        return self.program

    def step(self, work: str, values: bool = True) -> CapturedBatch:
        """The same, with all else that an analysis needs of this capture."""
        program = self.runnable(work, values)

        from ..diagnose.fitting import CapturedBatch

        return CapturedBatch(program, self.recording, self.output, self.exception, idle=[self.output, *_all_outputs()])

    def again(self, **settings: Any) -> Captured:
        """A new capture of the same call, with other `Settings`."""
        return self.of(self.runnable("Changing a setting", values=False).variant(**settings), self.recording.title)

    def checked(self, name: str) -> str:
        if name in self.stages:
            return name
        if not self.recording.stages:
            raise RuntimeError("This capture is still being recorded. Use it after its block has ended.")
        if name not in tuple(STAGE_TITLES):
            problem = f"There is no stage {name!r}"
        elif self.program is None:
            problem = f"Stage {name!r} runs the code again, which this capture cannot: {self.why_no_rerun}"
        elif self.program.is_taped:
            problem = f"Stage {name!r} needs a function to compile, and this is a recorded step. Use ax.capture"
        else:
            problem = f"Stage {name!r} needs mode='train'"
        raise ValueError(f"{problem}. Choose {quoted(self.stages)}.")

    def stage(self, name: str) -> Stage:
        if self.checked(name) not in self.recording.stages:
            from ..recorder import stages

            assert self.program
            self.graphs |= stages.add_compiled(name, self.program, self.recording)
        return self.recording.stages[name]

    def diagnose(self, compiled: bool | None) -> None:
        recording = self.recording
        if self.program:
            step = self.step("diagnose()", values=not recording.settings.fake)

            from ..diagnose import examination
            from ..fixes.findings import add_patches

            recording.diagnosis = examination.diagnose(step, compiled, add_patches)
        elif recording.diagnosis is None:
            reason = f"Accuracy against float32, and the compiler: the code cannot run again, as {self.why_no_rerun}."
            is_owed = recording.evidence.device_lost or self.was_to_replay
            recording.diagnosis = Diagnosis(incomplete=[reason]) if is_owed else Diagnosis(unchecked=[reason])

    def measured(self, work: str) -> Accuracy:
        """Measured once. A saved or released capture still has it; a stale one raises all the same."""
        if self.recording.accuracy and not self.program:
            return self.recording.accuracy
        step = self.step(work)
        if self.recording.accuracy:
            return self.recording.accuracy

        from ..diagnose.fitting import fitted
        from ..diagnose.measure import measure

        return fitted(lambda: measure(step.program, step.recording), [step])


_alive: WeakSet[Captured] = WeakSet()


def _all_outputs() -> list[Any]:
    """What all captures have returned. On a full card, these make room for a run."""
    return [run.output for run in _alive]


def quoted(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))
