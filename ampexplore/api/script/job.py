"""Runs a script, and has the step that was captured in it written whatever becomes of the script."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch

from ...model.finding import Diagnosis
from ...monitor.as_main import run_as_main
from ...monitor.pause import PutOff, pause
from ...monitor.rewind import Rewind
from ...monitor.settings import following_rules
from ...monitor.step_finder import StepFinder
from ...runtime.internals import frames
from ..capture import Capture
from ..captured import Captured


class StopScript(SystemExit):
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
    """One run of a script. A subclass decides which step to capture, and passes it to `_deliver`.

    A capture goes to the outlet as soon as there is one, since the script may go on for days or be killed.

    - `capture`: None if the script ended well and there was no step to report. `step` is its number.
    - `failure`: what ended the script badly. `own_failure`: what went wrong in ampexplore.
    - `has_launcher`: all ranks of a job run under this command. A script that starts its own runs them without it.
    """

    finder: StepFinder

    def __init__(self, request: ScriptOptions, outlet: Outlet) -> None:
        self._request = request
        self._outlet = outlet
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

    @property
    def went_nonfinite(self) -> bool:
        """Whether a watch has seen inf or NaN do harm, whatever the findings say."""
        return False

    @property
    def has_stopped_at_fault(self) -> bool:
        """Whether that is also what ended the script."""
        return False

    def run(self, arguments: list[str]) -> None:
        with following_rules(self._request.rules) as self._remarks, ExitStack() as stack:
            self._hook(stack)
            stack.enter_context(self.finder.searching())
            self._is_running = True
            try:
                run_as_main(self._request.script, arguments, self._request.is_module, until=stack)
            except StopScript:
                pass
            except SystemExit as leaving:
                if leaving.code:
                    self.failure = leaving
            except BaseException as error:
                self.failure = error
            self._is_running = False
            self._conclude()
            if self._put_off:
                self._examine_and_write()
        if self.failure:
            _print_as_python_would(self.failure)

    def _hook(self, stack: ExitStack) -> None:
        """Install the subclass's own hooks. They come before the finder's, which must be the outermost."""

    def _conclude(self) -> None:
        """Deliver what is left to deliver, now that the script has ended."""
        raise NotImplementedError

    def _title(self, when: str = "") -> str:
        return f"{os.path.basename(self._request.script)}, {when}step {self.step:,}"

    def _deliver(self, note: str = "") -> None:
        """Hand `capture` to the outlet, with a note on how it came about."""
        assert self.capture
        recording = self.capture._captured.recording
        self._notes = [note]
        if recording.world_size == 1 and {"RANK", "WORLD_SIZE"} <= os.environ.keys():  # It had no group yet.
            recording.rank = int(os.environ["RANK"])
            recording.world_size = int(os.environ["WORLD_SIZE"])
        self._examine_and_write()

    def _examine_and_write(self) -> None:
        """Have the outlet save the capture, examine it and write its report.

        Where running the step again would harm the script, that is put off, and `run` calls this once more at the end.
        """
        assert self.capture
        with self.finder.paused():
            # The handlers of signals run when the pause ends, and what they raise is the script's own.
            with pause(others_wait=self._is_running), self._apart_from_script():
                self._add_notes()
                self._outlet.save(self.capture)
                if self._request.replay and not self._is_cancelled:
                    self._try_to_examine(self.capture)
            must_return_to_script = self._is_cancelled and self._is_running
            if self.own_failure is None and not must_return_to_script:
                with self._apart_from_script(), torch.inference_mode(False):
                    self._add_notes()
                    self._outlet.write(self.capture)

    @property
    def _is_cancelled(self) -> bool:
        """Whether the examination was ended for good, and not merely put off."""
        return self._put_off is not None and self._put_off.for_good

    def _try_to_examine(self, capture: Capture) -> None:
        run = capture._captured
        rewind = self._rewind()
        if self._put_off:  # This is the second attempt, and the first has left its excuse in the diagnosis.
            run.recording.diagnosis = None
            self._put_off = None
        try:
            if self._is_running and rewind and (harm := rewind.harm_to_loop()):
                raise PutOff(harm)
            self._prepare(run)
            self._outlet.examine(capture)
        except PutOff as delay:
            self._put_off = delay
            if delay.for_good:
                when = "The diagnosis was ended early"
            else:
                when = "The diagnosis waits until the script has ended"
                if rewind:
                    rewind.copy_weights()
            run.recording.diagnosis = run.recording.diagnosis or Diagnosis()
            run.recording.diagnosis.incomplete.append(f"{when}, as {delay}.")
            self._outlet.say(f"{when.lower()}, as {delay}.")

    def _rewind(self) -> Rewind | None:
        """What the step runs again from."""
        raise NotImplementedError

    def _prepare(self, run: Captured) -> None:
        """Make the step ready to be examined."""

    def _add_notes(self) -> None:
        assert self.capture
        recording = self.capture._captured.recording
        said = ("", *recording.notes, *recording.stages["eager"].notes)
        recording.notes += [sentence for sentence in (*self._notes, *self._remarks()) if sentence not in said]

    @contextmanager
    def _apart_from_script(self) -> Iterator[None]:
        """Keep a failure of ours in `own_failure`. It must not surface in the script, as if it were the script's."""
        try:
            yield
        except Exception as own:
            self.own_failure = own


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
