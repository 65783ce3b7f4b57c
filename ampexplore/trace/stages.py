"""Runs the program for a stage, and adds the result to the recording."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from torch import fx

from ..analysis import casts, links
from ..model.graph import Stage
from ..model.recording import Recording
from . import frames
from .compiled import Compilation, compile_and_run
from .eager import trace_eager
from .fx_reader import BackwardReader, DynamoReader, ForwardReader
from .program import Outcome, Program

Graphs = dict[str, list[fx.GraphModule]]


def stages_of(mode: str) -> tuple[str, ...]:
    """The compiled stages that one compilation in this mode gives."""
    return ("dynamo", "aot_forward", "aot_backward") if mode == "train" else ("dynamo", "aot_inference")


def add_eager(program: Program, recording: Recording) -> Outcome:
    stage, outcome = trace_eager(program)
    links.link_recomputation(stage)
    _add(stage, recording)
    if outcome.exception:
        frames.tidy_traceback(outcome.exception)
    program.note_form()
    return outcome


def add_compiled(
    name: str, program: Program, recording: Recording, progress: Callable[[str], None]
) -> Graphs:
    """Capture a stage, and those that come with it."""
    own_mode = program.settings.mode
    mode = own_mode if name in stages_of(own_mode) else "no_grad"
    graphs: Graphs = {}
    if mode != own_mode and "dynamo" not in recording.stages:
        graphs = add_compiled("dynamo", program, recording, progress)
    compilation = compile_and_run(program, mode, progress)
    stages, found = _read(compilation, mode, program, recording)
    for stage in stages:
        if stage.name not in recording.stages:
            _judge(stage, compilation, found[stage.name])
            if program.form_has_changed():
                stage.notes.append(
                    "The dtypes, shapes or train/eval state of the model or inputs have changed since the "
                    "eager stage ran. This stage shows them as they are now."
                )
            _add(stage, recording)
            graphs[stage.name] = found[stage.name]
    return graphs


def _add(stage: Stage, recording: Recording) -> None:
    recording.add(stage)
    frames.collect_sources(stage, recording.sources)
    casts.explain(stage, recording)


def _read(
    compilation: Compilation, mode: str, program: Program, recording: Recording
) -> tuple[list[Stage], Graphs]:
    stages = dynamo, forward, *rest = [Stage(name) for name in stages_of(mode)]
    found: Graphs = {stage.name: [] for stage in stages}
    paths, eager = program.names.paths_by_id(), recording.stages["eager"]
    readers = [DynamoReader(dynamo, g, i, program.settings, paths) for i, g in enumerate(compilation.graphs)]
    for reader in reversed(readers):
        reader.finish()
    links.link_dynamo(dynamo, eager)
    aot: list[ForwardReader] = []
    for reader in readers:
        found["dynamo"].append(reader.graph.dynamo)
        if reader.graph.forward is not None:
            aot.append(ForwardReader(forward, reader.graph.forward, reader))
            found[forward.name].append(reader.graph.forward)
    for reader_ in list(aot):
        if rest and (module := reader_.graph.backward) is not None:
            aot.append(BackwardReader(rest[0], module, reader_))
            found["aot_backward"].append(module)
    sources = {node: source for reader in aot for node, source in reader.sources.items()}
    # A training capture's inference graph comes from a second run of dynamo, which is not a stage.
    shown = _same_nodes(dynamo, recording.stages["dynamo"]) if "dynamo" in recording.stages else None
    for node, source in sources.items():
        twin = source if shown is None else shown.get(source)
        node.source_id = twin.id if twin else None
    for stage in stages[1:]:
        links.link_aot(stage, sources, eager)
    culprits = [
        r.nodes[compilation.failed_node] for r in (*readers, *aot) if compilation.failed_node in r.nodes
    ]
    if culprits and (failure := compilation.failure):
        failure.site = culprits[0].call.site
        for node in (culprits[0], sources.get(culprits[0]) if failure.phase == "forward" else None):
            if node:
                node.error = f"{failure.kind}: {failure.message}"
    return stages, found


def _same_nodes(ours: Stage, theirs: Stage) -> dict:
    named = {node.outputs[0].name: node for node in theirs.nodes if node.kind == "placeholder"}
    inputs = {node: named.get(node.outputs[0].name) for node in ours.nodes if node.kind == "placeholder"}
    return inputs | links.match_calls(ours, theirs)


def _judge(stage: Stage, compilation: Compilation, modules: list[fx.GraphModule]) -> None:
    """Say how the stage ended. An empty one is never a success."""
    graphs, failure = compilation.graphs, compilation.failure
    stage.breaks = list(compilation.breaks)
    if failure and failure.phase == "backward" and stage.name != "aot_backward":
        failure = None
    if stage.name != "dynamo":
        failure = next((graph.aot_failure for graph in graphs if graph.aot_failure), failure)
    has_ops = any(node.kind != "placeholder" for node in stage.nodes)
    if failure:
        culprit = next((node.id for node in stage.nodes if node.error), None)
        stage.status, stage.failure = "failed", replace(failure, node_id=culprit)
        if has_ops:
            stage.notes.append("The graphs that were traced before the error are shown.")
    elif stage.name == "aot_backward" and not modules and any(graph.forward for graph in graphs):
        stage.status = "empty"
        stage.notes.append(
            "No compiled tensor op ran that needs a gradient, so AOTAutograd made no backward graph."
            if _any_op(compilation)
            else "No tensor op ran."
        )
    elif not has_ops and compilation.loose_ops:
        why = compilation.breaks[0].reason if compilation.breaks else "it found no frame that it could trace"
        stage.status = "skipped"
        stage.notes.append(
            f"Dynamo skipped this code, which would run eagerly under torch.compile. Why: {why}"
        )
    elif not has_ops:
        stage.status = "empty"
        stage.notes.append("No tensor op ran.")
    elif compilation.loose_ops:
        stage.notes.append(f"{compilation.loose_ops} eager ops ran outside these graphs, at graph breaks.")
    for index, graph in enumerate(graphs if has_ops else ()):
        if graph.runs > 1:
            stage.notes.append(
                f"Graph {index} ran {graph.runs} times; its modules and links are the first run's."
            )
        if stage.name == "aot_forward" and graph.forward and graph.backward is None:
            stage.notes.append(f"Nothing in graph {index} needs a gradient, so it is an inference graph.")


def _any_op(compilation: Compilation) -> bool:
    return any(
        node.op == "call_function" for g in compilation.graphs if g.forward for node in g.forward.graph.nodes
    )
