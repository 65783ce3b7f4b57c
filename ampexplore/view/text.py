"""What `print(run)` shows, in ASCII so that any terminal can."""

from __future__ import annotations

from collections import Counter, defaultdict

from ..analysis import fallback, words
from ..analysis.casts import operands
from ..model.dtypes import short
from ..model.graph import Stage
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
        lines.append(f"Captured on first use: {', '.join(waiting)}")
    lines += _changes(recording, eager)
    if recording.settings.fake and (saved := saved_by_module(recording, eager)):
        lines += ["", *saved]
    if recording.notes:
        lines += ["", *(_wrapped(note, "") for note in recording.notes)]
    return "\n".join(lines)


def fallback_lines(recording: Recording) -> list[str]:
    return [display.wrapped(note), ""] if (note := fallback.of(recording)) else []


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
    """Stages of one compilation share their remarks, so each is said once."""
    ops = [node for node in stage.nodes if node.kind != "placeholder"]
    phases = Counter(node.call.phase for node in ops)
    graphs = len({node.call.graph for node in ops})
    head = words.count(len(ops), "op") + (f" in {graphs} graphs" if graphs > 1 else "")
    if len(phases) > 1:
        head += f" ({', '.join(f'{number:,} {phase}' for phase, number in phases.items())})"
    if stage.status in ("failed", "skipped"):
        head = f"{stage.status}" + (f" after {head}" if ops else "")
    results = Counter(node.outputs[0].dtype for node in ops if node.outputs)
    facts = [
        results and "results: " + ", ".join(f"{number:,} {dtype}" for dtype, number in results.most_common()),
        (reasons := wording.reasons_line(ops)) and f"precision changes: {reasons}",
        wording.saved_line(stage) or (not recording.settings.fake and "".join(saved_by_module(recording, stage)[:1])),
    ]
    remarks = list(stage.notes)
    if stage.failure and stage.name != "eager":
        remarks.insert(0, f"{wording.failure_headline(recording, stage)}: {stage.failure.message}")
    remarks += [f"Graph break at {recording.place(b.site)}: {b.reason}" for b in stage.breaks[:_MOST_BREAKS]]
    if len(stage.breaks) > _MOST_BREAKS:
        remarks.append(f"{len(stage.breaks) - _MOST_BREAKS} more graph breaks: see graph_breaks().")
    fresh = [remark for remark in remarks if remark not in said]
    if remarks and not fresh and not ops:
        fresh = [remarks[0] if len(remarks[0]) < display.WIDTH else "For the reason above."]
    said.update(remarks)
    return [f"{stage.name}: {head}", *(_wrapped(str(fact), "  ") for fact in (*facts, *fresh) if fact)]


def _changes(recording: Recording, stage: Stage) -> list[str]:
    """Forward's changes of precision by line. Those that no one asked for come first."""
    sites = defaultdict(set)
    for node in stage.nodes:
        if node.call.phase == "forward" and wording.changes_precision(node):
            after = node.outputs[0].dtype
            before = next((value.dtype for value in operands(node) if value.dtype != after), None)
            if before:
                change = f"{short(before)} -> {short(after)}"
                sites[node.reason, change, node.call.name, recording.place(node.call.site)].add(node.call)
    if not sites:
        return []
    ranked = sorted(sites.items(), key=lambda item: (item[0][0] != "promotion", -len(item[1])))
    rows = [(*map(str, key), f"x{len(calls)}" if len(calls) > 1 else "") for key, calls in ranked[:_MOST_SITES]]
    lines = display.as_lines([display.Table(rows)])
    if len(ranked) > _MOST_SITES:
        lines.append(f"  and {len(ranked) - _MOST_SITES} more: see table()")
    return ["", "Where precision changes in forward:", *lines]
