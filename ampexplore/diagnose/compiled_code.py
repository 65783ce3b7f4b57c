"""The part of a diagnosis that compares the compiled code with the eager code."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch

from ..analysis.accuracy import line_of
from ..analysis.checks import compiler, errors
from ..analysis.coarseness import judged_as
from ..analysis.masks import Masks
from ..analysis.words import listing
from ..errors import DEVICE_IS_FULL, NoRoom
from ..model.diff import Difference
from ..model.finding import Diagnosis, Trial
from ..model.recording import Recording, stages_of
from ..recorder import stages
from ..recorder.compiled.assembly import Assembly
from ..recorder.compiled.backend import compile_and_run
from ..recorder.compiled.fake_kernels import wrong_fakes
from ..rerun.rerun import Rerun, outputs_in
from ..runtime.internals import frames
from ..runtime.internals.compiler import aot_settings, has_aot_setting
from ..runtime.memory import host
from ..runtime.program.program import Program
from ..runtime.program.run import Outcome
from .judge import Judge
from .miscompilation import CompiledRuns
from .reruns import Reruns, as_comparable


def compare_compiled(
    program: Program, recording: Recording, eager: Rerun | None, diagnosis: Diagnosis, report: Callable[[str], None]
) -> None:
    """Compile the code, compare it with the `eager` run, and add what that shows to `diagnosis`.

    If the user compiles only a part, so does this, since AOT's backward depends on where that part begins.
    """
    fn, program = program.fn, as_comparable(program, recording)
    reruns, diagnosis.wrong_fakes = Reruns(program, recording, report), wrong_fakes(recording)
    if recording.uses_compile and not program.was_compiled:
        # torch.compile unwraps what it is given, so the barrier must lie one call deeper.
        uncompiled = torch.compiler.disable(lambda *args, **kwargs: fn(*args, **kwargs))
        program = replace(program, fn=lambda *args, **kwargs: uncompiled(*args, **kwargs))
    diagnosis.compiled, diagnosis.differences = _compiled(program, recording, eager, report)
    if places := compiler.miscast_on_cpu(recording, diagnosis.differences):
        diagnosis.compiled, diagnosis.differences = None, []
        diagnosis.incomplete.append(
            f"The compiled code: {listing(places)} computes on the CPU, which imitated rules follow only in eager mode."
        )
        return
    if any(map(compiler.is_demoted, diagnosis.differences)) and has_aot_setting("backward_pass_autocast"):
        with aot_settings(backward_pass_autocast="off"):
            trial, differences = _compiled(program, recording, eager, report)
        diagnosis.backward_setting_helps = trial.sound and not any(map(compiler.is_demoted, differences))
    if eager and compiler.draws_numbers(recording):
        diagnosis.compiled.deviations = []
        if not recording.uses_compile:
            diagnosis.unchecked.append("The compiled values: the code draws random numbers.")
    if not recording.uses_compile:
        diagnosis.unchecked.append("A compiler backend: only AOTAutograd ran. Capture torch.compile(model) to run one.")
    elif eager is None or eager.exception:
        diagnosis.unchecked.append("Your compiler backend: there are no eager results to compare it with.")
    else:
        _run_backend(reruns, eager, diagnosis)


def _against(eager: Rerun, recording: Recording) -> Judge:
    return Judge(replace(eager, changes={}), judged_as(recording), Masks(recording))


def _run_backend(reruns: Reruns, eager: Rerun, diagnosis: Diagnosis) -> None:
    """Run the user's own backend. What it gives takes the place of what AOTAutograd's graphs gave."""
    compiled = CompiledRuns(reruns)
    trial, is_imitated = _against(eager, reruns.recording).glance(compiled.compiled), reruns.program.settings.imitated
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
        frames.add_sources({fault.site and line_of(fault.site)}, reruns.recording.sources)
    else:
        trial.deviations = []  # Rounding explains them, or other random numbers.
    diagnosis.compiled = trial
    diagnosis.checked.append("The results of the code as your backend compiles it, against the eager ones.")


def _compiled(
    program: Program, recording: Recording, eager: Rerun | None, report: Callable[[str], None]
) -> tuple[Trial, list[Difference]]:
    result, mode = Rerun(), program.settings.mode
    wanted = eager.gradients if eager and not eager.ran_own_backward else {}

    def collect(outcome: Outcome) -> None:
        kept = host.stored if program.room.stores_on_host else lambda tensor: tensor
        result.outputs = {name: kept(tensor) for name, tensor in outputs_in(outcome.output).items()}
        for leaf, (name, _) in program.names.named():
            if name in wanted and leaf.is_leaf and leaf.grad is not None:
                result.gradients[name] = kept(leaf.grad.detach() / program.settings.loss_scale)
        host.wait_for_copies()

    compilation = compile_and_run(program, mode, report, collect if eager else lambda _: None)
    if errors.is_out_of_memory(compilation.failure):
        raise NoRoom(DEVICE_IS_FULL)
    trial = Trial(compilation.failure)
    if eager and not compilation.failure:
        shared = {name: wanted[name] for name in result.gradients}
        trial = _against(replace(eager, gradients=shared), recording).glance(result)
    # These stages may be of a part of the code, so they are kept apart from the capture's own.
    apart = replace(recording, stages={}, by_id={})
    apart.add(recording.stages["eager"])
    for stage in Assembly(compilation, stages_of(mode), apart, program.names.paths_by_id()).stages:
        stages.add(stage, apart)
    found = compiler.dtype_differences(apart)
    return trial, [replace(one, b=one.b and replace(one.b, node_id=None)) for one in found]
