"""Decides whether a run is ruinously far from float32, and searches for the lines that make it so."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from ...model.dtypes import HALVES
from ...model.finding import Harm, Trial
from ...model.graph import Node, Value
from ...model.thresholds import THRESHOLDS
from . import flaws
from .facts import MATRIX_OPS, Candidate, Facts, base, is_half, makes_choice

# Errors that say that something broke, and not which rounding broke it.
UNEXPLAINED = ("nonfinite", "precision-exception")

_RUINOUS_IN_GRADIENTS = 0.3
_NOISE = 30.0  # A gradient that is this far off was zero but for rounding.
_MOST_LINES = 4


def explains(candidate: Candidate) -> bool:
    return candidate.severity == "error" and candidate.check not in UNEXPLAINED


def harm(facts: Facts, run: Trial) -> Harm | None:
    """What is wrong with a run. Healthy errors grow with the root of the depth."""
    if facts.recording.made_up_loss and facts.settings.dtype == "float16":
        run = replace(run, finite_gradients=True, grad_error=None)
    if not run.sound:
        scaled = facts.settings.loss_scale > 1 or facts.recording.scaler_steps
        return None if scaled and run.finite_outputs and not run.failure else "breakage"
    halves = [node for node in facts.nodes if node.call.phase == "forward" and node.kind == "op" and is_half(node)]
    products = {(node.call.module, node.call.site) for node in halves if base(node) in MATRIX_OPS}
    allowed = min(2.0, max(1.0, math.sqrt(len(products) / 8)))
    # Between two close scores any rounding may choose the other. That changes a few rows wholly, and is healthy.
    chooses = any(node.call.phase == "forward" and makes_choice(node) for node in facts.nodes)
    error = run.bulk_error if chooses and run.bulk_error is not None else run.output_error
    if (error or 0) > allowed * THRESHOLDS[facts.format].ruinous:
        return "outputs"
    least = max(_RUINOUS_IN_GRADIENTS, THRESHOLDS[facts.format].grad_tolerance)
    return "gradients" if allowed * (1 + chooses) * least < (run.grad_error or 0) < _NOISE else None


def agrees(facts: Facts, run: Trial) -> bool:
    """Whether a run is as near to float32 as healthy code is. What `harm` passes over as noise is no agreement."""
    is_noise = (run.grad_error or 0) >= _NOISE and not plainly_summed(facts)
    dtype, before = facts.format, facts.diagnosis.mixed or Trial()
    keeps_flaw = flaws.of(run, dtype) & flaws.of(before, dtype)
    return run.finite_outputs and harm(facts, run) is None and not is_noise and not keeps_flaw


def plainly_summed(facts: Facts) -> int:
    """How many elements the outputs have, if the loss is only their sum or mean."""
    for output in facts.evidence.outputs:
        readers = facts.downstream(facts.by_id[output.node_id], lambda node: node.kind != "op")
        if output.numel > 1 and any(base(node) in ("sum", "mean") for node in readers):
            return output.numel
    return 0


def search(
    facts: Facts, mixed: Trial, kind: Harm, in_float32: Callable[[list[Node]], Trial]
) -> tuple[list[Node], Trial | None]:
    """The fewest consecutive lines that mend the run in float32, starting as late as possible.

    The last line from which float32 still saves the result is the one that loses it. No nodes: no few lines do.
    """
    by_line: dict[object, list[Node]] = {}
    for node in facts.nodes:
        is_written = node.call.phase == "forward" or (node.call.group and node.call.name[:1].islower())
        if is_written and node.kind in ("op", "cast") and any(map(_is_narrow, (*node.inputs, *node.outputs))):
            by_line.setdefault(node.call.site, []).append(node)
    lines = list(by_line.values())

    def chosen(start: int, end: int) -> list[Node]:
        return [node for line in lines[start:end] for node in line]

    @cache
    def trial(start: int, end: int) -> Trial:
        return in_float32(chosen(start, end))

    def mends(start: int, end: int) -> bool:
        return _mends(mixed, trial(start, end), kind, facts.format)

    count = len(lines)
    if not lines or not mends(0, count):
        return [], None
    start = bisect_left(range(1, count), True, key=lambda index: not mends(index, count))
    end = next((end for end in range(start + 1, min(start + _MOST_LINES, count) + 1) if mends(start, end)), count)
    nodes = chosen(start, end)
    return ([] if _is_most_of_the_model(facts, nodes) else nodes), trial(start, end)


def _is_narrow(value: Value) -> bool:
    return value.dtype in HALVES or value.dtype.startswith("float8")


def _mends(before: Trial, after: Trial, kind: Harm, dtype: str) -> bool:
    if not after.sound or kind == "breakage":
        return after.sound
    if kind == "one gradient":
        off = flaws.off_gradients(before, dtype)
        name = max(off, key=off.__getitem__)
        return after.gradient_errors.get(name, 0.0) < min(off[name], 1.0) / 4
    if kind in ("rows", "changes"):
        return flaws.size(after, kind, dtype) < min(flaws.size(before, kind, dtype), 1.0) / 4
    old, new = (run.output_error if kind == "outputs" else run.grad_error for run in (before, after))
    return new is not None and new < min(old or 0, 1.0) / 4


def _is_most_of_the_model(facts: Facts, nodes: list[Node]) -> bool:
    def layers(among: list[Node]) -> set[str]:
        return {n.call.module for n in among if n.call.phase == "forward" and is_half(n) and base(n) in MATRIX_OPS}

    return len(layers(nodes)) > max(4, len(layers(facts.nodes)) / 2)
