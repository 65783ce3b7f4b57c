"""Runs the code again for a diagnosis: as it is, in float32, with each fix, and compiled."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import torch
from torch._functorch import config as aot_config

from ... import progress
from ...analysis import checks
from ...analysis.accuracy import line_of
from ...analysis.checks import bisection, compiler, errors, flaws, scaling, updates
from ...analysis.checks.facts import CandidateFix, Facts
from ...analysis.checks.floors import noise_floors
from ...analysis.words import count, listing
from ...errors import DoesNotRepeat
from ...model.accuracy import CallSite
from ...model.diff import Difference
from ...model.finding import Culprit, Diagnosis, Trial
from ...model.graph import Node, principal
from ...model.recording import Recording, stages_of
from .. import stages
from ..compiled.assembly import Assembly
from ..compiled.backend import compile_and_run
from ..compiled.fake_kernels import wrong_fakes
from ..eager.peaks import measure_peaks
from ..internals import decorators, frames
from ..program.program import Program
from ..program.run import Outcome
from ..replay.rerun import Rerun, outputs_in
from .comparison import Comparison, with_fair_scale
from .judge import trial_of
from .measure import measure
from .miscompilation import CompiledRuns
from .scaling import unscaled_gradient

_MOST_TRIALS = 3


def diagnose(
    program: Program, recording: Recording, compiled: bool | None, add_patches: Callable[[Examination], None]
) -> Diagnosis:
    """With `compiled=None`, the compiled code is compared only if the user compiles."""
    with progress.shown("Diagnosing") as report:
        diagnosis, mixed, examination = Diagnosis(), None, None
        if not recording.settings.fake:
            try:
                examination = Examination(program, recording, report)
            except DoesNotRepeat as refusal:
                return Diagnosis(unchecked=[f"Accuracy against float32, fixes, and the compiler. {refusal}"])
            examination.add_hidden_overflows()
            examination.try_fixes()
            examination.find_culprit()
            examination.diagnosis.unscaled = unscaled_gradient(examination.runs, Facts(recording))
            diagnosis, mixed = examination.diagnosis, examination.mixed
        if program.is_taped:
            diagnosis.unchecked.append(
                "Compiled code: a recorded step runs uncompiled. ax.capture can compare the two."
            )
        elif recording.uses_compile if compiled is None else compiled:
            compare_compiled(program, recording, mixed, diagnosis, report)
        else:
            diagnosis.unchecked.append("The compiled code: diagnose(compiled=True) compares it with this.")
        if examination:
            add_patches(examination)
    return diagnosis


class Examination:
    def __init__(self, program: Program, recording: Recording, report: Callable[[str], None]) -> None:
        recording.evidence.peaks = recording.evidence.peaks or measure_peaks(program, recording)
        self.runs, self._recording = Comparison(with_fair_scale(program, recording), recording, report), recording
        self.program, self._facts = program, Facts(recording)
        self.floors = noise_floors(self._facts)
        self.mixed, self.reference = self.runs.mixed, self.runs.reference
        self.runs.check_repeats(self.reference, self.mixed)
        self.runs.keep(self.reference, self.mixed)
        judged = updates.judged_changes(self._facts) if self.reference.changes else set()
        changes = {name: change for name, change in self.reference.changes.items() if name in judged}
        self.reference = self.runs.reference = replace(self.reference, changes=changes)
        mixed, float32 = (trial_of(run, self.reference, self.floors) for run in (self.mixed, self.reference))
        self.diagnosis = Diagnosis(mixed, float32, checked=self._compared() if mixed.sound and float32.sound else [])
        if float32.failure and not mixed.failure:
            self.diagnosis.unchecked.append(f"Accuracy: in float32 the code raises {float32.failure.kind}.")
        elif not (mixed.failure or self.reference.outputs or self.reference.gradients):
            self.diagnosis.unchecked.append("Accuracy: the code returns no tensor or number to compare.")

    def _compared(self) -> list[str]:
        reference = self.reference
        parts = [(reference.outputs, "output", ""), (reference.gradients, "gradient", "")]
        parts.append((reference.changes, "stored tensor", "the change of "))
        said = [f"{what}{count(len(found), noun)}" for found, noun, what in parts if found]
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
        if mixed is None or checks.is_flawless(mixed, self._facts.format):
            return
        candidates = checks.candidates(replace(self._recording, diagnosis=self.diagnosis))
        in_doubt = not any(map(bisection.explains, candidates))
        fixes = [
            (candidate.nodes[0], candidate.to_try)
            for candidate in candidates
            if candidate.nodes and candidate.to_try
            if candidate.severity != "note" or (in_doubt and candidate.if_harmed)
        ]
        for node, fix in fixes[:_MOST_TRIALS]:
            self.diagnosis.trials[node.id] = trial_of(self._with(fix), self.reference, self.floors)

    def find_culprit(self) -> None:
        """Where the results are finite and far off, and no fix so far has helped, search the lines."""
        mixed, float32, dtype = self.diagnosis.mixed, self.diagnosis.float32, self._facts.format
        if not (mixed and float32 and float32.sound) or (mixed.failure and errors.is_of_dtypes(mixed.failure)):
            return
        if any(checks.cures(mixed, trial, dtype) for trial in self.diagnosis.trials.values()):
            return
        candidates = checks.candidates(replace(self._recording, diagnosis=self.diagnosis))
        if any(map(bisection.explains, candidates)):
            return
        runs, harm = self.runs, bisection.harm(self._facts, mixed)
        if harm == "gradients" and (elements := bisection.plainly_summed(self._facts)):
            # After a softmax or a norm, a plain sum has no gradient, only noise.
            program = replace(runs.program.variant(loss_scale=float(elements)), loss=None)
            runs = Comparison(program, self._recording, runs.announce)
            mixed = trial_of(runs.mixed, runs.reference, self.floors)
            harm = bisection.harm(self._facts, mixed)
        if harm is None and not any(candidate.severity != "note" for candidate in candidates):
            harm = flaws.harm(self._facts, mixed)
        if harm is None:
            return

        def in_float32(nodes: list[Node]) -> Trial:
            plan = runs.plan(CallSite.of(node.call) for node in nodes)
            run = runs.run(f"trying {len(plan.sites)} call sites in float32", plan)
            return trial_of(run, runs.reference, self.floors)

        nodes, trial = bisection.search(self._facts, mixed, harm, in_float32)
        culprit = self.diagnosis.culprit = Culprit(tuple(node.id for node in nodes), harm, mixed, trial)
        if harm == "outputs" and not nodes:
            # A write into a half-precision tensor from outside cannot be tried in float32.
            sites = measure(self.program, self._recording, is_checked=True).sites
            top = max(sites, key=lambda s: abs(s.share or 0), default=None)
            if top and (share := abs(top.share or 0)):
                culprit.nodes, culprit.share, culprit.after = top.nodes, min(share, 1.0), None
                culprit.is_spread = share <= 0.5 or trial is not None

    def _with(self, fix: CandidateFix) -> Rerun:
        runs, doing = self.runs, f"trying {fix.described(self._facts)}"
        if fix.kind == "float32":
            return runs.run(doing, runs.plan(CallSite.of(self._recording.by_id[node].call) for node in fix.nodes))
        if fix.kind == "loss_scale":
            return runs.run(doing, program=runs.program.variant(loss_scale=fix.scale))
        if fix.kind == "backward_outside":
            return runs.run(doing, program=runs.program.variant(backward_in_autocast=False))
        calls = {call.forward: call for call in self._recording.evidence.functions if call.name == fix.function}
        device = runs.program.settings.device
        with ExitStack() as stack:
            for call in calls.values():
                stack.enter_context(decorators.redecorated(call, device, fix.kind == "cast_inputs"))
            return runs.run(doing)


def compare_compiled(
    program: Program, recording: Recording, eager: Rerun | None, diagnosis: Diagnosis, report: Callable[[str], None]
) -> None:
    """Compile what the user compiles, since AOT's backward depends on where that begins; else the whole."""
    fn, program = program.fn, with_fair_scale(program, recording)
    runs, diagnosis.wrong_fakes = Comparison(program, recording, report), wrong_fakes(recording)
    if recording.uses_compile and not program.was_compiled:
        # torch.compile unwraps what it is given, so the barrier must lie one call deeper.
        uncompiled = torch.compiler.disable(lambda *args, **kwargs: fn(*args, **kwargs))
        program = replace(program, fn=lambda *args, **kwargs: uncompiled(*args, **kwargs))
    diagnosis.compiled, diagnosis.differences = _compiled(program, recording, eager, report)
    if any(map(compiler.is_demoted, diagnosis.differences)) and hasattr(aot_config, "backward_pass_autocast"):
        with aot_config.patch(backward_pass_autocast="off"):
            trial, differences = _compiled(program, recording, eager, report)
        diagnosis.backward_setting_helps = trial.sound and not any(map(compiler.is_demoted, differences))
    if eager and compiler.draws_numbers(recording):
        diagnosis.compiled.output_error = diagnosis.compiled.grad_error = None
        if not recording.uses_compile:
            diagnosis.unchecked.append("The compiled values: the code draws random numbers.")
    if not recording.uses_compile:
        diagnosis.unchecked.append("A compiler backend: only AOTAutograd ran. Capture torch.compile(model) to run one.")
    elif eager is None or eager.exception:
        diagnosis.unchecked.append("Your compiler backend: there are no eager results to compare it with.")
    else:
        _run_backend(runs, eager, diagnosis)


