"""`watch`: stays on for a whole run, and captures the first step that goes non-finite."""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ..analysis import checks
from ..model.trend import Sample
from ..monitor.suspects import Suspect, went_bad
from ..monitor.watcher import Watcher, warn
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

    When a loss or a gradient first goes non-finite, that step runs again with the same weights, batch
    and random state, a RuntimeWarning names the cause, and `capture` holds it. Training is not changed.

    Args:
        fn: returns a scalar loss, or something that holds one. It may be compiled. It must not call backward.
        optimizer: adds its parameters to those watched, and has a bad gradient reported before its step.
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
    return Guard(Watcher(fn, optimizer, scaler, headroom_every, Captured.of, _report, inference, spike))


class Guard:
    """Call it as you would the code that it wraps. A step is one such call with gradients on; the first is 0."""

    def __init__(self, watcher: Watcher[Captured]) -> None:
        self._watcher = watcher
        self._capture: Capture | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        snapshot = self._watcher.before(args, kwargs)
        output = self._watcher.fn(*args, **kwargs)
        if snapshot:
            self._watcher.after(snapshot, output)
        return output

    @property
    def capture(self) -> Capture | None:
        """The first step that went non-finite, with the weights of that moment, or None."""
        if self.step is not None and self._watcher.run and not self._capture:
            self._capture = Capture(self._watcher.run)
        return self._capture

    @property
    def step(self) -> int | None:
        """The number of that step, or None. It is known even for a sharded model, which has no capture."""
        self._watcher.settle()
        return self._watcher.bad_step

    def headroom(self) -> pd.DataFrame:
        """One row per sampled step and module: `max_abs`, and `headroom_bits`, the doublings left before overflow."""
        import pandas as pd

        from ..view.accuracy import NotedTable

        if self._watcher.headroom_every is None:
            raise RuntimeError("No headroom was sampled. Ask for it with ax.watch(..., headroom_every=100).")
        table = pd.DataFrame(self._watcher.samples, columns=list(Sample._fields))
        noted = NotedTable(table.assign(headroom_ratio=2.0**table.headroom, headroom_bits=table.headroom))
        noted.attrs["notes"] = [self._why_empty()] if table.empty else []
        return noted

    def _why_empty(self) -> str:
        if self._watcher.steps:
            return "No sampled step had a float16 or bfloat16 value."
        if calls := self._watcher.calls_without_gradients:
            return f"All {calls:,} calls ran without gradients, so none was a step. Pass inference=True to watch them."
        return "The guard has not been called yet."

    def plot(self) -> Plot:
        """Headroom over the steps, one line a module."""
        if self.headroom().empty:
            raise RuntimeError(f"There is nothing to plot. {self._why_empty()}")
        return plot(self._watcher.samples, self.step)

    def __repr__(self) -> str:
        if (step := self.step) is None:
            why = "" if self._watcher.steps or not self._watcher.calls_without_gradients else f" {self._why_empty()}"
            return f"Watching {self._watcher.title}: no fault in {self._watcher.steps:,} steps.{why}"
        what = "had a spike" if self._watcher.has_spiked else "went non-finite"
        return f"{self._watcher.title} {what} at step {step:,}."


def _report(suspect: Suspect, verdict: Captured | str) -> None:
    culprit = {"loss": "the loss", "output": "an output"}.get(suspect.what, "a gradient")
    if isinstance(verdict, str):
        lines = [f"The step cannot be replayed. {verdict}"]
    else:
        recording, notes = verdict.recording, _doubts(suspect, verdict)
        recording.notes += notes
        causes = [finding for finding in checks.findings(recording)[:1] if finding.severity != "note"]
        lines = [*(line for cause in causes for line in finding_lines(recording, cause)), *notes]
        lines.append("The guard's `capture` holds that step: call its diagnose(), repair() or save().")
    warn(
        f"{suspect.spike or f'{culprit} is inf or NaN'} at step {suspect.step:,}.\n"
        + textwrap.indent("\n".join(lines), "  ")
    )


def _doubts(suspect: Suspect, run: Captured) -> list[str]:
    if suspect.spike:
        return []
    if not went_bad(run):
        compiled = " The replay is uncompiled, with other dropout masks: try diagnose(compiled=True)."
        return [
            "The replay of this step stayed finite. The cause may lie outside the watched code, or in state or "
            "kernels that do not repeat." + (compiled if run.recording.uses_compile else "")
        ]
    if suspect.scale is None and suspect.what == "gradient" and suspect.seed >= 2:
        return [f"The loss was scaled by {suspect.seed:g}. If a GradScaler did that, give it to watch as scaler=."]
    return []
