"""Runs the code again for a diagnosis: as it is, in float32, with each fix, and compiled."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch

from .. import progress
from ..analysis import checks, verdict
from ..analysis.checks import errors, scaling
from ..analysis.checks.facts import CandidateFix, Facts
from ..analysis.coarseness import breaks_in_a_kernel
from ..analysis.words import count, listing
from ..errors import DoesNotRepeat, NoRoom
from ..model.accuracy import CallSite
from ..model.finding import Culprit, Diagnosis, Trial
from ..model.graph import principal
from ..model.recording import Recording
from ..model.thresholds import DECISIVE_SHARE
from ..recorder.eager.peaks import measure_peaks
from ..runtime.internals import decorators
from ..runtime.memory.room import shortage_in
from ..runtime.program.outputs import objects_left_out
from ..runtime.program.program import Program
from .compiled_code import compare_compiled
from .fitting import CapturedBatch, fitted
from .measure import measure
from .reruns import Reruns, with_fair_scale
from .results import ending_of
from .scaling import unscaled_gradient

_MOST_TRIALS = 3
_ALL_RERUNS = "Accuracy against float32, fixes, and the compiler"


def diagnose(step: CapturedBatch, compiled: bool | None, add_patches: Callable[[Examination], None]) -> Diagnosis:
    """With `compiled=None`, the compiled code is compared only if the user compiles."""
    attempts: list[Diagnosis] = []

    def attempt() -> Diagnosis:
        attempts.append(Diagnosis())
        _fill_in(attempts[-1], step.program, step.recording, compiled, add_patches, report)
        return attempts[-1]

    with progress.shown("Diagnosing") as report:
        try:
            return fitted(attempt, [step])
        except DoesNotRepeat as refusal:
            return Diagnosis(incomplete=[f"{_ALL_RERUNS}. {refusal}"])
        except NoRoom as shortage:
            furthest = next((found for found in reversed(attempts) if found.mixed), Diagnosis())
            missing = "Fixes, and the search for a line" if furthest.mixed else _ALL_RERUNS
            furthest.incomplete.append(f"{missing}. {shortage}")
            return furthest


def _fill_in(
    diagnosis: Diagnosis,
    program: Program,
    recording: Recording,
    compiled: bool | None,
    add_patches: Callable[[Examination], None],
    report: Callable[[str], None],
) -> None:
    examination = None
    if not recording.settings.fake:
        examination = Examination(diagnosis, program, recording, report)
        with _where_it_fits("The overflows that the first one hides", program, diagnosis):
            examination.add_hidden_overflows()
        with _where_it_fits("Trying the fixes", program, diagnosis):
            examination.try_fixes()
        examination.find_culprit()
        diagnosis.unscaled = unscaled_gradient(examination.reruns, Facts(recording))
    if program.is_taped:
        diagnosis.unchecked.append("Compiled code: a recorded step runs uncompiled. ax.capture can compare the two.")
    elif recording.uses_compile if compiled is None else compiled:
        with _where_it_fits("The compiled code", program, diagnosis):
            compare_compiled(program, recording, examination.mixed if examination else None, diagnosis, report)
    else:
        diagnosis.unchecked.append("The compiled code: diagnose(compiled=True) compares it with this.")
    if examination:
        with _where_it_fits("Trying a patch", program, diagnosis):
            add_patches(examination)


@contextmanager
def _where_it_fits(work: str, program: Program, diagnosis: Diagnosis) -> Iterator[None]:
    """Once no more room can be made, a part of the diagnosis that does not fit is left out, and the rest goes on."""
    try:
        yield
    except (NoRoom, torch.OutOfMemoryError) as error:
        if not program.room.computes_on_host:
            raise
        diagnosis.incomplete.append(f"{work}. {NoRoom(shortage_in(error) or '')}")


class Examination:
    """Making it compares the code with float32. It adds all that it finds to `diagnosis`."""

    def __init__(
        self, diagnosis: Diagnosis, program: Program, recording: Recording, report: Callable[[str], None]
    ) -> None:
        recording.evidence.peaks = recording.evidence.peaks or measure_peaks(program, recording)
        self.reruns, self._recording = Reruns(with_fair_scale(program, recording), recording, report), recording
        self.diagnosis, self.program, self._facts = diagnosis, program, Facts(recording)
        self.mixed, self.reference = self.reruns.mixed, self.reruns.reference
        self.reruns.check_repeats(self.reference, self.mixed)
        self.reruns.keep(self.reference, self.mixed)
        mixed = self.reruns.trial("running in mixed precision", run=self.mixed)
        float32 = ending_of(self.reference)
        diagnosis.mixed, diagnosis.float32 = mixed, float32
        diagnosis.checked = self._compared() if mixed.sound and float32.sound else []
        self._say_what_is_missing(mixed, float32)

    def _say_what_is_missing(self, mixed: Trial, float32: Trial) -> None:
        diagnosis, reference = self.diagnosis, self.reference
        diagnosis.has_partial_reference = bool(reference.left_narrow or reference.leak)
        diagnosis.has_partial_reference |= breaks_in_a_kernel(self._recording)
        if reference.left_narrow:
            names = listing(reference.left_narrow)
            diagnosis.unchecked.append(f"The rounding inside what refuses float32, and so ran as captured: {names}.")
        if not mixed.finite_gradients and self._facts.without_excused_overflow(mixed).sound:
            what = "outputs and gradients" if self._facts.goes_on_after_a_skip else "gradients"
            diagnosis.unchecked.append(f"The accuracy of the {what}: the gradients overflow in this step.")
        if left_out := [f"{name} ({kind})" for name, kind in objects_left_out(self.mixed.returned)]:
            diagnosis.unchecked.append(f"The tensors inside {listing(left_out)}: return them by themselves.")
        if reference.leak and float32.sound:
            diagnosis.unchecked.append(f"The rounding of {reference.leak}: it stayed half in the float32 run.")
        if failure := self.reruns.judge.jitter_failure:
            diagnosis.incomplete.append(f"Errors that are not grave: with jittered weights the code raises {failure}.")
        if float32.failure and not (mixed.failure and errors.is_at_same_place(mixed.failure, float32.failure)):
            diagnosis.incomplete.append(f"Accuracy: in float32 the code raises {errors.quoted(float32.failure)}.")
        elif mixed.sound and not float32.sound:
            diagnosis.incomplete.append("Accuracy: the float32 run has inf or NaN, where this one has none.")
        elif not (mixed.failure or reference.outputs or reference.gradients):
            diagnosis.unchecked.append("Accuracy: the code returns no tensor or number to compare.")

    def _compared(self) -> list[str]:
        reference = self.reruns.judge.reference
        counts = {"output": len(reference.outputs), "gradient": len(reference.gradients)}
        said = [count(number, noun) for noun, number in counts.items() if number]
        if reference.changes:
            said.append(f"the change of {count(len(reference.changes), 'stored tensor')}")
        checked = [f"Against the same step in float32, each by itself: {listing(said)}."] if said else []
        return checked + ["Whether the gradients follow the loss scale."] * bool(scaling.scale_in_doubt(self._facts))

    def add_hidden_overflows(self) -> None:
        """A first overflow hides the later ones. The float32 run shows them all."""
        diagnosis, recording = self.diagnosis, self._recording
        if diagnosis.mixed and not diagnosis.mixed.finite_outputs and checks.has_overflow(recording):
            for site in measure(self.program, recording, is_checked=True).sites:
                if site.nodes and site.max_abs and site.dtype == "float16" and (site.headroom or 1) < 1:
                    diagnosis.peaks[principal([recording.by_id[node] for node in site.nodes]).id] = site.max_abs

    def try_fixes(self) -> None:
        """A fix counts as confirmed only if the code has run with it."""
        mixed = self.diagnosis.mixed
        if mixed is None or mixed.is_healthy:
            return
        candidates = checks.candidates(replace(self._recording, diagnosis=self.diagnosis))
        in_doubt = not any(candidate.explains for candidate in candidates)
        fixes = [
            (candidate.nodes[0], candidate.to_try)
            for candidate in candidates
            if candidate.nodes and candidate.to_try
            if candidate.severity != "note" or (in_doubt and candidate.if_harmed)
        ]
        for node, fix in fixes[:_MOST_TRIALS]:
            self.diagnosis.trials[node.id] = self._with(fix)

    def find_culprit(self) -> None:
        """Where the run is broken or a result is off, and no fix so far has helped, search the lines."""
        diagnosis = self.diagnosis
        if not (diagnosis.mixed and diagnosis.float32 and diagnosis.float32.sound):
            return
        mixed = self._facts.without_excused_overflow(diagnosis.mixed)
        if mixed.is_healthy or (mixed.failure and errors.is_of_dtypes(mixed.failure)):
            return
        if any(verdict.helps(diagnosis.mixed, trial) for trial in diagnosis.trials.values()):
            return
        candidates = checks.candidates(replace(self._recording, diagnosis=diagnosis))
        if any(candidate.explains for candidate in candidates):
            return
        is_faint = any(candidate.check == "gradient-underflow" for candidate in candidates)
        if is_faint and self._recording.made_up_loss and mixed.worst and mixed.worst.kind != "output":
            return  # The user's own loss gives other ranges.
        untried = (found for found in candidates if not (found.nodes and found.nodes[0].id in diagnosis.trials))
        if verdict.severity(mixed) != "error" and any(found.severity != "note" for found in untried):
            return  # That warning may well be the cause of so mild an error.
        diagnosis.culprit = Culprit((), mixed, None)
        with _where_it_fits("Trying lines in float32", self.program, diagnosis):
            diagnosis.culprit = self.reruns.culprit(mixed)
        self._add_largest_share(diagnosis.culprit)

    def _add_largest_share(self, culprit: Culprit) -> None:
        """A ruined output gets a line even where the search has found none, as in code that no plan reaches."""
        worst = culprit.before.worst
        if culprit.nodes or culprit.site or not (worst and worst.is_grave and worst.kind == "output"):
            return
        sites = measure(self.program, self._recording, is_checked=True).sites
        top = max(sites, key=lambda site: abs(site.share or 0), default=None)
        if top and top.share:
            culprit.nodes, culprit.share, culprit.after = top.nodes, min(abs(top.share), 1.0), None
            culprit.is_spread = culprit.share < DECISIVE_SHARE

    def _with(self, fix: CandidateFix) -> Trial:
        reruns, doing = self.reruns, f"trying {fix.described(self._facts)}"
        if fix.kind == "float32":
            sites = [CallSite.of(self._recording.by_id[node].call) for node in fix.nodes]
            return reruns.trial(doing, lambda: reruns.plan(sites))
        if fix.kind == "loss_scale":
            return reruns.trial(doing, program=reruns.program.variant(loss_scale=fix.scale))
        if fix.kind == "backward_outside":
            return reruns.trial(doing, program=reruns.program.variant(backward_in_autocast=False))
        calls = {call.forward: call for call in self._recording.evidence.functions if call.name == fix.function}
        device = reruns.program.settings.device
        with ExitStack() as stack:
            for call in calls.values():
                stack.enter_context(decorators.redecorated(call, device, fix.kind == "cast_inputs"))
            return reruns.trial(doing)
