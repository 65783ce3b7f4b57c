"""Gradients that float16 flushes to zero, followed to the parameters that go without."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

from ...model.dtypes import FLOAT16_TINY
from ...model.graph import GRADIENT_STORE, Node
from ..compute import read_values
from ..words import figure, listing
from .facts import MATRIX_OPS, Candidate, CandidateFix, Facts, base, floats

CHECKS = ("gradient-underflow",)

_STARVED = 8 * FLOAT16_TINY  # The greatest element keeps three bits at most.
_FAINT = 64 * FLOAT16_TINY
_ROOMY = 2.0**10  # Where a loss scale should put the greatest gradient.


def check(facts: Facts) -> Iterator[Candidate]:
    backward = [node for node in facts.nodes if node.call.phase == "backward" and floats(node.outputs)]
    halves = [node for node in backward if node.outputs[0].dtype == "float16" and node.outputs[0].max_abs is not None]
    if not halves or any(value.nonfinite for node in halves for value in node.outputs):
        return
    starved, noise = _starved(facts, backward)
    stores = [node for node in backward if node.call.name == GRADIENT_STORE]
    victims: dict[Node, list[Node]] = defaultdict(list)
    mixed = facts.diagnosis.mixed
    # Flushed terms need not harm their sum, and a gradient that is zero but for rounding has nothing to lose.
    cleared = {found.name for found in mixed.of_kind("gradient") if not found.is_off} if mixed else set()
    for store in stores:
        if store.id in starved:
            victims[starved[store.id]].append(store)
    for origin, flushed in victims.items():
        lost = [store for store in flushed if store.outputs[0].name.removesuffix(".grad") not in cleared]
        if lost and (any(len(store.outputs[0].shape) > 1 for store in flushed) or len(flushed) == len(stores)):
            names = listing([store.outputs[0].name.removesuffix(".grad") or "a parameter" for store in lost])
            nothing = not any(store.outputs[0].max_abs for store in lost)
            candidate = _candidate(
                facts, origin, halves, f"The gradients of {names} are {'all zero' if nothing else 'mostly lost'}."
            )
            candidate.severity = (
                "note" if facts.recording.made_up_loss else "error" if 2 * len(lost) >= len(stores) else "warning"
            )
            candidate.nodes += lost
            yield candidate
    faint = (n for n in halves if n.kind != "view" and n.id not in noise and 0 < (n.outputs[0].typical or 0) < _FAINT)
    is_cleared = mixed is not None and mixed.grad_error is not None and mixed.is_healthy
    if not (victims or is_cleared or facts.recording.made_up_loss) and (first := next(faint, None)):
        candidate = _candidate(facts, first, halves, "Smaller elements lose their digits or become zero.")
        candidate.if_harmed = "warning"
        yield candidate


def _starved(facts: Facts, backward: list[Node]) -> tuple[dict[str, Node], set[str]]:
    """For each node that has only flushed gradients, where they were flushed; and those that carry no signal."""
    starved: dict[str, Node] = {}
    noise: set[str] = set()
    for node in backward:
        if node.id not in facts.gradients:
            noise.add(node.id)
            continue
        gradients = [value for value in floats(read_values(node)) if value.producer in facts.gradients]
        peak = floats(node.outputs)[0].max_abs or 0
        incoming = max((value.max_abs or 0 for value in gradients), default=0.0)
        is_flushed = node.outputs[0].dtype == "float16" and node.kind != "view" and peak <= _STARVED
        cancels = base(node) in ("add", "sub", "sum") or "softmax" in base(node) or "norm" in base(node)
        signals = [value.producer or "" for value in gradients if value.producer not in noise]
        if signals and all(signal in starved for signal in signals):
            starved[node.id] = starved[signals[0]]
        elif (gradients and not signals) or (cancels and peak < 1e-4 * incoming):
            noise.add(node.id)
        elif is_flushed and 0 < _expected(facts, node, incoming) < 1e-4:
            starved[node.id] = node
    return starved, noise


def _expected(facts: Facts, node: Node, incoming: float) -> float:
    """A bound on what an op would have given with room to spare."""
    sizes = [value.max_abs or 0 for value in floats(read_values(node))]
    constants = [abs(value) for value in facts.scalars(node).values()]
    if base(node) == "mul" or base(node) in MATRIX_OPS:
        return math.prod(sizes) * math.prod(constants)
    if base(node) == "div" and sizes:
        return sizes[0] / max([*sizes[1:], *constants, 1e-30])
    return max(sizes, default=0.0) if node.kind == "cast" else incoming


def _candidate(facts: Facts, node: Node, halves: list[Node], consequence: str) -> Candidate:
    source = node.inputs[-1] if node.kind == "cast" else node.outputs[0]
    scale = facts.scale_at(node)
    scaled = (other.outputs[0].max_abs or 0 for other in halves if other.id in facts.gradients)  # Not activations.
    greatest = max(*scaled, source.max_abs or 0, FLOAT16_TINY)
    better = scale * 2.0 ** min(20, math.floor(math.log2(_ROOMY / greatest)))
    size = f"is near {figure(source.typical)}" if source.typical else "falls to zero"
    given = f"under a loss scale of {figure(scale)}" if scale != 1 else "with no loss scale"
    if better <= scale:
        fix = (
            "No loss scale has room for both this gradient and the greatest. Use bfloat16, or keep this part in "
            "float32."
        )
    elif scale != 1:
        fix = f"Raise the loss scale to about {figure(better)}, or use bfloat16."
    else:
        fix = (
            f"Scale the loss, by about {figure(better)} here, as a `torch.amp.GradScaler` does. If you do already, "
            "pass loss_scale=."
        )
    return Candidate(
        "gradient-underflow",
        "note",
        f"The gradient {size} in {facts.name(node)}, {given}, and the least float16 is {figure(FLOAT16_TINY)}. "
        f"{consequence}{' The loss is made up.' if facts.recording.made_up_loss else ''}",
        fix,
        [node],
        to_try=CandidateFix("loss_scale", scale=better) if better > scale else None,
    )
