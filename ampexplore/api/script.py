"""`ampexplore run`: records one step of a script, and has it written whatever becomes of the script."""

from __future__ import annotations

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from ..monitor.as_main import run_as_main
from ..monitor.script import MOST_MODULE_CALLS, Served, StepFinder, following_rules
from ..monitor.sentry import Sentry
from ..monitor.taper import Taper
from ..runtime.internals import frames
from .capture import Capture
from .captured import Captured
from .record import recorded

_TERMINATED = 128 + signal.SIGTERM


class _Stop(SystemExit):
    """Ends the script, or its thread. An `except Exception` of its own lets this pass."""


@dataclass(slots=True, frozen=True)
class Request:
    """The options of the command. `replay`: the step must be able to run again."""

    script: str
    is_module: bool
    step: int
    rules: str | None
    stop: bool
    replay: bool
    inference: bool
    spike: float | None


class _Job:
    """`write` is called as soon as there is a capture, since the script may go on for days or be killed.

    - `capture`: None if the script ended well and there was no step to report. `step` is its number.
    - `failure`: what ended the script badly. `own_failure`: what went wrong in ampexplore.
    """

    finder: StepFinder

    def __init__(self, request: Request, write: Callable[[Capture], None]) -> None:
        self._request, self._write = request, write
        self._remarks: Callable[[], list[str]] = list
        self.capture: Capture | None = None
        self.step: int | None = None
        self.failure: BaseException | None = None
        self.own_failure: Exception | None = None

    def run(self, arguments: list[str]) -> None:
        with following_rules(self._request.rules) as self._remarks, ExitStack() as stack:
            self._hook(stack)
            stack.enter_context(self.finder.searching())
            try:
                run_as_main(self._request.script, arguments, self._request.is_module)
            except _Stop:
                pass
            except SystemExit as leaving:
                self.failure = leaving if leaving.code else None
            except BaseException as error:
                self.failure = error
            self.finder.give_up()
            self._conclude()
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
        try:
            said = ("", *recording.notes, *recording.stages["eager"].notes)
            recording.notes += [sentence for sentence in (note, *self._remarks()) if sentence not in said]
            if recording.world_size == 1 and {"RANK", "WORLD_SIZE"} <= os.environ.keys():  # It had no group yet.
                recording.rank, recording.world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
            with self.finder.paused():
                self._write(self.capture)
        except Exception as own:  # It must not surface in the script, as if it were the script's.
            self.own_failure = own


class ScriptRun(_Job):
    """Records the chosen step. Without `inference`, a call with no gradients counts only if no training follows."""

    def __init__(self, request: Request, write: Callable[[Capture], None]) -> None:
        super().__init__(request, write)
        self.finder = StepFinder(request.step, self, request.inference)
        self._recording = ExitStack()
        self._taper: Taper | None = None
        self._provisional: Capture | None = None
        self._is_open = self._was_terminated = False

    def start(self, when: str = "") -> None:
        request, self._provisional = self._request, None
        replay = request.replay and not when
        self.capture, self._taper = self._recording.enter_context(recorded(request.rules, replay, self.finder.paused))
        self.step = request.step
        self.capture._captured.recording.title = self._title(when)
        self._is_open = True
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_terminate)

    def stop(self) -> None:
        too_long = f"No step had ended after {MOST_MODULE_CALLS:,} module calls, so the recording stops there."
        self._close(None, too_long if self.finder.cut_short else "")
        if self._was_terminated:
            raise SystemExit(_TERMINATED)
        if self._request.stop:
            raise _Stop

    def serve(self, call: Served) -> Any:
        self.start()
        try:
            result = self._taper.served(call) if self._taper else call.run()
        except Exception as error:
            self._end_serving(error)
            raise
        self._end_serving(None)
        if self._request.inference and self._request.stop:
            raise _Stop
        return result

    def before_update(self, scale: float) -> None:
        pass

    def after_inner_call(self, output: Any) -> None:
        pass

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
        if self._is_open:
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
            self._deliver(f"The script failed after this step, with {name}: {failure}")

    def _on_terminate(self, *_: Any) -> None:
        """torchrun ends every rank when one fails. What this rank has seen is written first."""
        self._was_terminated = True
        if self._is_open:
            raise SystemExit(_TERMINATED)

    def _close(self, error: BaseException | None, note: str) -> None:
        try:
            if self._end_recording(error, keeps_handler=True):
                self._deliver(note)
        finally:
            self._drop_handler()

    def _end_recording(self, error: BaseException | None, keeps_handler: bool = False) -> bool:
        self._is_open = False
        try:
            self._recording.__exit__(type(error) if error else None, error, error.__traceback__ if error else None)
        except Exception as own:
            self.own_failure = own
        if not keeps_handler:
            self._drop_handler()
        return self.own_failure is None

    def _drop_handler(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._on_terminate:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


class WatchedRun(_Job):
    """Reports the first step that goes wrong. `fault` says how, and `why_no_capture` why that is all there is."""

    def __init__(self, request: Request, write: Callable[[Capture], None]) -> None:
        super().__init__(request, write)
        self.finder = StepFinder(None, self, request.inference)
        self.fault = self.why_no_capture = ""

    def _hook(self, stack: ExitStack) -> None:
        self._taper = taper = Taper(stack)
        taper.hook_compile(stack)
        self.sentry = Sentry(taper, self._request.rules, self._request.spike, self._capture, self._report)
        taper.after_closure = lambda: self.before_update(1.0)
        taper.after_backward = lambda: None if self.finder.has_optimizers else self.before_update(1.0)

    def start(self) -> None:
        self.sentry.begin(self.finder.ended + 1)

    def stop(self) -> None:
        self._taper.end()

    def serve(self, call: Served) -> Any:
        self.sentry.begin(self.finder.served)
        try:
            self.sentry.note_output(result := self._taper.served(call))
            self._judge(self.sentry.judge_serving)
        except Exception:
            self._judge(self.sentry.judge_failure)
            raise
        finally:
            self._taper.end()
        return result

    def before_update(self, scale: float) -> None:
        self._judge(lambda: self.sentry.judge_training(scale))

    def after_inner_call(self, output: Any) -> None:
        self.sentry.note_output(output)

    def _judge(self, work: Callable[[], None]) -> None:
        with self.finder.paused():
            work()
        if self.sentry.is_done and self._taper.tape:
            self.finder.give_up()
            self._taper.end()
            if self._request.stop:
                raise _Stop

    def _conclude(self) -> None:
        if isinstance(self.failure, Exception):
            self.sentry.judge_failure()
        self._taper.end()

    def _capture(self, program: Any) -> Captured:
        return Captured.of(program, "")

    def _report(self, fault: str, verdict: Captured | str) -> None:
        self.step, self.fault = self.sentry.step, fault
        if isinstance(verdict, str):
            self.why_no_capture = verdict
            return
        verdict.recording.title, verdict.recording.trend = self._title(), self.sentry.trend()
        self.capture = Capture(verdict)
        self._deliver(f"At step {self.step:,}, {fault}. This is a replay of that step, without its update.")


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
