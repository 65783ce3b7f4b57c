"""A gradient that does not follow the loss scale, and is then divided by it all the same."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ...model.graph import GRADIENT_STORE, GRADIENT_SUM, Node
from ..words import figure, percent
from .facts import Candidate, Facts, base, floats, in_place

CHECKS = ("gradient-ignores-scale",)


def check(facts: Facts) -> Iterator[Candidate]:
    if (found := facts.diagnosis.unscaled) is None:
        return
    node = facts.by_id.get(found.node_id or "")
    is_edit = node is not None and node.call.phase != "backward"
    harm = (
        f"With the loss scale of {figure(found.scale)}, the {'change' if is_edit else 'gradient'} of {found.name} is "
        f"{percent(found.error)} away from what it is with none, even in float32."
    )
    if node and is_edit:
        cause = f"What {facts.name(node)} does to the gradients here depends on the loss scale."
        fix = "Let the scaler's `unscale_` take the scale out, once, and change the gradients only after that."
    elif node and node.id not in facts.gradients:
        cause = (
            "Backward hands on a gradient that is not made from the one that it gets, so the scale never reaches it."
        )
        fix = "Multiply it by the gradient that backward gets."
    else:
        what = facts.name(node) if node else "some code in backward"
        cause = f"The gradient is still multiplied by the loss scale here, and {what} does not pass that factor on."
        fix = "Multiply its bounds and constants by the scaler's `get_scale()`, or move it to after its `unscale_`."
    yield Candidate(
        CHECKS[0], "error", f"{cause} {harm}", fix, [node] if node else [], phase=None if is_edit else "backward"
    )


def scale_in_doubt(facts: Facts) -> float | None:
    """The loss scale, if it is one throughout, and code that is not torch's own works on the gradients."""
    scales = {step.scale for step in facts.recording.scaler_steps} or {facts.settings.loss_scale}
    is_skipped = any(step.skipped for step in facts.recording.scaler_steps)
    if is_skipped or len(scales) > 1 or scales == {1.0}:
        return None
    return scales.pop() if any(map(_is_written, facts.nodes)) or edits_of_gradients(facts) else None


def edits_of_gradients(facts: Facts) -> list[Node]:
    """The writes of the user's own code into gradients, between backward and the step of a GradScaler."""
    stores = {node.id for node in facts.nodes if node.call.name == GRADIENT_STORE}
    edits = []
    for node in facts.nodes if facts.recording.scaler_steps else ():
        if (node.kind == "view" or in_place(node)) and node.inputs and node.inputs[0].producer in stores:
            stores.add(node.id)
            if node.kind != "view" and node.call.phase != "backward" and not node.call.routine:
                edits.append(node)
    return [node for node in edits if base(node) != "zero"]


def likeliest_edit(facts: Facts) -> Node | None:
    """An edit that only multiplies passes the scale on, unless its factor is the scale itself."""
    edits = edits_of_gradients(facts)
    return next((node for node in edits if base(node) not in ("mul", "div")), edits[-1] if edits else None)


def _is_written(node: Node) -> bool:
    """In a custom Function's backward or in a hook."""
    name = node.call.name
    is_engines = "Backward" in name or name in (GRADIENT_STORE, GRADIENT_SUM, "backward", "grad", "CopySlices")
    return node.call.phase == "backward" and (node.kind in ("group", "opaque") or not is_engines)


def first_that_ignores(facts: Facts, others: list[Node], factor: float) -> Node | None:
    """`others` are the same ops under `factor` times the scale. Only what the code hands on must follow it."""
    twins = {node.id: other for node, other in zip(facts.nodes, others, strict=False) if node.op == other.op}

    def ignores(node: Node) -> bool:
        pairs = zip(floats(node.outputs), floats(twins[node.id].outputs), strict=False) if node.id in twins else ()
        sizes = [(one.max_abs, two.max_abs) for one, two in pairs if not (one.nonfinite or two.nonfinite)]
        # What float16 flushes follows no scale either.
        return any(
            one and two and one > 1e-3 and not math.isclose(two, one * factor, rel_tol=0.05) for one, two in sizes
        )

    def is_handed_on(node: Node) -> bool:
        readers = facts.readers(node)
        return node.kind in ("group", "opaque") or any(
            not _is_written(r) and r.call.phase == "backward" for r in readers
        )

    node = next((n for n in facts.nodes if _is_written(n) and is_handed_on(n) and ignores(n)), None)
    while node and (node.kind != "op" or base(node) in ("mul", "clone")):
        sources = [facts.by_id[source] for source in node.after or node.reads]
        earlier = [one for one in sources if _is_written(one) and ignores(one)]
        if not earlier or (node.kind == "op" and node.id in facts.gradients and earlier[0].id not in facts.gradients):
            break
        node = earlier[0]
    return node
