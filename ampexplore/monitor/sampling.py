"""Says which healthy steps to observe, and keeps what they show: the headroom, and faults that leave results finite."""

from __future__ import annotations

from collections import deque

from ..analysis import checks, headroom
from ..model.finding import Finding
from ..model.recording import Recording
from ..model.trend import Sample, Trend

_EARLY_STEPS, INTERVAL = (1, 4, 8, 16, 32, 50), 100
_MOST_LOSSES, _MOST_SAMPLED_STEPS, _MOST_MODULES = 500, 40, 12
# These rest on a measurement, and need no comparison with float32 to be sure.
_MEASURED = ("update-rounds-away", "spoilt-before-training")


class Sampler:
    """With `every`, it picks each so manyth step and keeps all samples. Otherwise it keeps few, over the whole run.

    `keeps_least`: only each module's least headroom, as for a server, which runs for ever and follows no trend.
    """

    def __init__(self, every: int | None = None, keeps_least: bool = False) -> None:
        self.samples: list[Sample] = []
        self.met_compiled_code = False
        self._every, self._keeps_least = every, keeps_least
        self._losses: deque[tuple[int, float]] = deque(maxlen=_MOST_LOSSES)
        self._asked = self._picked = 0
        self._kept_interval = INTERVAL

    def picks(self, count: int) -> bool:
        """Whether to observe the step that is so manyth, from 1 on. It says so once."""
        if count == self._asked or (self.met_compiled_code and not self._every):
            return False
        self._asked = count
        if is_due := self.is_due(count):
            self._picked = count
        return is_due

    def is_due(self, count: int) -> bool:
        return (count - 1) % self._every == 0 if self._every else count in _EARLY_STEPS or count % INTERVAL == 0

    def was_picked(self, count: int) -> bool:
        return count == self._picked and not self.met_compiled_code

    def add(self, recording: Recording, step: int) -> None:
        found = headroom.sample(recording.stages["eager"], step)
        if self._keeps_least:
            tightest_last = sorted([*self.samples, *found], key=lambda sample: -sample.headroom)
            self.samples = sorted({sample.module: sample for sample in tightest_last}.values())
        elif self._every:
            self.samples += found
        elif step in _EARLY_STEPS[1:] or step % self._kept_interval == 0:  # The first step may still set things up.
            self.samples += sorted(found, key=lambda sample: sample.headroom)[:_MOST_MODULES]
            if len({sample.step for sample in self.samples}) > _MOST_SAMPLED_STEPS:
                self._kept_interval *= 2
                self.samples = [sample for sample in self.samples if sample.step % self._kept_interval == 0]

    def note_loss(self, step: int, loss: float) -> None:
        """Those of a step's micro-batches add up."""
        if self._losses and self._losses[-1][0] == step:
            loss += self._losses.pop()[1]
        self._losses.append((step, loss))

    def trend(self, step: int) -> Trend:
        return Trend(list(self._losses), [sample for sample in self.samples if sample.step < step], step)


def hides_an_overflow(recording: Recording) -> bool:
    """Whether an op has made a wrong finite number of an overflow.

    Only warnings count, because the check gives an overflow that reaches a result, and so is not hidden, as an error.
    """
    if not recording.evidence.specials:
        return False
    return any(found.check == "overflow" and found.severity == "warning" for found in checks.findings(recording))


def shows_origin(recording: Recording, but_for_overflows: bool = False) -> bool:
    """Whether an inf or NaN is born in it, and does harm. An overflow may be of a loss scale's making."""
    elsewhere = ["nonfinite-input", "nonfinite-from-other-rank"] + ["overflow"] * but_for_overflows
    born = (found for found in checks.findings(recording) if found.check in checks.nonfinite.CHECKS)
    return any(found.severity != "note" and found.check not in elsewhere for found in born)


def starts_spoilt(recording: Recording) -> bool:
    """Whether its gravest finding is an inf or NaN that was made before it began."""
    return any(found.check == "nonfinite-input" for found in checks.findings(recording)[:1])


def lasting_flaw(recording: Recording) -> Finding | None:
    """A fault that spoils every step a little, and never makes one non-finite."""
    alarms = (found for found in checks.findings(recording) if found.severity != "note")
    return next((found for found in alarms if found.check in _MEASURED), None)
