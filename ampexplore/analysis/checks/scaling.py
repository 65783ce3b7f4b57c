"""A gradient that does not follow the loss scale, and is then divided by it all the same."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ...model.graph import GRADIENT_STORE, GRADIENT_SUM, Node
from ..words import figure, percent
from .facts import Candidate, Facts, base, floats

CHECKS = ("gradient-ignores-scale",)


def check(facts: Facts) -> Iterator[Candidate]:
    if (found := facts.diagnosis.unscaled) is None:
        return
    node = facts.by_id.get(found.node_id or "")
    harm = (
        f"With the loss scale of {figure(found.scale)}, the gradient of {found.name} is {percent(found.error)} away "
        "from what it is with none, even in float32."
    )
    if node and node.id not in facts.gradients:
        cause = (
            "Backward hands on a gradient that is not made from the one that it gets, so the scale never reaches it."
        )
        fix = "Multiply it by the gradient that backward gets."
    else:
        what = facts.name(node) if node else "some code in backward"
        cause = f"The gradient is still multiplied by the loss scale here, and {what} does not pass that factor on."
        fix = "Multiply its bounds and constants by the scaler's `get_scale()`, or move it to after its `unscale_`."
    yield Candidate(CHECKS[0], "error", f"{cause} {harm}", fix, [node] if node else [], phase="backward")


def scale_in_doubt(facts: Facts) -> float | None:
    """The loss scale, if it is one throughout, and backward runs code that is not torch's own derivatives."""
    scales = {step.scale for step in facts.recording.scaler_steps} or {facts.settings.loss_scale}
    is_skipped = any(step.skipped for step in facts.recording.scaler_steps)
    if is_skipped or len(scales) > 1 or scales == {1.0} or not any(_is_written(node) for node in facts.nodes):
        return None
    return scales.pop()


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
