"""The runs behind `diagnose()`. They word no finding, but gather evidence in a `Diagnosis`, which is plain data.

`_examine` lists the steps, each of which may run the code:

1. If a result has overflowed float16, its true size is measured.
2. The code runs in mixed precision and in float32, both with the changes of `as_comparable`. Once the step is known to
   repeat (`Reruns.check_repeats`), the judge (`judge.py`) says which results are off.
3. If an overflow has spoilt the outputs, the float32 run shows which later calls would overflow too.
4. If the run is broken or a result is off, the fixes that the checks propose are run, and where none helps, the lines
   are bisected (`bisection.py`). Healthy code needs neither.
5. Where that is in doubt, it is checked that the gradients follow the loss scale (`scaling.py`).
6. Compiled code is compared with the eager code (`compiled_code.py`).
7. `fixes/` looks for a patch of the gravest findings.

The verdict is made afterwards and runs nothing: the checks of `analysis/checks/` read the recording again, now with
this evidence. There `rounding.py` makes a finding of the line that the bisection blames. `weighing.py` raises a
suspected fault whose fix has helped to the severity of the harm (`verdict.severity`), and lowers some that did no harm.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch

from .. import progress
from ..analysis import checks, verdict
from ..analysis.checks import errors, scaling
from ..analysis.checks.facts import Candidate, CandidateFix, Facts
from ..analysis.coarseness import breaks_in_a_kernel
from ..analysis.words import count, listing
from ..errors import DEVICE_IS_FULL, DoesNotRepeat, NoRoom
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
from .reruns import Reruns, as_comparable
from .results import ending_of
from .scaling import unscaled_gradient

_MOST_FIXES = 3
_ALL_RERUNS = "Accuracy against float32, fixes, and the compiler"


def diagnose(step: CapturedBatch, compiled: bool | None, add_patches: Callable[[Examination], None]) -> Diagnosis:
    """Gather the evidence on a captured step. What could not be measured is said in its `incomplete`.

    With `compiled=None`, the compiled code is compared only if the user compiles.
    """
    attempts: list[Diagnosis] = []

    def attempt() -> Diagnosis:
        attempts.append(Diagnosis())
        _examine(attempts[-1], step.program, step.recording, compiled, add_patches, report)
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


def _examine(
    diagnosis: Diagnosis,
    program: Program,
    recording: Recording,
    compiled: bool | None,
    add_patches: Callable[[Examination], None],
    report: Callable[[str], None],
) -> None:
    examination = None
    if not recording.settings.fake:
        # The true size of each result that overflowed float16, which takes a run if there is one.
        recording.evidence.peaks = recording.evidence.peaks or measure_peaks(program, recording)
        examination = Examination(diagnosis, program, recording, report)
        examination.compare_with_float32()
        with _where_it_fits("The overflows that the first one hides", program, diagnosis):
            examination.add_later_overflows()
        with _where_it_fits("Trying the fixes", program, diagnosis):
            examination.try_fixes()
        examination.find_culprit()
        diagnosis.unscaled = unscaled_gradient(examination.reruns, Facts(recording))

    wants_compiled = recording.uses_compile if compiled is None else compiled
    if program.is_taped:
        diagnosis.unchecked.append("Compiled code: a recorded step runs uncompiled. ax.capture can compare the two.")
    elif wants_compiled:
        eager = examination.reruns.mixed if examination else None
        with _where_it_fits("The compiled code", program, diagnosis):
            compare_compiled(program, recording, eager, diagnosis, report)
    else:
        diagnosis.unchecked.append("The compiled code: diagnose(compiled=True) compares it with this.")

    if examination:
        with _where_it_fits("Trying a patch", program, diagnosis):
            add_patches(examination)


@contextmanager
def _where_it_fits(work: str, program: Program, diagnosis: Diagnosis) -> Iterator[None]:
    """Leave out a part of the diagnosis that does not fit in memory, once no more room can be made, and go on."""
    try:
        yield
    except (NoRoom, torch.OutOfMemoryError) as error:
        if not program.room.computes_on_host:
            raise
        diagnosis.incomplete.append(f"{work}. {NoRoom(shortage_in(error) or DEVICE_IS_FULL)}")


class Examination:
    """The steps of one diagnosis, each of which adds to `diagnosis`. `compare_with_float32` comes first.

    A run as such is a `Rerun`, and holds tensors. Once it is judged it is a `Trial`, which is what a diagnosis keeps.
    """

    def __init__(
        self, diagnosis: Diagnosis, program: Program, recording: Recording, report: Callable[[str], None]
    ) -> None:
        self.diagnosis = diagnosis
        self.program = program
        self.reruns = Reruns(as_comparable(program, recording), recording, report)
        self._recording = recording
        self._facts = Facts(recording)

    def compare_with_float32(self) -> None:
        """Run the code in mixed precision and in float32, and have the first judged against the second."""
        reruns, diagnosis = self.reruns, self.diagnosis
        # The first read of each of these two attributes runs the code.
        mixed = reruns.mixed
        reference = reruns.reference
        reruns.check_repeats(reference, mixed)
        reruns.keep(reference, mixed)
        diagnosis.mixed = reruns.trial("running in mixed precision", run=mixed)
        diagnosis.float32 = ending_of(reference)
        if diagnosis.mixed.sound and diagnosis.float32.sound:
            diagnosis.checked = self._what_was_compared()
        is_partly_half = bool(reference.left_narrow or reference.leak)
        diagnosis.has_partial_reference = is_partly_half or breaks_in_a_kernel(self._recording)
        self._say_what_is_missing(diagnosis.mixed, diagnosis.float32)

    def _what_was_compared(self) -> list[str]:
        reference = self.reruns.judge.reference
        counts = {"output": len(reference.outputs), "gradient": len(reference.gradients)}
        results = [count(number, noun) for noun, number in counts.items() if number]
        if reference.changes:
            results.append(f"the change of {count(len(reference.changes), 'stored tensor')}")
        said = []
        if results:
            said.append(f"Against the same step in float32, each by itself: {listing(results)}.")
        if scaling.scale_in_doubt(self._facts):
            said.append("Whether the gradients follow the loss scale.")
        return said

    def _say_what_is_missing(self, mixed: Trial, float32: Trial) -> None:
        diagnosis, reference = self.diagnosis, self.reruns.reference
        if reference.left_narrow:
            names = listing(reference.left_narrow)
            diagnosis.unchecked.append(f"The rounding inside what refuses float32, and so ran as captured: {names}.")
        if not mixed.finite_gradients and self._facts.without_excused_overflow(mixed).sound:
            what = "outputs and gradients" if self._facts.goes_on_after_a_skip else "gradients"
            diagnosis.unchecked.append(f"The accuracy of the {what}: the gradients overflow in this step.")
        if left_out := [f"{name} ({kind})" for name, kind in objects_left_out(self.reruns.mixed.returned)]:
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

    def add_later_overflows(self) -> None:
        """Note each float16 call whose result is out of range in the float32 run. The first overflow hides the rest."""
        mixed, recording = self.diagnosis.mixed, self._recording
        if mixed is None or mixed.finite_outputs or not checks.has_overflow(recording):
            return
        for site in measure(self.program, recording, is_checked=True).sites:
            is_out_of_range = site.dtype == "float16" and (site.headroom or 1) < 1
            if is_out_of_range and site.nodes and site.max_abs:
                node = principal([recording.by_id[node_id] for node_id in site.nodes])
                self.diagnosis.peaks[node.id] = site.max_abs

    def try_fixes(self) -> None:
        """If the run is unhealthy, run the code with each of the first few fixes that the checks propose.

        A note's fix is tried only if the note may be the cause of the harm, and no error explains that.
        """
        mixed = self.diagnosis.mixed
        if mixed is None or mixed.is_healthy:
            return
        candidates = self._candidates()
        is_explained = any(candidate.explains for candidate in candidates)
        fixes = []
        for candidate in candidates:
            may_be_the_cause = candidate.severity != "note" or (candidate.if_harmed and not is_explained)
            if may_be_the_cause and candidate.nodes and candidate.to_try:
                fixes.append((candidate.nodes[0], candidate.to_try))
        for node, fix in fixes[:_MOST_FIXES]:
            self.diagnosis.trials[node.id] = self._trial_with(fix)

    def find_culprit(self) -> None:
        """Where the run is broken or a result is off, and nothing explains that yet, search for the line to blame."""
        diagnosis = self.diagnosis
        if not (diagnosis.mixed and diagnosis.float32 and diagnosis.float32.sound):
            return  # Where float32 fails too, no line in float32 can help.
        mixed = self._facts.without_excused_overflow(diagnosis.mixed)
        is_dtype_error = mixed.failure is not None and errors.is_of_dtypes(mixed.failure)
        has_a_fix_helped = any(verdict.helps(diagnosis.mixed, trial) for trial in diagnosis.trials.values())
        if mixed.is_healthy or is_dtype_error or has_a_fix_helped or self._may_be_explained(mixed):
            return
        diagnosis.culprit = Culprit((), mixed, None, is_unfinished=True)  # Until the search has ended.
        with _where_it_fits("Trying lines in float32", self.program, diagnosis):
            diagnosis.culprit = self.reruns.culprit(mixed)
        self._add_largest_share(diagnosis.culprit)

    def _may_be_explained(self, mixed: Trial) -> bool:
        """Whether a check has named so likely a cause for the harm in this run that a search is not worth its runs."""
        candidates = self._candidates()
        if any(candidate.explains for candidate in candidates):
            return True
        has_faint_gradients = any(candidate.check == "gradient-underflow" for candidate in candidates)
        is_worst_no_output = mixed.worst is not None and mixed.worst.kind != "output"
        if has_faint_gradients and is_worst_no_output and self._recording.made_up_loss:
            return True  # The user's own loss gives other ranges.
        untried = [found for found in candidates if not (found.nodes and found.nodes[0].id in self.diagnosis.trials)]
        has_untried_warning = any(found.severity != "note" for found in untried)
        is_mild = verdict.severity(mixed) != "error"
        return is_mild and has_untried_warning

    def _add_largest_share(self, culprit: Culprit) -> None:
        """If the search has found no line for a gravely wrong output, name the call with the largest share in it.

        That happens in code that no plan reaches, and where the error is spread.
        """
        worst = culprit.before.worst
        has_a_line = bool(culprit.nodes or culprit.site)
        is_output_grave = worst is not None and worst.kind == "output" and worst.is_grave
        if has_a_line or not is_output_grave:
            return
        sites = measure(self.program, self._recording, is_checked=True).sites
        top = max(sites, key=lambda site: abs(site.share or 0), default=None)
        if top and top.share:
            culprit.nodes = top.nodes
            culprit.share = min(abs(top.share), 1.0)
            culprit.after = None
            culprit.is_spread = culprit.share < DECISIVE_SHARE

    def _candidates(self) -> list[Candidate]:
        """What the checks suspect, given the evidence so far."""
        return checks.candidates(replace(self._recording, diagnosis=self.diagnosis))

    def _trial_with(self, fix: CandidateFix) -> Trial:
        reruns = self.reruns
        doing = f"trying {fix.described(self._facts)}"
        if fix.kind == "float32":
            sites = [CallSite.of(self._recording.by_id[node].call) for node in fix.nodes]
            return reruns.trial(doing, lambda: reruns.plan(sites))
        if fix.kind == "loss_scale":
            return reruns.trial(doing, program=reruns.program.variant(loss_scale=fix.scale))
        if fix.kind == "backward_outside":
            return reruns.trial(doing, program=reruns.program.variant(backward_in_autocast=False))
        # The other two kinds give a custom Function the decorators that it lacks.
        calls = {call.forward: call for call in self._recording.evidence.functions if call.name == fix.function}
        device = reruns.program.settings.device
        with ExitStack() as stack:
            for call in calls.values():
                stack.enter_context(decorators.redecorated(call, device, fix.kind == "cast_inputs"))
            return reruns.trial(doing)
