"""`ampexplore run`: records one step of a script, and has it written whatever becomes of the script."""

from __future__ import annotations

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from ..analysis.checks.nonfinite import OF_NONFINITE
from ..model.finding import Diagnosis
from ..model.recording import Recording
from ..monitor import block
from ..monitor.as_main import run_as_main
from ..monitor.monitor import Monitor
from ..monitor.pause import PutOff, pause
from ..monitor.rewind import Rewind
from ..monitor.sampling import Sampler, starts_spoilt
from ..monitor.script import MOST_MODULE_CALLS, Listener, StepFinder
from ..monitor.script_steps import ScriptSteps
from ..monitor.settings import following_rules
from ..monitor.step import Fault, Symptom
from ..monitor.tail import Tail
from ..monitor.whole_calls import Served
from ..runtime.internals import frames
from ..runtime.program.interrupts import handled_signals, signals_held
from ..view import watching
from .capture import Capture
from .captured import Captured
from .record import attach_replay, new_block, recorded

_TERMINATED = 128 + signal.SIGTERM


class _Stop(SystemExit):
    """Ends the script, or its thread. An `except Exception` of its own lets this pass."""


@dataclass(slots=True, frozen=True)
class ScriptOptions:
    """The options of the command. `replay`: the step must be able to run again."""

    script: str
    is_module: bool
    step: int
    rules: str | None
    stop: bool
    replay: bool
    inference: bool
    spike: float | None


class Outlet(Protocol):
    """What the command does with a step."""

    def say(self, words: str) -> None: ...

    def save(self, run: Capture) -> None:
        """Write what is quick to write."""

    def examine(self, run: Capture) -> None:
        """Run it again, as the options ask."""

    def write(self, run: Capture) -> None: ...


class Job:
    """A capture goes to the outlet as soon as there is one, since the script may go on for days or be killed.

    - `capture`: None if the script ended well and there was no step to report. `step` is its number.
    - `failure`: what ended the script badly. `own_failure`: what went wrong in ampexplore.
    - `has_launcher`: all ranks of a job run under this command. A script that starts its own runs them without it.
    """

    finder: StepFinder

    def __init__(self, request: ScriptOptions, outlet: Outlet) -> None:
        self._request, self._outlet = request, outlet
        self._remarks: Callable[[], list[str]] = list
        self._notes: list[str] = []
        self._is_running = False
        self._put_off: PutOff | None = None
        self.has_launcher = os.environ.get("WORLD_SIZE", "1") != "1"
        self.capture: Capture | None = None
        self.step: int | None = None
        self.failure: BaseException | None = None
        self.own_failure: Exception | None = None

    @property
    def is_complete(self) -> bool:
        """Whether it has found what it looked for. A diagnosis has its own gaps."""
        return True

    def run(self, arguments: list[str]) -> None:
        with following_rules(self._request.rules) as self._remarks, ExitStack() as stack:
            self._hook(stack)
            stack.enter_context(self.finder.searching())
            self._is_running = True
            try:
                run_as_main(self._request.script, arguments, self._request.is_module, until=stack)
            except _Stop:
                pass
            except SystemExit as leaving:
                self.failure = leaving if leaving.code else None
            except BaseException as error:
                self.failure = error
            self._is_running = False
            self._conclude()
            if self._put_off:
                self._examine_and_write()
        if self.failure:
            _print_as_python_would(self.failure)

    def _hook(self, stack: ExitStack) -> None:
        """Before the finder's hooks, which must be the outermost."""

    def _conclude(self) -> None:
        raise NotImplementedError

    def _title(self, when: str = "") -> str:
        return f"{os.path.basename(self._request.script)}, {when}step {self.step:,}"

    def _deliver(self, note: str = "") -> None:
        assert self.capture
        recording = self.capture._captured.recording
        self._notes = [note]
        if recording.world_size == 1 and {"RANK", "WORLD_SIZE"} <= os.environ.keys():  # It had no group yet.
            recording.rank, recording.world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._examine_and_write()

    def _examine_and_write(self) -> None:
        """Where running the step again would harm the script, that waits until the script has ended."""
        assert self.capture
        is_cancelled = self._put_off is not None and self._put_off.for_good
        with self.finder.paused():
            # The handlers of signals run when the pause ends, and what they raise is the script's own.
            with pause(others_wait=self._is_running), self._apart_from_script():
                self._add_notes()
                self._outlet.save(self.capture)
                if self._request.replay and not is_cancelled:
                    self._try_to_examine(self.capture)
            if self.own_failure is None and not (self._put_off and self._put_off.for_good and self._is_running):
                with self._apart_from_script(), torch.inference_mode(False):
                    self._add_notes()
                    self._outlet.write(self.capture)

    def _try_to_examine(self, capture: Capture) -> None:
        run, rewind = capture._captured, self._rewind()
        if self._put_off:
            run.recording.diagnosis, self._put_off = None, None
        try:
            if self._is_running and rewind and (trace := rewind.trace()):
                raise PutOff(trace)
            self._prepare(run)
            self._outlet.examine(capture)
        except PutOff as delay:
            self._put_off = delay
            if rewind and not delay.for_good:
                rewind.make_last()
            when = (
                "The diagnosis was ended early" if delay.for_good else "The diagnosis waits until the script has ended"
            )
            run.recording.diagnosis = run.recording.diagnosis or Diagnosis()
            run.recording.diagnosis.incomplete.append(f"{when}, as {delay}.")
            self._outlet.say(f"{when.lower()}, as {delay}.")

    def _rewind(self) -> Rewind | None:
        """What the step runs again from."""
        raise NotImplementedError

    def _prepare(self, run: Captured) -> None:
        """Before the step is examined."""

    def _add_notes(self) -> None:
        assert self.capture
        recording = self.capture._captured.recording
        said = ("", *recording.notes, *recording.stages["eager"].notes)
        recording.notes += [sentence for sentence in (*self._notes, *self._remarks()) if sentence not in said]

    @contextmanager
    def _apart_from_script(self) -> Iterator[None]:
        """A failure of ours must not surface in the script, as if it were the script's."""
        try:
            yield
        except Exception as own:
            self.own_failure = own


