"""Runs the program for a stage, and adds the result to the recording."""

from __future__ import annotations

from torch import fx

from .. import progress
from ..analysis import casts, imitated, links
from ..model.graph import Stage
from ..model.recording import Recording
from . import frames
from .assembly import Assembly, stages_of
from .compiled import compile_and_run
from .eager import trace_eager
from .program import Outcome, Program

Graphs = dict[str, list[fx.GraphModule]]


def offered(program: Program) -> set[str]:
    """The compiled stages that can be asked of a program."""
    return {*stages_of(program.settings.mode), "aot_inference"}


def usual(program: Program) -> tuple[str, ...]:
    """Those that a report holds without being asked."""
    return () if program.settings.fake else stages_of(program.settings.mode)


def add_eager(program: Program, recording: Recording) -> Outcome:
    stage, outcome = trace_eager(program, recording)
    links.link_recomputation(stage)
    _add(stage, recording)
    if outcome.exception:
        frames.tidy_traceback(outcome.exception)
    program.note_form()
    return outcome


def add_compiled(name: str, program: Program, recording: Recording) -> Graphs:
    """Capture a stage, and those that come with it."""
    own_mode, graphs = program.settings.mode, {}
    mode = own_mode if name in stages_of(own_mode) else "no_grad"
    if mode != own_mode and "dynamo" not in recording.stages:
        graphs = add_compiled("dynamo", program, recording)  # Its nodes link to that stage.
    with progress.shown(f"Capturing {name}") as report:
        assembly = Assembly(compile_and_run(program, mode, report), mode, recording, program.names.paths_by_id())
    new = [stage for stage in assembly.stages if stage.name not in recording.stages]
    for stage in new:
        if program.form_has_changed():
            stage.notes.append(
                "The dtypes, shapes or train/eval state of the model or inputs have changed since the "
                "eager stage ran. This stage shows them as they are now."
            )
        _add(stage, recording)
    return graphs | {stage.name: assembly.modules[stage.name] for stage in new}


def _add(stage: Stage, recording: Recording) -> None:
    recording.add(stage)
    frames.collect_sources(stage, recording.sources)
    imitated.mark(stage, recording)
    casts.explain(stage, recording)
