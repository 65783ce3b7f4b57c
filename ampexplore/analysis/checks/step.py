"""The optimizer step: the order of a GradScaler's calls, and what it is asked to unscale."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ...model.dtypes import HALVES
from ...model.evidence import Event
from ...model.graph import GRADIENT_STORE, Node
from ..words import figure, listing
from . import errors
from .facts import Candidate, Facts, base, in_place

CHECKS = ("scaler-half-parameters", "clip-before-unscale", "step-without-unscale", "scaler-order")

_OUT_OF_ORDER = re.compile(
    r"last update\(\)|being called after step|No inf checks were recorded prior|but _\w+ is None"
)


def check(facts: Facts) -> Iterator[Candidate]:
    yield from _refusal(facts)
    events = facts.evidence.events
    ends = [event.position for event in events[1:]] + [len(facts.nodes)]
    has_scaler = any(event.kind in ("unscale_", "step") for event in events)
    scaled: Event | None = None  # The first backward whose gradients are still multiplied by the scale.
    plain: Event | None = None  # A backward whose loss was not scaled.
    losses, is_unscaled = 0, False
    for event, end in zip(events, ends, strict=False):
        if event.kind == "scale":
            losses += 1
        elif event.kind == "backward" and _gradients(facts, event.position, end):
            if is_unscaled:
                yield from _accumulated_after_unscale(facts, event, end)
            elif losses:
                scaled, losses = scaled or event, losses - 1
            elif has_scaler and _reach_a_scaler(facts, event.position, end):
                plain = plain or event
        elif event.kind in ("unscale_", "step"):
            if scaled:
                yield from _clipped(facts, scaled.position, event.position)
            if plain and not facts.failure:
                yield from _never_scaled(facts, plain, event, end)
            scaled, plain, is_unscaled = None, None, event.kind == "unscale_"
        elif event.kind in ("optimizer", "update"):
            if scaled and event.kind == "optimizer":
                yield from _never_unscaled(facts, scaled, event, end)
            scaled, plain, is_unscaled = None, None, False


def _gradients(facts: Facts, start: int, end: int) -> set[str]:
    """The ids of the nodes, up to `end`, whose results are the gradients that a backward at `start` left."""
    found = set()
    for node in facts.nodes[start:end]:
        aliases = (node.kind == "view" or in_place(node)) and node.inputs and node.inputs[0].producer in found
        if aliases or node.call.name == GRADIENT_STORE:
            found.add(node.id)
    return found


def _reach_a_scaler(facts: Facts, start: int, end: int) -> bool:
    """Whether a scaler unscales what this backward has left. A gradient cache's first one reaches no weight."""
    own = _gradients(facts, start, end)
    for node in facts.nodes[end:]:
        if node.inputs and node.inputs[0].producer in own and (node.kind == "view" or in_place(node)):
            own.add(node.id)
        if "unscale" in node.op and not own.isdisjoint(node.reads):
            return True
    return False


def _refusal(facts: Facts) -> Iterator[Candidate]:
    failure = facts.failure
    if failure is None:
        return
    covers = {facts.failure_id}
    if "unscale FP16" in failure.message or (facts.failed and "unscale" in facts.failed.op):
        stores = [
            n for n in facts.nodes if n.call.name == GRADIENT_STORE and n.outputs and n.outputs[0].dtype in HALVES
        ]
        names = listing([n.outputs[0].name.removesuffix(".grad") or "a parameter" for n in stores] or ["a parameter"])
        dtype = stores[0].outputs[0].dtype if stores else "float16"
        yield Candidate(
            "scaler-half-parameters",
            "error",
            f"GradScaler cannot unscale {dtype} gradients, and those of {names} are {dtype} because the parameters "
            "are stored that way.",
            "Keep what is trained in float32. Autocast makes the half-precision copies.",
            stores,
            failure.site,
            "optimizer",
            covers,
            tells_of_failure=True,
        )
    elif "No inf checks were recorded for this optimizer" in failure.message:
        message = f"{errors.quoted(failure)}. None of that optimizer's parameters has a gradient. {_stored(facts)}"
        fix = (
            "Give the optimizer the parameters that the loss depends on, and step it before their gradients are reset."
        )
        yield Candidate(
            "scaler-order", "error", message, fix, [], failure.site, "optimizer", covers, tells_of_failure=True
        )
    elif _OUT_OF_ORDER.search(failure.message) and facts.evidence.events:
        calls = [event.kind for event in facts.evidence.events if event.kind != "optimizer"]
        message = f"{errors.quoted(failure)}. The last calls were: {', '.join(calls[-8:])}."
        fix = "In each step, call the scaler's `scale`, then any `unscale_`, then `step`, and last `update`, once each."
        yield Candidate(
            "scaler-order", "error", message, fix, [], failure.site, "optimizer", covers, tells_of_failure=True
        )


