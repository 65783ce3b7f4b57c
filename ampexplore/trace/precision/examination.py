"""Runs the code again for a diagnosis: as it is, in float32, with each fix, and compiled."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace

import torch
from torch._functorch import config as aot_config

from ... import progress
from ...analysis import checks
from ...analysis.checks import bisection, compiler, errors
from ...analysis.checks.facts import CandidateFix, Facts
from ...model.accuracy import CallSite
from ...model.diff import Difference
from ...model.dtypes import name_of
from ...model.finding import Culprit, Diagnosis, Trial
from ...model.graph import Failure, Node, principal
from ...model.recording import Recording, stages_of
from .. import stages
from ..compiled.assembly import Assembly
from ..compiled.backend import compile_and_run
from ..eager.peaks import measure_peaks
from ..internals import decorators, frames
from ..program.program import Program
from ..program.run import Outcome
from ..replay.rerun import Rerun, in_float32, outputs_in, rerun, with_pins
from ..stats.distance import distance, is_finite, plain, relative_error, without_masks
from .measure import measure, with_fair_scale

_MOST_TRIALS = 3
_NEGLIGIBLE = 0.01


def diagnose(program: Program, recording: Recording, compiled: bool | None) -> Diagnosis:
    """With `compiled=None`, the compiled code is compared only if the user compiles."""
    with progress.shown("Diagnosing") as report:
        diagnosis, mixed = Diagnosis(), None
        if not recording.settings.fake:
            recording.evidence.peaks = recording.evidence.peaks or measure_peaks(program, recording)
            examination = Examination(program, recording, report)
            diagnosis, mixed = examination.diagnosis, examination.mixed
            _add_hidden_overflows(program, recording, diagnosis)
            examination.try_remedies()
            examination.find_culprit()
            _blame_by_share(program, recording, diagnosis.culprit)
        if recording.uses_compile if compiled is None else compiled:
            compare_compiled(program, recording, mixed, diagnosis, report)
        else:
            diagnosis.unchecked.append("The compiled code: diagnose(compiled=True) compares it with this.")
    return diagnosis


def _add_hidden_overflows(program: Program, recording: Recording, diagnosis: Diagnosis) -> None:
    """A first overflow hides the later ones. The float32 run shows them all."""
    if diagnosis.mixed and not diagnosis.mixed.finite_outputs and checks.has_overflow(recording):
        for site in measure(program, recording).sites:
            if site.nodes and site.max_abs and site.dtype == "float16" and (site.headroom or 1) < 1:
                diagnosis.peaks[principal([recording.by_id[node_id] for node_id in site.nodes]).id] = site.max_abs


def _blame_by_share(program: Program, recording: Recording, culprit: Culprit | None) -> None:
    """A write into a half-precision tensor from outside cannot be tried in float32."""
    if culprit and culprit.harm == "outputs" and culprit.after is None:
        top = max(measure(program, recording).sites, key=lambda site: abs(site.share or 0), default=None)
        if top and abs(top.share or 0) > 0.5:
            culprit.nodes, culprit.share = top.nodes, min(abs(top.share or 0), 1.0)


class Examination:
    def __init__(self, program: Program, recording: Recording, report: Callable[[str], None]) -> None:
        self._program, self._recording, self._report = with_fair_scale(program, recording), recording, report
        self._facts = Facts(recording)
        self._floors = bisection.noise_floors(self._facts)
        report("running unobserved")
        self.mixed = rerun(self._program, recording)
        report("running in float32")
        self._reference = in_float32(self._program, recording)
        mixed, float32 = (self._judged(run, self._reference) for run in (self.mixed, self._reference))
        self.diagnosis = Diagnosis(mixed, float32)
        if mixed.failure and not self._facts.failure:
            reason = f"Accuracy: run a second time, the code raises {mixed.failure.kind}. It may keep state in Python."
            self.diagnosis = Diagnosis(unchecked=[reason])
        elif float32.failure and not mixed.failure:
            self.diagnosis.unchecked.append(f"Accuracy: in float32 the code raises {float32.failure.kind}.")
        elif not (mixed.failure or self._reference.outputs or self._reference.gradients):
            self.diagnosis.unchecked.append("Accuracy: the code returns no tensor or number to compare.")

    def try_remedies(self) -> None:
        """A fix counts as confirmed only if the code has run with it."""
        mixed = self.diagnosis.mixed
        if mixed is None or checks.is_healthy(mixed, self._recording.settings.dtype):
            return
        candidates = checks.candidates(replace(self._recording, diagnosis=self.diagnosis))
        in_doubt = not any(map(bisection.explains, candidates))
        open_candidates = [
            candidate
            for candidate in candidates
            if candidate.nodes and (candidate.severity != "note" or (in_doubt and candidate.if_harmed))
        ]
        for node, remedy in [
            (candidate.nodes[0], candidate.to_try) for candidate in open_candidates if candidate.to_try
        ][:_MOST_TRIALS]:
            self._report(f"trying {remedy.described(self._facts)}")
            self.diagnosis.trials[node.id] = self._judged(self._with(remedy), self._reference)

    def find_culprit(self) -> None:
        """Where the results are finite and far off, and no fix so far has helped, search the lines."""
        mixed, float32, dtype = self.diagnosis.mixed, self.diagnosis.float32, self._recording.settings.dtype
        if not (mixed and float32 and float32.sound) or (mixed.failure and errors.is_of_dtypes(mixed.failure)):
            return
        if any(checks.cures(mixed, trial, dtype) for trial in self.diagnosis.trials.values()):
            return
        candidates = checks.candidates(replace(self._recording, diagnosis=self.diagnosis))
        if any(map(bisection.explains, candidates)):
            return
        program, reference = self._program, self._reference
        harm = bisection.harm(self._facts, mixed)
        if harm == "gradients" and (count := bisection.plainly_summed(self._facts)):
            # After a softmax or a norm, a plain sum has no gradient, only noise.
            program = replace(program.variant(loss_scale=float(count)), loss=None)
            reference = in_float32(program, self._recording)
            mixed = self._judged(rerun(program, self._recording), reference)
            harm = bisection.harm(self._facts, mixed)
        if harm is None:
            return

        def pinned(nodes: list[Node]) -> Trial:
            self._report(f"trying {len(_sites(nodes))} call sites in float32")
            return self._judged(with_pins(program, self._recording, _sites(nodes)), reference)

        nodes, trial = bisection.search(self._facts, mixed, harm, pinned)
        self.diagnosis.culprit = Culprit(tuple(node.id for node in nodes), harm, mixed, trial)

    def _with(self, remedy: CandidateFix) -> Rerun:
        program, recording = self._program, self._recording
        if remedy.kind == "float32":
            return with_pins(program, recording, _sites(recording.by_id[node_id] for node_id in remedy.nodes))
        if remedy.kind == "loss_scale":
            return rerun(program.variant(loss_scale=remedy.scale), recording)
        if remedy.kind == "backward_outside":
            return rerun(program.variant(backward_in_autocast=False), recording)
        with ExitStack() as stack:
            for call in {
                call.forward: call for call in recording.evidence.functions if call.name == remedy.function
            }.values():
                stack.enter_context(decorators.redecorated(call, program.settings.device, remedy.kind == "cast_inputs"))
            return rerun(program, recording)

    def _judged(self, run: Rerun, reference: Rerun) -> Trial:
        return _judged(run, reference, self._floors)


def compare_compiled(
    program: Program, recording: Recording, eager: Rerun | None, diagnosis: Diagnosis, report: Callable[[str], None]
) -> None:
    """Compile what the user compiles, since AOT's backward depends on where that begins; else the whole."""
    fn, program = program.fn, with_fair_scale(program, recording)
    if recording.uses_compile and not program.was_compiled:
        # torch.compile unwraps what it is given, so the barrier must lie one call deeper.
        uncompiled = torch.compiler.disable(lambda *args, **kwargs: fn(*args, **kwargs))
        program = replace(program, fn=lambda *args, **kwargs: uncompiled(*args, **kwargs))
    if eager and eager.exception and not recording.stages["eager"].failure:
        diagnosis.unchecked.append("The compiled code, for the same reason.")
        return
    diagnosis.compiled, diagnosis.differences = _compiled(program, recording, eager, report)
    if any(map(compiler.is_demoted, diagnosis.differences)) and hasattr(aot_config, "backward_pass_autocast"):
        with aot_config.patch(backward_pass_autocast="off"):
            trial, differences = _compiled(program, recording, eager, report)
        diagnosis.backward_setting_helps = trial.sound and not any(map(compiler.is_demoted, differences))
    if eager and compiler.draws_numbers(recording):
        diagnosis.compiled.output_error = diagnosis.compiled.grad_error = None
        diagnosis.unchecked.append("The compiled values: the code draws random numbers.")
    diagnosis.unchecked.append("Your compiler backend: AOTAutograd's graphs were run as they are.")


