"""What `print(run)` shows, in ASCII so that any terminal can."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ..analysis import fallback, words
from ..analysis.casts import operands
from ..model.dtypes import short
from ..model.graph import Call, Node, Stage
from ..model.recording import Recording
from . import display, findings, wording
from .saved import saved_by_module

_MOST_SITES = 8
_MOST_BREAKS = 5


def summary(recording: Recording, offered: tuple[str, ...]) -> str:
    eager = recording.stages["eager"]
    lines = [
        *fallback_lines(recording),
        *_failure(recording, eager),
        *findings.text_lines(recording),
        f"{recording.title}: {wording.settings_line(recording)}",
        "",
    ]
    said = {fallback.of(recording) or ""}
    for stage in recording.stages.values():
        lines += _stage(recording, stage, said)
    if waiting := [name for name in offered if name not in recording.stages]:
        lines.append(f"Not captured until you ask for them: {', '.join(waiting)}")
    lines += _changes(recording, eager)
    if recording.settings.fake and (saved := saved_by_module(recording, eager)):
        lines += ["", *saved]
    if recording.notes:
        lines += ["", *(_wrapped(note, "") for note in recording.notes)]
    return "\n".join(lines)


def fallback_lines(recording: Recording) -> list[str]:
    note = fallback.of(recording)
    return [display.wrapped(note), ""] if note else []


def _wrapped(text: str, indent: str) -> str:
    return "\n".join(display.wrapped(line, indent) for line in text.splitlines())


def _failure(recording: Recording, stage: Stage) -> list[str]:
    if stage.failure is None:
        return []
    lines = [wording.failure_headline(recording, stage), _wrapped(stage.failure.message, "  ")]
    if stage.failure.node_id:
        lines.append(_wrapped(wording.failing_operands(recording, recording.by_id[stage.failure.node_id]), "  "))
    return [*lines, ""]


def _stage(recording: Recording, stage: Stage, said: set[str]) -> list[str]:
    """Describe one stage. Stages of one compilation share their remarks, so those in `said` are not said again."""
    ops = [node for node in stage.nodes if node.kind != "placeholder"]
    remarks = _remarks(recording, stage)
    fresh = [remark for remark in remarks if remark not in said]
    if remarks and not fresh and not ops:  # An empty stage must say why it is.
        fresh = [remarks[0] if len(remarks[0]) < display.WIDTH else "For the reason above."]
    said.update(remarks)
    details = [*_facts(recording, stage, ops), *fresh]
    return [f"{stage.name}: {_size(stage, ops)}", *(_wrapped(detail, "  ") for detail in details if detail)]


def _size(stage: Stage, ops: list[Node]) -> str:
    """As "13 ops (5 forward, 8 backward)"."""
    size = words.count(len(ops), "op")
    graphs = {node.call.graph for node in ops}
    if len(graphs) > 1:
        size += f" in {len(graphs)} graphs"
    phases = Counter(node.call.phase for node in ops)
    if len(phases) > 1:
        size += f" ({_counted(phases.items())})"
    if stage.status in ("failed", "skipped"):
        return f"{stage.status} after {size}" if ops else stage.status
    return size


def _facts(recording: Recording, stage: Stage, ops: list[Node]) -> list[str]:
    facts = []
    results = Counter(node.outputs[0].dtype for node in ops if node.outputs)
    if results:
        facts.append(f"results: {_counted(results.most_common())}")
    if reasons := wording.reasons_line(ops):
        facts.append(f"precision changes: {reasons}")
    if saved := wording.saved_line(stage):
        facts.append(saved)
    elif not recording.settings.fake:  # The summary of a fake capture has the whole list further down.
        facts += saved_by_module(recording, stage)[:1]
    return facts


def _counted(counts: Iterable[tuple[str, int]]) -> str:
    return ", ".join(f"{number:,} {name}" for name, number in counts)


def _remarks(recording: Recording, stage: Stage) -> list[str]:
    remarks = []
    if stage.failure and stage.name != "eager":
        remarks.append(f"{wording.failure_headline(recording, stage)}: {stage.failure.message}")
    remarks += stage.notes
    remarks += [f"Graph break at {recording.place(one.site)}: {one.reason}" for one in stage.breaks[:_MOST_BREAKS]]
    if len(stage.breaks) > _MOST_BREAKS:
        remarks.append(f"{len(stage.breaks) - _MOST_BREAKS} more graph breaks: see graph_breaks().")
    return remarks


class _ChangeOnLine(NamedTuple):
    reason: str
    dtypes: str
    call: str
    place: str


def _changes(recording: Recording, stage: Stage) -> list[str]:
    """List forward's changes of precision by line. Those that no one asked for come first."""
    calls: dict[_ChangeOnLine, set[Call]] = defaultdict(set)
    for node in stage.nodes:
        if node.call.phase != "forward" or not wording.changes_precision(node):
            continue
        after = node.outputs[0].dtype
        before = next((value.dtype for value in operands(node) if value.dtype != after), None)
        if before:
            dtypes = f"{short(before)} -> {short(after)}"
            calls[_ChangeOnLine(str(node.reason), dtypes, node.call.name, recording.place(node.call.site))].add(
                node.call
            )
    if not calls:
        return []
    ranked = sorted(calls, key=lambda change: (change.reason != "promotion", -len(calls[change])))
    rows = []
    for change in ranked[:_MOST_SITES]:
        times = len(calls[change])
        rows.append([*change, f"x{times}" if times > 1 else ""])
    lines = display.as_lines([display.Table(rows)])
    if len(ranked) > _MOST_SITES:
        lines.append(f"  and {len(ranked) - _MOST_SITES} more: see table()")
    return ["", "Where precision changes in forward:", *lines]
