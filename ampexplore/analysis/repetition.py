"""Finds the first op at which two recordings of one step differ, from the shapes and ranges of their values."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from ..model.graph import GRADIENT_STORE, Node, Value
from ..model.recording import Recording
from ..model.sequences import twins_by_count
from .words import figure


@dataclass(slots=True, frozen=True)
class FirstDifference:
    """Where a second run first differs from the capture.

    - `is_noise`: an op made other numbers from the same operands, as kernels that add in any order do.
    - `is_mutual`: each run has results that the other lacks. If not, one has only done more, as in filling a cache.
    - `reaches_backward`: that is so of their backward passes too.
    """

    sentence: str
    is_noise: bool
    is_mutual: bool
    reaches_backward: bool


def first_parting(capture: Recording, again: Recording) -> FirstDifference | None:
    """The first op whose result only one of two recordings has. None if they have the same results."""
    ours, theirs = _compared(capture), _compared(again)
    lost, gained = _unmatched(ours, theirs), _unmatched(theirs, ours)
    if not (lost or gained):
        return None
    node = (lost or gained)[0]
    twin = next((other for other in gained if _place(other) == _place(node)), None)
    is_noise = False
    if not lost:
        what = "which the capture did not run"
    elif twin is None:
        what = "which a second run does not repeat"
    elif cause := _other_operand(node, twin, capture, again):
        what = f"where {cause}"
    else:
        what = f"where the result is {_contrast(node.outputs[0], twin.outputs[0])}"
        is_noise = bool(node.inputs) and _is_close(node, twin)
    place = capture.place(node.call.user_site or node.call.site)
    where = f" ({place})" if place else ""
    return FirstDifference(
        f"It first differs at `{node.short_op}`{where}, {what}.",
        is_noise=is_noise,
        is_mutual=bool(lost and gained),
        reaches_backward=all(any(one.call.phase == "backward" for one in nodes) for nodes in (lost, gained)),
    )


def _compared(recording: Recording) -> list[Node]:
    """Storing a gradient and stepping an optimizer depend on what earlier steps have left."""
    return [
        node
        for node in recording.stages["eager"].nodes
        if node.outputs and node.kind != "view" and node.call.phase != "optimizer" and node.call.name != GRADIENT_STORE
    ]


def _unmatched(nodes: list[Node], others: list[Node]) -> list[Node]:
    twins = twins_by_count(nodes, others, key=_result)
    return [node for node, twin in zip(nodes, twins, strict=True) if twin is None]


def _result(node: Node) -> Hashable:
    """An op's later results are often a workspace, with whatever was in memory. One inf looks like any other."""
    values = [node.outputs[0], *(node.inputs if node.outputs[0].nonfinite else ())]
    return node.op, node.call.phase, *map(_numbers, values)


def _place(node: Node) -> Hashable:
    return node.op, node.call.phase, node.call.site


def _numbers(value: Value) -> Hashable:
    return value.dtype, value.shape, value.low, value.high, value.nonfinite, value.typical


def _is_close(node: Node, twin: Node) -> bool:
    """A gradient may be nothing but noise, so only forward results are held to their size."""
    one, other = node.outputs[0], twin.outputs[0]
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    sizes = one.max_abs or 0.0, other.max_abs or 0.0
    return node.call.phase == "backward" or min(sizes) >= max(sizes) / 2


def _other_operand(node: Node, twin: Node, capture: Recording, again: Recording) -> str | None:
    for one, other in zip(node.inputs, twin.inputs, strict=False):
        if _numbers(one) != _numbers(other):
            return f"{one.name or 'an operand'} is {_contrast(one, other)}"
    then, now = capture.evidence.scalars.get(node.id, {}), again.evidence.scalars.get(twin.id, {})
    changed = (name for name in then if name in now and repr(then[name]) != repr(now[name]))
    return next(
        (f"a number is {then[name]:.9g} in the capture and {now[name]:.9g} in a second run" for name in changed), None
    )


def _contrast(one: Value, other: Value) -> str:
    for describe in (_form, _range):
        if describe(one) != describe(other):
            return f"{describe(one)} in the capture and {describe(other)} in a second run"
    return "not the same in a second run"


def _form(value: Value) -> str:
    return f"{value.dtype}{list(value.shape)}"


def _range(value: Value) -> str:
    if value.nonfinite or value.low is None or value.high is None:
        return f"inf or NaN in {value.nonfinite or 0:,} elements"
    return f"from {figure(value.low)} to {figure(value.high)}"