def _compiled(
    program: Program, recording: Recording, eager: Rerun | None, report: Callable[[str], None]
) -> tuple[Trial, list[Difference]]:
    result, mode = Rerun(), program.settings.mode
    wanted = eager.gradients if eager and not eager.ran_own_backward else {}

    def collect(outcome: Outcome) -> None:
        result.outputs = outputs_in(outcome.output)
        parameters = (parameter for module in program.names.modules() for parameter in module.parameters())
        for leaf in (*parameters, *(tensor for _, tensor in program.names.tensors())):
            if leaf.is_leaf and leaf.grad is not None and (name := program.names.of(leaf)[0]) in wanted:
                result.gradients[name] = leaf.grad.detach() / program.settings.loss_scale

    compilation = compile_and_run(program, mode, report, collect if eager else lambda _: None)
    trial = Trial(compilation.failure)
    if eager and not compilation.failure:
        trial = _judged(result, replace(eager, gradients={name: wanted[name] for name in result.gradients}), {})
    # These stages may be of a part of the code, so they are kept apart from the capture's own.
    apart = replace(recording, stages={}, by_id={})
    apart.add(recording.stages["eager"])
    for stage in Assembly(compilation, stages_of(mode), apart, program.names.paths_by_id()).stages:
        stages.add(stage, apart)
    found = compiler.dtype_differences(apart)
    return trial, [replace(one, b=one.b and replace(one.b, node_id=None)) for one in found]


