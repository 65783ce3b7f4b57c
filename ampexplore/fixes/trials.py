"""Runs the code while an edit is in place, and decides whether the edit has mended a finding."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ..analysis import checks, verdict
from ..analysis.checks import compiler, rounding
from ..analysis.checks.facts import Candidate, Facts, in_place
from ..diagnose.compiled_code import compare_compiled
from ..diagnose.examination import Examination
from ..diagnose.reruns import Reruns
from ..diagnose.results import ending_of
from ..model.finding import Diagnosis, Trial
from ..model.recording import Recording
from ..model.thresholds import THRESHOLDS
from ..recorder import stages
from ..rerun.rerun import Rerun
from ..rerun.widening import AllInFloat32
from ..runtime.program.program import Program
from ..runtime.stats.ranges import has_plain_values
from .margin import Outcome
from .source import Proposal


class Passed(NamedTuple):
    """How the edited code ran against float32, its recording, and the errors and warnings that are left."""

    trial: Trial
    facts: Facts
    alarms: list[Candidate]

    @property
    def excess(self) -> float:
        """The worst error, as a multiple of what a patch should leave, and at least 1.

        An ill-conditioned result has a wide allowance, but another edit may still bring it within the tolerance.
        """
        told = [found for found in self.trial.deviations if not found.is_noise]
        excesses = [found.excess for found in told]
        excesses += [found.error / found.tolerance for found in told if found.kind == "output"]
        return max([1.0, *excesses])


@dataclass(slots=True)
class PatchTrials:
    """For the patches of `found`, which is among the `candidates` of the unedited code."""

    examination: Examination
    facts: Facts
    candidates: list[Candidate]
    found: Candidate

    def passed(self, edits: Sequence[Proposal], rival: Trial | None = None) -> Passed | None:
        """Edits pass if the code then agrees with float32, and a new recording lacks the finding and has no new one.

        They must do about as well as a `rival`.
        """
        # A new judge, since another edit tips other close decisions.
        reruns = self.examination.reruns.beside(self.examination.reruns.reference)
        converts_only = all(edit.converts_only for edit in edits)
        reorders = edits[-1].reorders
        if reorders and len(edits) > 1:
            return None
        run = reruns.run(f"trying a patch for {self.found.check}")
        if run.exception:
            return None
        reruns = self._with_fit_reference(reruns, converts_only, reorders)
        reference = reruns.reference
        if reference.exception or not (reference.outputs or reference.gradients):
            return None
        if run.outputs.keys() != reference.outputs.keys() or run.gradients.keys() != reference.gradients.keys():
            return None
        trial = self._trial(reruns, run)
        if not self._mends(trial) or (rival and not self._matches(trial, rival)):
            return None
        if not (converts_only or reorders):  # Another formula or constant must hold in float32 too.
            wide = self._in_float32(reruns.program)
            if not self._holds(Trial(), reruns.judge.glance(wide)):
                return None
        reruns.announce("checking the patched code")
        program, again = self.recorded()
        again.diagnosis = Diagnosis(trial, ending_of(reference))
        if self.found.check in compiler.CHECKS:
            compare_compiled(program, again, run, again.diagnosis, reruns.announce)
        after, candidates = Facts(again), checks.candidates(again)
        if self._keeps_writes(after, reorders) and self._is_gone(candidates):
            return Passed(trial, after, alarms_among(candidates))
        return None

    def _with_fit_reference(self, reruns: Reruns, converts_only: bool, reorders: bool) -> Reruns:
        """Edited code is judged against the unedited code in float32, unless that is no fit reference for it."""
        unedited = reruns.reference
        if reorders or (converts_only and unedited.exception):
            return reruns.beside(self._in_float32(reruns.program))
        if not converts_only and not unedited.exception and not ending_of(unedited).sound:
            return reruns.beside(_completed(unedited, self._in_float32(reruns.program)))
        return reruns

    def on_other_inputs(self, program: Program) -> Outcome:
        """Judge the edited code on other inputs. It has agreed with the unedited code, so it is its own reference."""
        run = self.examination.reruns.run("trying the patch on other inputs", program=program)
        reference = self._in_float32(program)
        if not ending_of(reference).sound:
            return "holds" if ending_of(run).sound else "fails in float32 too"
        trial = self._trial(self.examination.reruns.beside(reference, program), run)
        return "holds" if self._holds(Trial(), trial) else "fails"

    def recorded(self) -> tuple[Program, Recording]:
        again = Recording("", self.facts.settings, "", uses_compile=self.facts.recording.uses_compile)
        return stages.add_eager(self.examination.program.variant(), again)[0], again

    def _in_float32(self, program: Program) -> Rerun:
        reruns = self.examination.reruns
        return reruns.run("running the patch in float32", reruns.plan(default=AllInFloat32()), program)

    def _trial(self, reruns: Reruns, run: Rerun) -> Trial:
        trial = reruns.trial("trying the patch", run=run)
        others = (other for other in alarms_among(self.candidates) if other is not self.found)
        if any(other.check == "update-rounds-away" for other in others):
            # That has a finding of its own, and no edit of this line mends it.
            trial.deviations = [found for found in trial.deviations if found.kind != "change" or found.mismatch]
        return trial

    def _mends(self, trial: Trial) -> bool:
        """Whether the results are fit for use. If the finding rests on an error, most of that must be gone."""
        mixed = self.examination.diagnosis.mixed or Trial()
        if mixed.sound and not trial.finite_gradients:  # A loss scale does not excuse an overflow that the edit brings.
            return False
        before = self.facts.without_excused_overflow(mixed)
        rests_on_error = self.found.check in rounding.CHECKS and before.worst is not None
        if rests_on_error and not verdict.helps(before, self.facts.without_excused_overflow(trial)):
            return False
        return self._holds(before, trial)

    def _holds(self, before: Trial, after: Trial) -> bool:
        return verdict.holds(before, self.facts.without_excused_overflow(after))

    def _matches(self, trial: Trial, rival: Trial) -> bool:
        harmless = THRESHOLDS[self.facts.format].harmless
        pairs = (trial.output_error, rival.output_error), (trial.grad_error, rival.grad_error)
        if trial.off and not rival.off:
            return False
        return trial.dtypes == rival.dtypes and all((a or 0) <= max(2 * (b or 0), harmless) for a, b in pairs)

    def _keeps_writes(self, after: Facts, reorders: bool) -> bool:
        """Whether the same stored tensors are written. A conversion makes a copy, which may take a write unseen."""
        was, now = _written(self.facts), _written(after)
        was_cut_short = self.facts.failure or any(step.skipped for step in self.facts.recording.scaler_steps)
        return was <= now if was_cut_short or reorders else was == now

    def _is_gone(self, after: list[Candidate]) -> bool:
        """Whether the edited code has fewer findings of this check, and no error or warning that is new."""
        check = self.found.check
        count_before = sum(other.check == check for other in self.candidates)
        count_after = sum(other.check == check for other in after)
        may_remain = Counter(other.check for other in alarms_among(self.candidates))
        may_remain[check] -= 1
        new_alarms = Counter(other.check for other in alarms_among(after)) - may_remain
        return count_after < count_before and not new_alarms


def _completed(reference: Rerun, stable: Rerun) -> Rerun:
    """Where a formula has inf or NaN in float32 too, the float32 run of its stable form stands in for it."""

    def filled(old: dict[str, torch.Tensor], new: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        pairs = ((name, tensor, new.get(name)) for name, tensor in old.items())
        return {name: a.where(a.isfinite(), b) if _are_alike(a, b) and b is not None else a for name, a, b in pairs}

    outputs, gradients = filled(reference.outputs, stable.outputs), filled(reference.gradients, stable.gradients)
    return replace(reference, outputs=outputs, gradients=gradients)


def _are_alike(old: torch.Tensor, new: torch.Tensor | None) -> bool:
    if new is None or not (has_plain_values(old) and has_plain_values(new)):
        return False
    return (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)


def alarms_among(candidates: list[Candidate]) -> list[Candidate]:
    return [found for found in candidates if found.severity != "note"]


def _written(facts: Facts) -> set[str]:
    return {state.name for node_id, state in facts.states.items() if in_place(facts.by_id[node_id])}