def _run_backend(runs: Comparison, eager: Rerun, diagnosis: Diagnosis) -> None:
    """What the user's own backend gives takes the place of what AOTAutograd's graphs gave."""
    compiled = CompiledRuns(runs)
    trial, is_imitated = trial_of(compiled.compiled, eager), runs.program.settings.imitated
    if trial.failure and is_imitated:
        diagnosis.unchecked.append(f"Your compiler backend: on this CPU it raises {trial.failure.kind}.")
        return
    if is_imitated:
        diagnosis.unchecked.append("Your backend's kernels for the imitated device: the code was compiled for a CPU.")
    if trial.failure:
        traced = diagnosis.compiled
        diagnosis.compiled = traced if traced and traced.failure else trial
        return
    fault, unseen = compiled.fault(eager)
    diagnosis.unchecked += filter(None, [unseen])
    if fault and not fault.random:
        diagnosis.miscompilation = fault
        frames.add_sources({fault.site and line_of(fault.site)}, runs.recording.sources)
    else:
        trial.output_error = trial.grad_error = None  # Rounding explains them, or other random numbers.
    diagnosis.compiled = trial
    diagnosis.checked.append("The results of the code as your backend compiles it, against the eager ones.")


def _compiled(
    program: Program, recording: Recording, eager: Rerun | None, report: Callable[[str], None]
) -> tuple[Trial, list[Difference]]:
    result, mode = Rerun(), program.settings.mode
    wanted = eager.gradients if eager and not eager.ran_own_backward else {}

    def collect(outcome: Outcome) -> None:
        result.outputs = outputs_in(outcome.output)
        for leaf, (name, _) in program.names.named():
            if name in wanted and leaf.is_leaf and leaf.grad is not None:
                result.gradients[name] = leaf.grad.detach() / program.settings.loss_scale

    compilation = compile_and_run(program, mode, report, collect if eager else lambda _: None)
    trial = Trial(compilation.failure)
    if eager and not compilation.failure:
        trial = trial_of(result, replace(eager, gradients={name: wanted[name] for name in result.gradients}))
    # These stages may be of a part of the code, so they are kept apart from the capture's own.
    apart = replace(recording, stages={}, by_id={})
    apart.add(recording.stages["eager"])
    for stage in Assembly(compilation, stages_of(mode), apart, program.names.paths_by_id()).stages:
        stages.add(stage, apart)
    found = compiler.dtype_differences(apart)
    return trial, [replace(one, b=one.b and replace(one.b, node_id=None)) for one in found]