def _judged(run: Rerun, reference: Rerun, floors: dict[str, float]) -> Trial:
    if error := run.exception:
        return Trial(Failure(type(error).__name__, str(error), run.phase, frames.raised_at(error)))
    trial = Trial(
        finite_outputs=all(_is_sound(tensor, reference.outputs.get(name)) for name, tensor in run.outputs.items()),
        finite_gradients=all(map(is_finite, run.gradients.values())),
        dtypes={name: name_of(tensor.dtype) for name, tensor in run.outputs.items()},
    )
    shared = [name for name in reference.outputs if name in run.outputs]
    if shared and trial.finite_outputs:
        found = {name: _error(run.outputs[name], reference.outputs[name], floors.get(name, 0.0)) for name in shared}
        trial.output, trial.output_error = max(found.items(), key=lambda item: item[1])
        if _NEGLIGIBLE < trial.output_error < math.inf:
            trial.bulk_error = _bulk_error(run.outputs[trial.output], reference.outputs[trial.output])
    if reference.gradients and trial.finite_gradients and not reference.exception:
        trial.grad_error = relative_error(run.gradients, reference.gradients)
    return trial


def _error(value: torch.Tensor, reference: torch.Tensor, floor: float) -> float:
    if not (reference.is_floating_point() or reference.is_complex()):
        # In healthy code close choices flip, and rounded numbers are off by one.
        flipped = relative_error({"": value}, {"": reference}) - 2 / max(reference.numel(), 1)
        return max(0.0, min(flipped / 2, distance(value, reference).relative))
    found = distance(value, reference)
    found.reference = max(found.reference, floor**2)
    return found.relative


def _bulk_error(value: torch.Tensor, reference: torch.Tensor) -> float | None:
    if not reference.is_floating_point() or reference.dim() == 0:
        return None
    difference, wanted = without_masks(plain(value), plain(reference))
    width = wanted.shape[-1] if wanted.dim() > 1 else 1
    rows = difference.reshape(-1, width).square().sum(1).sort().values
    kept = len(rows) - 1 - math.ceil(len(rows) / 20)
    return math.sqrt(rows[:kept].sum() / wanted.square().sum()) if 2 * kept > len(rows) else None


def _sites(nodes: Iterable[Node]) -> list[CallSite]:
    return list(dict.fromkeys(CallSite.of(node.call) for node in nodes))


def _is_sound(tensor: torch.Tensor, reference: torch.Tensor | None) -> bool:
    """Minus infinity is how code says "masked"."""
    if is_finite(tensor):
        return True
    if tensor.numel() == 1 or not is_finite(tensor.clamp(min=0)):
        return False
    return reference is None or distance(tensor, reference).difference < math.inf
