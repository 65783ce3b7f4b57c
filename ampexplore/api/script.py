"""`ampexplore run`: records one step of a script, and has it written whatever becomes of the script."""

from __future__ import annotations

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ..trace.internals import frames
from ..trace.training.script import MOST_MODULE_CALLS, StepFinder, following_rules, run_as_main
from .capture import Capture
from .record import record

_TERMINATED = 128 + signal.SIGTERM


class _Stop(BaseException):
    """Ends the script. An `except Exception` of its own lets this pass."""


class ScriptRun:
    """`write` is called as soon as the step has ended, since the script may go on for days or be killed.

    - `capture`: None if the script ended well and never reached the step.
    - `failure`: what ended the script badly. `own_failure`: what went wrong in ampexplore.
    """

    def __init__(self, script: str, step: int, rules: str | None, stop: bool, write: Callable[[Capture], None]) -> None:
        self._script, self._step, self._rules, self._stops, self._write = script, step, rules, stop, write
        self.finder = StepFinder(step, self._start, self._end_of_step)
        self._remarks: Callable[[], list[str]] = list
        self._recording = ExitStack()
        self._is_open = self._was_terminated = False
        self.capture: Capture | None = None
        self.failure: BaseException | None = None
        self.own_failure: Exception | None = None

    def run(self, arguments: list[str]) -> None:
        with following_rules(self._rules) as self._remarks, self.finder.searching():
            try:
                run_as_main(self._script, arguments)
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

    def _conclude(self) -> None:
        failure, name = self.failure, type(self.failure).__name__
        if self._is_open:
            self._close(failure, "" if failure else "The script ended before any optimizer finished this step.")
        elif failure and self.capture is None:
            now = self.finder.ended + 1
            advice = f" Record that one with --step {now}." if now < self._step else ""
            self._start("before ")
            self._close(
                failure, f"The script failed after {self.finder.ended:,} steps, before step {self._step:,}.{advice}"
            )
        elif failure and self.capture:
            self.capture._captured.recording.notes.append(f"The script failed after this step, with {name}: {failure}")
            self._close(None, "")

    def _start(self, when: str = "") -> None:
        self.capture = self._recording.enter_context(record(rules=self._rules))
        self.capture._captured.recording.title = f"{os.path.basename(self._script)}, {when}step {self._step:,}"
        self._is_open = True
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_terminate)

    def _on_terminate(self, *_: Any) -> None:
        """torchrun ends every rank when one fails. What this rank has seen is written first."""
        self._was_terminated = True
        if self._is_open:
            raise SystemExit(_TERMINATED)

    def _end_of_step(self) -> None:
        too_long = f"No step had ended after {MOST_MODULE_CALLS:,} module calls, so the recording stops there."
        self._close(None, too_long if self.finder.cut_short else "")
        if self._was_terminated:
            raise SystemExit(_TERMINATED)
        if self._stops:
            raise _Stop

    def _close(self, error: BaseException | None, note: str) -> None:
        assert self.capture
        self._is_open, recording = False, self.capture._captured.recording
        try:
            self._recording.__exit__(type(error) if error else None, error, error.__traceback__ if error else None)
            said = ("", *recording.notes, *recording.stages["eager"].notes)
            recording.notes += [sentence for sentence in (note, *self._remarks()) if sentence not in said]
            if recording.world_size == 1 and {"RANK", "WORLD_SIZE"} <= os.environ.keys():  # It had no group yet.
                recording.rank, recording.world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
            self._write(self.capture)
        except Exception as own:  # It must not surface in the script, as if it were the script's.
            self.own_failure = own
        finally:
            if signal.getsignal(signal.SIGTERM) == self._on_terminate:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)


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
