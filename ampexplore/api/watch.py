"""`watch`: stays on for a whole run, and captures the first step that goes non-finite."""

from __future__ import annotations

import textwrap
import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from ..analysis import checks
from ..model.trend import Sample
from ..monitor.guard_steps import GuardSteps
from ..monitor.monitor import Monitor
from ..monitor.sampling import Sampler
from ..monitor.step import Fault, Symptom
from ..runtime.internals import frames
from ..runtime.program import request
from ..runtime.program.program import Program
from ..view import watching
from ..view.findings import finding_lines
from ..view.headroom import Plot, plot
from .capture import Capture
from .captured import Captured

if TYPE_CHECKING:
    import pandas as pd


def watch(
    fn: Callable[..., Any],
    *,
    optimizer: torch.optim.Optimizer | None = None,
    scaler: torch.amp.GradScaler | None = None,
    headroom_every: int | None = None,
    inference: bool = False,
    spike: float | None = None,
) -> Guard:
    """Wrap the module or function that computes the loss. The training loop calls the result in its place.

    When a loss, a gradient or an updated weight first goes non-finite, that step runs again with the same weights,
    batch and random state, a RuntimeWarning names the cause, and `capture` holds it. Training is not changed.

    Args:
        fn: returns a scalar loss, or something that holds one. It may be compiled. It must not call backward.
        optimizer: has a bad gradient reported before its step, and its parameters checked after it.
        scaler: the loop's GradScaler, so that the overflows by which it finds its scale raise no alarm.
        headroom_every: at every so many steps, note how near each module is to overflow.
        inference: each call is a step, which needs no gradients and no loss, and goes wrong if an output has NaN or
            +inf. `headroom()` has each module's least over all calls, or over those that `headroom_every` picks.
        spike: also capture a step whose loss or gradient norm is this many times its recent median.
    """
    if isinstance(fn, type) or not callable(fn):
        raise TypeError(f"fn must be a module or a function, not {fn.__name__ if isinstance(fn, type) else type(fn)}.")
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise TypeError(f"optimizer= must be one torch optimizer, not {type(optimizer).__name__}.")
    if scaler is not None and not hasattr(scaler, "get_scale"):
        raise TypeError(f"scaler= must be a GradScaler, not {type(scaler).__name__}.")
    if headroom_every is not None and (type(headroom_every) is not int or headroom_every < 1):
        raise ValueError(f"headroom_every= must be a whole number of steps, 1 or more, not {headroom_every!r}.")
    if not isinstance(inference, bool):
        raise TypeError(f"inference= must be True or False, not {inference!r}.")
    if spike is not None and (isinstance(spike, bool) or not isinstance(spike, (int, float)) or not spike > 1):
        raise ValueError(f"spike= is how many times its median a loss may be, so more than 1, not {spike!r}.")
    if inference and (spike or optimizer is not None or scaler is not None):
        raise ValueError("With inference=True there is no loss, so spike=, optimizer= and scaler= do not apply.")
    headroom_every = headroom_every or (1 if inference else None)
    return Guard(fn, optimizer, scaler, headroom_every, inference, spike)


