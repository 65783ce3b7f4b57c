"""The job that records the step which `--step` names."""

from __future__ import annotations

import signal
import threading
from contextlib import ExitStack
from typing import Any

from ...analysis.words import count
from ...monitor import block
from ...monitor.rewind import Rewind
from ...monitor.step_finder import MOST_MODULE_CALLS, StepFinder
from ...monitor.step_listener import Listener
from ...monitor.tail import Tail
from ...monitor.whole_calls import Served
from ...runtime.program.interrupts import handled_signals, signals_held
from ..capture import Capture
from ..captured import Captured
from ..record import attach_replay, new_block, recorded
from .job import Job, Outlet, ScriptOptions, StopScript

_TERMINATED = 128 + signal.SIGTERM


class ScriptRun(Job, Listener):
    """Records the chosen step. Without `inference`, a call with no gradients counts only if no training follows.

    The finder calls `start`, `before_update`, `start_tail` and `stop` as a training step goes by, and `serve` for a
    call without gradients.
    """

    def __init__(self, request: ScriptOptions, outlet: Outlet) -> None:
        super().__init__(request, outlet)
        self.finder = StepFinder(request.step, self, request.inference)
        self._recording = ExitStack()
        self._kept: block.Replay | None = None
        self._provisional: Capture | None = None  # A call without gradients, in case no training follows.
        self._is_open = False

    def start(self, when: str = "") -> None:
        request = self._request
        self._provisional = None
        run, self._kept = new_block(request.rules, request.replay and not when)
        if self._kept:
            self._kept.may_gather = self.has_launcher
        self._recording.enter_context(recorded(run, self._kept))
        self.capture = Capture(run)
        self.step = request.step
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
            raise StopScript

    def serve(self, call: Served) -> Any:
        self.start()
        try:
            result = self._kept.taper.served(call) if self._kept else call.run()
        except Exception as error:
            self._end_serving(error)
            raise
        self._end_serving(None)
        if self._request.inference and self._request.stop:
            raise StopScript
        return result

    def _end_serving(self, error: Exception | None) -> None:
        if self._request.inference:
            self.finder.give_up()
            self._close(error, "")
        else:
            self._end_recording(error)
            self._drop_handler()
            self._provisional = self.capture
            self.capture = None

    def _conclude(self) -> None:
        failure = self.failure
        served = None if self.finder.counted else self._provisional
        is_updated = self.finder.is_updated
        self.finder.give_up()
        afterwards = f"The script failed after this step, with {type(failure).__name__}: {failure}"
        if self._is_open and is_updated:
            self._close(None, afterwards if failure else "")
        elif self._is_open:
            self._close(failure, "" if failure else "The script ended before any optimizer finished this step.")
        elif served and served.exception is failure:
            self.capture = served
            self._deliver("The script did not train, so its steps are its calls of a model without gradients.")
        elif failure and self.capture is None:
            self._record_early_failure(failure)
        elif failure and self.capture and self.capture.exception is not failure:
            self._deliver(afterwards)

    def _record_early_failure(self, failure: BaseException) -> None:
        """Deliver an empty step that holds the error, so that a script which fails early has a report too."""
        counted = self.finder.counted
        note = f"The script failed after {count(counted, 'step')}, before step {self._request.step:,}."
        if counted + 1 < self._request.step:
            note += f" Record that one with --step {counted + 1}."
        self.start("before ")
        self._close(failure, note)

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
        """End the recording, and deliver it."""
        try:
            self._end_recording(error)
            if self.own_failure is None:
                self._deliver(note)
        finally:
            self._drop_handler()

    def _end_recording(self, error: BaseException | None) -> None:
        self._is_open = False
        with signals_held(handled_signals()), self._apart_from_script():
            if error:
                self._recording.__exit__(type(error), error, error.__traceback__)
            else:
                self._recording.close()

    def _drop_handler(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._on_terminate:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
