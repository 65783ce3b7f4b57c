"""The engine of `run --watch`: tapes every step of a script, and replays the first that goes wrong."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, Generic

import torch

from ..analysis import headroom
from ..model.graph import GRADIENT_STORE
from ..model.recording import Settings
from ..model.trend import Sample, Trend
from ..rerun.loss_scale import with_scale
from ..runtime.internals import frames, ranks
from ..runtime.internals.dispatcher import unobserved
from ..runtime.memory.room import shortage_in
from ..runtime.program.names import Names
from ..runtime.program.program import Program
from ..runtime.program.snapshot import BufferCopies
from .block import variables_here
from .finite_checks import Spikes, all_finite, gradient_norm, has_nan_or_overflow
from .playback import program_of
from .rewind import Rewind
from .settings import settings_for
from .suspects import R
from .tape import Tape
from .taper import Taper

_MOST_LOSSES, _MOST_SAMPLED_STEPS, _MOST_MODULES = 500, 40, 12
_FIRST_INTERVAL = 50  # A sample of headroom costs about one step.
_EARLY_STEPS = (4, 8, 16, 32)  # So that an early fault has a trend too. The steps before may still set things up.


class Sentry(Generic[R]):
    """`capture` runs a program. `report` is given what went wrong, with its run or why it has none.

    `rules` are those that were asked for. The device is looked for only once the script has begun a step.
    A step is judged before its optimizer has written anything, so no weight is copied.
    """

    def __init__(
        self,
        taper: Taper,
        rules: str | None,
        spike: float | None,
        capture: Callable[[Program], R],
        report: Callable[[str, R | str], None],
    ) -> None:
        self._taper, self._rules, self._capture, self._report = taper, rules, capture, report
        self._spikes = Spikes(spike)
        self._buffers: dict[int, BufferCopies] = {}
        self._losses: deque[tuple[int, float]] = deque(maxlen=_MOST_LOSSES)
        self._samples: dict[int, list[Sample]] = {}
        self._interval = _FIRST_INTERVAL
        self._judged = self.step = 0
        self._saw_nonfinite = False
        self._tape: Tape | None = None
        self.is_done = False

    @cached_property
    def _settings(self) -> Settings:
        return settings_for(self._rules)

    def begin(self, step: int) -> None:
        device = self._settings.device
        self.step, self._judged, self._saw_nonfinite = step, 0, False
        if self._tape:
            self._tape.discard()
        self._tape = Tape(device, False, Rewind(device, False, self._buffers))
        self._taper.begin(self._tape)

    def trend(self) -> Trend:
        samples = [sample for samples in self._samples.values() for sample in samples]
        return Trend(list(self._losses), samples, self.step)

    def note_output(self, output: Any) -> None:
        """Of a model that serves. `generate` returns only tokens, so the calls within it count too."""
        self._saw_nonfinite = self._saw_nonfinite or has_nan_or_overflow(output)

    def judge_serving(self) -> None:
        if (tape := self._taper.tape) and not self.is_done:
            with self._taper.away():
                self._examine(tape, "an output is inf or NaN") if self._saw_nonfinite else self._sample(tape)

    def judge_training(self, scale: float = 1.0) -> None:
        """Once for each backward pass or run of them. `scale` is what the gradients are still multiplied by."""
        tape = self._taper.tape
        if tape is None or self.is_done or len(tape.losses) == self._judged:
            return
        with self._taper.away():
            with unobserved():
                loss = sum(float(ranks.local(loss).float().sum()) for _, loss in tape.losses[self._judged :])
                gradients = [weight.grad for weight in tape.rewind.weights() if weight.grad is not None]
                self._judged = len(tape.losses)
                self._losses.append((self.step, loss))
                if not math.isfinite(loss):
                    fault = "the loss is inf or NaN"
                elif not all_finite(gradients):
                    fault = "a gradient is inf or NaN"
                else:
                    fault = self._spikes.judge(loss, lambda: gradient_norm(gradients) / scale)
                gradients.clear()  # This frame may outlive the step, in the traceback of a replay.
            if tape.rewind.is_sharded():
                self._judge_together(tape, fault)
            elif fault:
                self._examine(tape, fault)
            else:
                self._sample(tape)

    def judge_failure(self) -> None:
        """The script has raised within a step."""
        if (tape := self._taper.tape) and not self.is_done and not tape.rewind.is_sharded():
            with self._taper.away():
                self._examine(tape, "the script raises", has_raised=True)

    def _judge_together(self, tape: Tape, fault: str) -> None:
        """All ranks gather the weights. After that, each works alone."""
        if ranks.on_any_rank(bool(fault)):
            try:
                tape.rewind.gather()
            except RuntimeError as refusal:
                tape.problem = str(refusal)
            if fault:
                self._examine(tape, fault)
            self.is_done = ranks.on_any_rank(self.is_done)

    def _examine(self, tape: Tape, fault: str, has_raised: bool = False) -> None:
        scalers = [thing for thing in tape.rewind.objects() if hasattr(thing, "get_scale") and thing.is_enabled()]
        try:
            if tape.problem:
                raise RuntimeError(tape.problem)
            may_be_probe = fault.startswith("a gradient") and bool(scalers)
            run = self._replay(tape, unscaled=may_be_probe, with_update=has_raised and not tape.losses)
        except Exception as error:  # Whatever goes wrong here, it must not end the training.
            if not (fault.startswith("a gradient") and scalers):
                self._conclude(fault, f"The step cannot run again: {error}.")
            return
        if has_raised:
            if run.exception:
                self._conclude(fault, run)
        elif "inf or NaN" not in fault:
            self._conclude(fault, run if has_losses_of(tape, run) else "Run again, the step gives another loss.")
        elif _went_bad(run):
            run.recording.notes += ["The scaler's scale is left out, as the step fails without it too."] * may_be_probe
            self._conclude(fault, run)
        elif fault.startswith("a gradient") and ranks.has_peers():
            self.is_done = not scalers  # It came from another rank, and is about to spoil this one's weights.
        elif not may_be_probe:
            self._conclude(fault, "Run again, the step stays finite. The cause may be in compiled or outside code.")

    def _conclude(self, fault: str, verdict: R | str) -> None:
        self.is_done = True
        self._report(fault, verdict)

    def _replay(self, tape: Tape, unscaled: bool = False, with_update: bool = False) -> R:
        names = Names(None, (), {})
        names.reachable += [pair for pair in variables_here() if isinstance(pair[1], torch.nn.Module)]
        settings = replace(self._settings, mode="train" if tape.losses else "no_grad")
        program = program_of(tape, names, settings, frames.caller_site(), with_update)
        run = self._capture(with_scale(program, 1.0) if unscaled else program)
        if shortage := shortage_in(run.exception):
            raise RuntimeError(f"there is not enough memory, since {shortage}")
        return run

    def _sample(self, tape: Tape) -> None:
        """Ever more rarely, so that the samples span the whole run and stay few."""
        is_early = self.step in _EARLY_STEPS
        if (self.step % self._interval and not is_early) or self.step in self._samples or tape.problem:
            return
        try:
            stage = self._replay(tape).recording.stages["eager"]
        except Exception:
            return
        tightest = sorted(headroom.sample(stage, self.step), key=lambda sample: sample.headroom)
        self._samples[self.step] = tightest[:_MOST_MODULES]
        if len(self._samples) > _MOST_SAMPLED_STEPS:
            self._interval *= 2
            self._samples = {step: found for step, found in self._samples.items() if step % self._interval == 0}


def _went_bad(run: Any) -> bool:
    """Where there is no loss, by any result of forward, since tokens hide the logits that they were chosen from."""
    nodes, losses = run.recording.stages["eager"].nodes, losses_in(run.output)
    judged = [node for node in nodes if node.call.name == GRADIENT_STORE] if losses else []
    is_spoilt = not losses and any(kind != "-inf" for kind in run.recording.evidence.specials.values())
    return bool(
        run.exception or is_spoilt or not all_finite(losses) or any(v.nonfinite for n in judged for v in n.outputs)
    )


def losses_in(results: Any) -> list[torch.Tensor]:
    return [tensor for name, tensor in (results or {}).items() if name.startswith("loss")]


def has_losses_of(tape: Tape, run: Any) -> bool:
    """Compiled code rounds in other places, and runs uncompiled in a replay."""
    again, tolerance = losses_in(run.output), 0.25 if run.recording.uses_compile else 0.01
    pairs = zip((loss for _, loss in tape.losses), again, strict=False)
    return len(again) == len(tape.losses) and all(
        torch.allclose(one.float(), two.float(), tolerance, 0, equal_nan=True) for one, two in pairs
    )