class Guard:
    """Call it as you would the code that it wraps. A step is one such call with gradients on; the first is 0."""

    def __init__(
        self, fn: Any, optimizer: Any, scaler: Any, headroom_every: int | None, inference: bool, spike: float | None
    ) -> None:
        self._title = request.title_of(request.plain_callable(fn))
        self._wants_headroom = headroom_every is not None
        sampler = Sampler(headroom_every, keeps_least=inference)
        report = partial(_report, self._title, has_scaler=scaler is not None)
        self._monitor: Monitor[Captured] = Monitor(_replayed, report, sampler, spike, counts_updates=False)
        self._steps = GuardSteps(fn, self._monitor, optimizer, scaler, inference)
        self._capture: Capture | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        step = self._steps.before(args, kwargs)
        if step is None:
            return self._steps.fn(*args, **kwargs)
        try:
            output = self._steps.fn(*args, **kwargs)
        finally:
            self._steps.end_forward()
        self._steps.after(step, output)
        return output

    @property
    def capture(self) -> Capture | None:
        """The first step that went wrong, with the weights of that moment, or None."""
        if self._fault() and self._monitor.has_put_off:
            self._monitor.finish()
        fault = self._fault()
        if fault and fault.run and (self._capture is None or self._capture._captured is not fault.run):
            self._capture = Capture(fault.run)
        return self._capture

    @property
    def step(self) -> int | None:
        """The number of that step, or None. It is known even where there is no capture."""
        fault = self._fault()
        return fault.step if fault else None

    def _fault(self) -> Fault[Captured] | None:
        """What came from another rank is for that rank's guard to tell."""
        self._monitor.settle()
        fault = self._monitor.fault
        return fault if fault and fault.symptom is not Symptom.RECEIVED else None

    def headroom(self) -> pd.DataFrame:
        """One row per sampled step and module: `max_abs`, and `headroom_bits`, the doublings left before overflow."""
        import pandas as pd

        from ..view.noted_table import noted

        if not self._wants_headroom:
            raise RuntimeError("No headroom was sampled. Ask for it with ax.watch(..., headroom_every=100).")
        table = pd.DataFrame(self._monitor.sampler.samples, columns=list(Sample._fields))
        bits = table.pop("headroom")
        notes = [self._why_empty()] if table.empty else []
        return noted(table.assign(headroom_ratio=2.0**bits, headroom_bits=bits), notes)

    def _why_empty(self) -> str:
        if self._monitor.sampler.met_compiled_code:
            return "The code is compiled. To see its values would change them, so headroom is sampled only outside it."
        if self._steps.count:
            return "No sampled step had a float16 or bfloat16 value."
        if calls := self._steps.calls_without_gradients:
            return f"All {calls:,} calls ran without gradients, so none was a step. Pass inference=True to watch them."
        return "The guard has not been called yet."

    def plot(self) -> Plot:
        """Headroom over the steps, one line a module."""
        if self.headroom().empty:
            raise RuntimeError(f"There is nothing to plot. {self._why_empty()}")
        return plot(self._monitor.sampler.samples, self.step)

    def __repr__(self) -> str:
        if fault := self._fault():
            what = {Symptom.SPIKE: "had a spike", Symptom.HIDDEN: "hid an overflow"}.get(
                fault.symptom, "went non-finite"
            )
            return f"{self._title} {what} at step {fault.step:,}."
        if received := self._monitor.fault:
            return f"Watching {self._title} ended at step {received.step:,}: {received.words}."
        count = self._steps.count
        overflows = self._monitor.overflows
        if overflows.in_doubt:
            return f"Watching {self._title}: incomplete. {watching.in_doubt(overflows.in_doubt)}"
        why = "" if count or not self._steps.calls_without_gradients else f" {self._why_empty()}"
        return f"Watching {self._title}: no fault in {count:,} steps.{why}"


def _replayed(program: Program) -> Captured:
    return Captured.of(program, "")


def _report(title: str, fault: Fault[Captured], has_scaler: bool) -> None:
    if fault.symptom is Symptom.RECEIVED:
        return
    if fault.observed:
        fault.run = Captured(fault.observed, "it is a recording of a real step", was_to_replay=True)
    lines = [fault.doubt]
    if fault.run:
        recording = fault.run.recording
        notes = [*fault.notes, *_doubts(fault, has_scaler)]
        recording.title = f"{title} at step {fault.step:,}"
        recording.notes += notes
        causes = [finding for finding in checks.findings(recording)[:1] if finding.severity != "note"]
        lines = [*(line for cause in causes for line in finding_lines(recording, cause)), *notes]
        uses = "read its findings, or call its save()" if fault.observed else "call its diagnose(), repair() or save()"
        lines.append(f"The guard's `capture` holds that step: {uses}.")
    message = f"ampexplore: {fault.words} at step {fault.step:,}.\n" + textwrap.indent("\n".join(lines), "  ")
    warnings.warn_explicit(message, RuntimeWarning, *(frames.caller_site() or (__file__, 1)))


def _doubts(fault: Fault[Captured], has_scaler: bool) -> list[str]:
    assert fault.run
    recording = fault.run.recording
    if not fault.is_explained:
        compiled = " The replay is uncompiled, with other dropout masks: try diagnose(compiled=True)."
        return [
            "The replay of this step stayed finite. The cause may lie outside the watched code, or in state or "
            "kernels that do not repeat." + (compiled if recording.uses_compile else "")
        ]
    if not has_scaler and fault.symptom is Symptom.GRADIENT and (scale := recording.settings.loss_scale) >= 2:
        return [f"The loss was scaled by {scale:g}. If a GradScaler did that, give it to watch as scaler=."]
    return []
