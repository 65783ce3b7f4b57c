"""Runs the program for a stage, and adds the result to the recording."""

from __future__ import annotations

from collections.abc import Callable

from torch import fx

from .. import progress
from ..analysis import casts, imitated, links
from ..model.graph import Stage
from ..model.recording import Recording
from . import frames, inductor
from .assembly import Assembly, BackwardAssembly, stages_of
from .compiled import compile_and_run
from .compiled_autograd import compile_backward
from .eager import trace_eager
from .program import Outcome, Program

Graphs = dict[str, list[fx.GraphModule]]

_NOTES = {
    "compiled_autograd": "Forward ran eagerly. Compiled autograd captured its backward, shown here as ATen ops.",
    "inductor": inductor.NOTE,
}


def offered(program: Program) -> set[str]:
    """The compiled stages that can be asked of a program."""
    mode = program.settings.mode
    return {*stages_of(mode), "aot_inference", "inductor", *["compiled_autograd"] * (mode == "train")}


def usual(program: Program) -> tuple[str, ...]:
    """Those that a report holds without being asked."""
    return () if program.settings.fake else stages_of(program.settings.mode)


def add_eager(program: Program, recording: Recording) -> Outcome:
    recording.site = program.site
    stage, outcome = trace_eager(program, recording)
    links.link_recomputation(stage)
    _add(stage, recording)
    if outcome.exception:
        frames.tidy_traceback(outcome.exception)
    program.note_form()
    return outcome


def add_compiled(name: str, program: Program, recording: Recording) -> Graphs:
    """Capture a stage, and those that come with it."""
    graphs: Graphs = {}
    if name not in (*stages_of(program.settings.mode), "compiled_autograd") and "dynamo" not in recording.stages:
        graphs = add_compiled("dynamo", program, recording)  # Its nodes link to that stage.
    with progress.shown(f"Capturing {name}") as report:
        assembly = _assemble(name, program, recording, report)
    new = assembly.stages if name in stages_of(program.settings.mode) else assembly.stages[1:]
    for stage in new:
        if stage.name != "dynamo":
            stage.notes += program.compile_options.notes(uses_table=name != "inductor")
        stage.notes += [_NOTES[name]] if name in _NOTES and stage.nodes else []
        if program.form_has_changed():
            stage.notes.append(
                "The dtypes, shapes or train/eval state of the model or inputs have changed since the "
                "eager stage ran. This stage shows them as they are now."
            )
        _add(stage, recording)
    return graphs | {stage.name: assembly.modules[stage.name] for stage in new}


def _assemble(name: str, program: Program, recording: Recording, report: Callable[[str], None]) -> Assembly:
    mode, paths = program.settings.mode, program.names.paths_by_id()
    if name == "compiled_autograd":
        return BackwardAssembly(compile_backward(program, report), ("dynamo", name), recording, paths)
    if name == "inductor":
        return Assembly(compile_and_run(program, mode, report, with_inductor=True), ("dynamo", name), recording, paths)
    mode = mode if name in stages_of(mode) else "no_grad"
    return Assembly(compile_and_run(program, mode, report), stages_of(mode), recording, paths)


def _add(stage: Stage, recording: Recording) -> None:
    recording.add(stage)
    frames.collect_sources(stage, recording.sources)
    imitated.mark(stage, recording)
    casts.explain(stage, recording)
