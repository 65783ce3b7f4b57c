"""Runs the program for a stage, and adds the result to the recording."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from torch import fx

from .. import progress
from ..analysis import casts, imitated, links
from ..analysis.words import listing
from ..errors import TorchTooDifferent, resting_on_torch
from ..model.graph import Failure, Stage
from ..model.recording import Recording, stages_of
from ..runtime.internals import frames
from ..runtime.program.outputs import outputs_in, sample_of
from ..runtime.program.program import Program
from ..runtime.program.run import Outcome
from .eager.observer import trace_eager

if TYPE_CHECKING:
    from .compiled.assembly import Assembly

Graphs = dict[str, list[fx.GraphModule]]

_INDUCTOR_NOTE = (
    "This is the graph after inductor's passes, before it fuses ops. Inside a fused kernel, half-precision "
    "intermediates stay in float32 and casts between them do not round, unless "
    "torch._inductor.config.emulate_precision_casts is set."
)


def offered(program: Program) -> set[str]:
    """The compiled stages that can be asked of a program."""
    if program.is_taped:
        return set()
    names = {*stages_of(program.settings.mode), "aot_inference", "inductor"}
    return names | {"compiled_autograd"} if program.settings.mode == "train" else names


def usual(program: Program) -> tuple[str, ...]:
    """Those that a report holds without being asked."""
    return () if program.settings.fake or program.is_taped else stages_of(program.settings.mode)


def add_eager(program: Program, recording: Recording) -> tuple[Program, Outcome]:
    """Also gives the program as it was captured: with the dtype that it used, a fingerprint and a sample."""
    recording.site, recording.has_replay = program.site, program.is_taped
    stage, outcome = trace_eager(program, recording)
    links.link_recomputation(stage)
    add(stage, recording)
    if outcome.exception:
        frames.tidy_traceback(outcome.exception)
    program = replace(program, settings=recording.settings)
    if recording.evidence.device_lost:
        return program, outcome
    sample = {} if program.settings.fake else sample_of(outputs_in(outcome.output))
    return replace(program.fingerprinted(), output_sample=sample), outcome


def add_compiled(name: str, program: Program, recording: Recording) -> Graphs:
    """Capture a stage, and those that come with it."""
    graphs: Graphs = {}
    if name not in (*stages_of(program.settings.mode), "compiled_autograd") and "dynamo" not in recording.stages:
        graphs = add_compiled("dynamo", program, recording)  # Its nodes link to that stage.
    try:
        with progress.shown(f"Capturing {name}") as report, resting_on_torch("This stage"):
            assembly = _assemble(name, program, recording, report)
    except TorchTooDifferent as refusal:
        add(Stage(name, status="failed", failure=Failure(type(refusal).__name__, str(refusal))), recording)
        return graphs | {name: []}
    new = assembly.stages if name in stages_of(program.settings.mode) else assembly.stages[1:]
    for stage in new:
        if stage.name != "dynamo":
            stage.notes += program.compile_options.notes(uses_table=name != "inductor")
        if recording.lines_on_cpu:
            places = listing([recording.place(site) for site in recording.lines_on_cpu])
            stage.notes.append(
                f"At {places} the code keeps tensors on the CPU. This stage casts them like any others, which the "
                "real device would not, so take those dtypes from the eager stage."
            )
        if program.form_has_changed():
            stage.notes.append(
                "The dtypes, shapes or train/eval state of the model or inputs have changed since the "
                "eager stage ran. This stage shows them as they are now."
            )
        add(stage, recording)
    return graphs | {stage.name: assembly.modules[stage.name] for stage in new}


def _assemble(name: str, program: Program, recording: Recording, report: Callable[[str], None]) -> Assembly:
    """These modules reach deep into torch. They are imported here, so that the eager stage does not rest on them."""
    from .compiled.assembly import Assembly, BackwardAssembly
    from .compiled.backend import compile_and_run

    mode, paths = program.settings.mode, program.names.paths_by_id()
    assembly: Assembly
    if name == "compiled_autograd":
        from .compiled.compiled_autograd import NOTE, compile_backward

        assembly = BackwardAssembly(compile_backward(program, report), ("dynamo", name), recording, paths)
        note = NOTE
    elif name == "inductor":
        compilation = compile_and_run(program, mode, report, with_inductor=True)
        assembly = Assembly(compilation, ("dynamo", name), recording, paths)
        note = _INDUCTOR_NOTE
    else:
        mode = mode if name in stages_of(mode) else "no_grad"
        return Assembly(compile_and_run(program, mode, report), stages_of(mode), recording, paths)
    if assembly.stages[1].nodes:
        assembly.stages[1].notes.append(note)
    return assembly


def add(stage: Stage, recording: Recording) -> None:
    recording.add(stage)
    frames.collect_sources(stage, recording.sources)
    imitated.mark(stage, recording)
    casts.explain(stage, recording)