class ScriptRun(Job, Listener):
    """Records the chosen step. Without `inference`, a call with no gradients counts only if no training follows."""

    def __init__(self, request: ScriptOptions, outlet: Outlet) -> None:
        super().__init__(request, outlet)
        self.finder = StepFinder(request.step, self, request.inference)
        self._recording = ExitStack()
        self._kept: block.Replay | None = None
        self._provisional: Capture | None = None
        self._is_open = False

    def start(self, when: str = "") -> None:
        request, self._provisional = self._request, None
        run, self._kept = new_block(request.rules, request.replay and not when)
        if self._kept:
            self._kept.may_gather = self.has_launcher
        self._recording.enter_context(recorded(run, self._kept))
        self.capture, self.step = Capture(run), request.step
        run.recording.title = self._title(when)
        self._is_open = True
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_terminate)

    def before_update(self, stepper: Any) -> None:
        if self._kept:
            self._kept.tape.rewind.note_stepper(stepper)

    def start_tail(self) -> None:
        tail = Tail(self.finder.optimizers.weights(), self._kept.taper if self._kept else None)
        self._recording.callback(tail.close)

    def stop(self) -> None:
        too_long = f"No step had ended after {MOST_MODULE_CALLS:,} module calls, so the recording stops there."
        self._close(None, too_long if self.finder.cut_short else "")
        if self._request.stop:
            raise _Stop

    def serve(self, call: Served) -> Any:
        self.start()
        try:
            result = self._kept.taper.served(call) if self._kept else call.run()
        except Exception as error:
            self._end_serving(error)
            raise
        self._end_serving(None)
        if self._request.inference and self._request.stop:
            raise _Stop
        return result

    def _end_serving(self, error: Exception | None) -> None:
        if self._request.inference:
            self.finder.give_up()
            self._close(error, "")
        else:
            self._end_recording(error)
            self._provisional, self.capture = self.capture, None

    def _conclude(self) -> None:
        failure, name, step = self.failure, type(self.failure).__name__, self._request.step
        served = None if self.finder.ended else self._provisional
        is_updated = self.finder.is_updated
        self.finder.give_up()
        afterwards = f"The script failed after this step, with {name}: {failure}"
        if self._is_open and is_updated:
            self._close(None, afterwards if failure else "")
        elif self._is_open:
            self._close(failure, "" if failure else "The script ended before any optimizer finished this step.")
        elif served and served.exception is failure:
            self.capture = served
            self._deliver("The script did not train, so its steps are its calls of a model without gradients.")
        elif failure and self.capture is None:
            now = self.finder.ended + 1
            advice = f" Record that one with --step {now}." if now < step else ""
            self.start("before ")
            self._close(failure, f"The script failed after {self.finder.ended:,} steps, before step {step:,}.{advice}")
        elif failure and self.capture and self.capture.exception is not failure:
            self._deliver(afterwards)

    def _rewind(self) -> Rewind | None:
        return self._kept.tape.rewind if self._kept and self._kept.program else None

    def _prepare(self, run: Captured) -> None:
        if self._kept and not (run.program or run.was_to_replay):
            attach_replay(run, self._kept)
            run.recording.title = self._title()

    def _on_terminate(self, *_: Any) -> None:
        """torchrun ends every rank when one fails. What this rank has seen is written first."""
        raise SystemExit(_TERMINATED)

    def _close(self, error: BaseException | None, note: str) -> None:
        try:
            if self._end_recording(error, keeps_handler=True):
                self._deliver(note)
        finally:
            self._drop_handler()

    def _end_recording(self, error: BaseException | None, keeps_handler: bool = False) -> bool:
        self._is_open = False
        with signals_held(handled_signals()), self._apart_from_script():
            self._recording.__exit__(type(error) if error else None, error, error.__traceback__ if error else None)
        if not keeps_handler:
            self._drop_handler()
        return self.own_failure is None

    def _drop_handler(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._on_terminate:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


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
        """Whether there is a fault, whatever the findings say."""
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
        """Where there is no capture to show. Nothing if there was no step."""
        request, monitor = self._request, self.monitor
        if fault := monitor.fault:
            said = [fault.sentence, *([fault.doubt] if fault.doubt else fault.notes)]
        elif monitor.overflows.in_doubt:
            said = [f"Incomplete. {watching.in_doubt(monitor.overflows.in_doubt)}"]
        elif steps := self.finder.served if request.inference else self.finder.ended + self.finder.has_gradients():
            said = [
                watching.all_finite(
                    steps, request.inference, request.spike, self.steps.has_seen_update, self.steps.rank
                )
            ]
            if (overflows := monitor.overflows).count:
                said.append(watching.skipped(overflows.count, overflows.steps, overflows.has_untried))
            if self.steps.passed_over:
                number, place = self.steps.passed_over
                said.append(watching.passed_over(number, place.file, place.line))
            said.append(watching.unchecked(monitor.sampler.met_compiled_code, request.inference))
        else:
            return ""
        if self.steps.rank is not None and not self.has_launcher:
            said.append("The script started its other ranks itself, so they were not watched. Under torchrun they are.")
        return " ".join(said)

    def _hook(self, stack: ExitStack) -> None:
        self.steps.hook(stack)

    def _when_done(self) -> None:
        if self._request.stop and self._is_running:
            raise _Stop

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
        return getattr(program, "snapshot", None)

    def _report(self, fault: Fault[Captured]) -> None:
        self.step, what = fault.step, fault.sentence
        if fault.observed:
            self._show(_recording_alone(fault.observed), " ".join([what, *fault.notes]))
        elif fault.run and fault.is_explained:
            replay = "" if fault.has_update else " This is a replay of that step, without its update."
            self._show(fault.run, " ".join([what + replay, *fault.notes]))
        elif self._is_running:
            self._outlet.say(f"{what} {fault.doubt}")

    def _show(self, run: Captured, note: str) -> None:
        assert self.step is not None
        run.recording.title, run.recording.trend = self._title(), self.monitor.sampler.trend(self.step)
        self._lacks_origin = starts_spoilt(run.recording)
        self.capture = Capture(run)
        self._deliver(f"{note} {watching.starts_spoilt(self.step)}" if self._lacks_origin else note)


def _recording_alone(recording: Recording) -> Captured:
    return Captured(recording, "this is a recording of the real step")


def _print_as_python_would(failure: BaseException) -> None:
    if isinstance(failure, SystemExit):
        if not isinstance(failure.code, int):
            print(failure.code, file=sys.stderr)
        return
    frames.tidy_traceback(failure)
    entry = failure.__traceback__
    while entry and frames.owner(entry.tb_frame.f_code.co_filename) == "python":
        entry = entry.tb_next
    traceback.print_exception(type(failure), failure, entry)