def _stored(facts: Facts) -> str:
    stores = [node for node in facts.nodes if node.call.name == GRADIENT_STORE and node.outputs]
    if not stores:
        return "No gradient was stored in this step."
    names = [node.outputs[0].name.removesuffix(".grad") or "a tensor" for node in stores]
    return f"Backward stored those of {listing(names)}."


def _clipped(facts: Facts, start: int, end: int) -> Iterator[Candidate]:
    gradients = _gradients(facts, start, end)
    for node in facts.nodes[start:end]:
        if node.id not in gradients or not in_place(node) or node.call.phase == "backward":
            continue
        scale, bound = facts.scale_at(node), _bound(facts, node, gradients)
        # A bound that was multiplied by the scale is a documented way to clip scaled gradients.
        if bound is not None and scale > 1 and bound < scale / 16:
            last = node.inputs[-1]  # Those before it are gradients, which may have one element too.
            factor = last.high if len(node.inputs) > len(node.outputs) and last.numel == 1 else None
            harm = f" They shrink to {figure(factor)} of their size." if factor and factor < 1 else ""
            yield Candidate(
                "clip-before-unscale",
                "error" if harm else "warning",
                f"The gradients are clipped while they are still multiplied by the loss scale of {figure(scale)}"
                + (f", so the bound of {figure(bound)} acts as {figure(bound / scale)}." if bound else ".")
                + harm,
                "Call the scaler's `unscale_` before the gradients are clipped.",
                [node],
            )
            return


def _bound(facts: Facts, write: Node, gradients: set[str]) -> float | None:
    """The bound that a write clips to, 0 if it cannot be told, and None if the write does not clip."""
    if base(write).startswith("clamp"):
        return max(map(abs, facts.scalars(write).values()), default=0.0)
    if base(write) not in ("mul", "div"):
        return None
    factors = [value for value in write.inputs if value.producer not in gradients]
    behind = list(facts.upstream(factors, lambda node: node.id not in gradients))
    if not any("norm" in base(node) or base(node) == "sqrt" for node in behind):
        return None
    return next((abs(c) for node in behind if base(node) == "mul" for c in facts.scalars(node).values()), 0.0)


def _never_unscaled(facts: Facts, backward: Event, step: Event, end: int) -> Iterator[Candidate]:
    gradients = _gradients(facts, backward.position, step.position)
    between = facts.nodes[backward.position : step.position]
    by_hand = any(n.call.phase == "forward" and base(n) in ("mul", "div") and gradients & set(n.reads) for n in between)
    readers = [
        node
        for node in facts.nodes[step.position : end]
        if node.call.phase == "optimizer" and gradients & set(node.reads)
    ]
    if readers and not by_hand and (scale := facts.scale_at(readers[0])) != 1:
        yield Candidate(
            "step-without-unscale",
            "error",
            f"The optimizer steps on gradients that are still multiplied by the loss scale of {figure(scale)}, and "
            "nothing checks them for inf.",
            "Take the step with the scaler's `step`, and then call its `update`.",
            readers,
            step.site,
        )


def _never_scaled(facts: Facts, backward: Event, unscale: Event, end: int) -> Iterator[Candidate]:
    gradients = _gradients(facts, backward.position, unscale.position)
    for node in facts.nodes[unscale.position : end]:
        if "unscale" in node.op and gradients & set(node.reads) and (scale := facts.scale_at(node)) != 1:
            yield Candidate(
                "scaler-order",
                "error",
                f"This loss is not scaled, and the scaler divides its gradients by {figure(scale)} all the same.",
                "Pass every loss through the scaler's `scale`.",
                [node],
                backward.site,
                "backward",
            )
            return


def _accumulated_after_unscale(facts: Facts, backward: Event, end: int) -> Iterator[Candidate]:
    for node in facts.nodes[backward.position : end]:
        if node.call.phase == "optimizer":
            return
        if node.call.name == GRADIENT_STORE and in_place(node):
            maker = facts.maker(node.inputs[0])
            if maker and maker.call.phase != "backward" and base(maker) != "zero":
                unscales = [
                    e for e in facts.evidence.events if e.kind == "unscale_" and e.position <= backward.position
                ]
                yield Candidate(
                    "scaler-order",
                    "error",
                    f"The gradients are unscaled here, and the backward at {facts.place(backward.site)} then adds "
                    "scaled ones to them.",
                    "Call unscale_ once, after the last backward of the step.",
                    [node],
                    unscales[-1].site,
                    "optimizer",
                )
                return
