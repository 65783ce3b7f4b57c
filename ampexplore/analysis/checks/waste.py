"""Memory traffic that buys nothing: promotions, and casts that repeat or cancel. Notes only, ranked by bytes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from ...model.dtypes import HALVES, bits
from ...model.graph import GRADIENT_STORE, WEIGHT_ROLES, Node, Site
from ..casts import label
from ..words import size
from .facts import Candidate, Facts, floats, is_half

CHECKS = ("promotion", "repeated-cast", "round-trip-cast")

_MOST = 3
_LEAST_BYTES = 64
_LEAST_SHARE = 0.02  # Of all the bytes that forward writes.


def check(facts: Facts) -> Iterator[Candidate]:
    forward = [n for n in facts.nodes if n.call.phase == "forward" and n.kind in ("op", "cast") and n.outputs]
    forward = [node for node in forward if not node.may_differ]
    least = max(_LEAST_BYTES, _LEAST_SHARE * sum(map(_bytes, forward)))
    for candidates in (_promotions(facts, forward), _repeated_casts(facts, forward), _round_trips(facts, forward)):
        yield from sorted(
            (candidate for candidate in candidates if candidate.weight > least), key=lambda candidate: -candidate.weight
        )[:_MOST]


def _bytes(node: Node) -> int:
    return node.outputs[0].nbytes or 0


def _promotions(facts: Facts, forward: list[Node]) -> Iterator[Candidate]:
    """A promotion is charged with the wide results that follow from it, up to the cast that narrows them again."""
    source: dict[str, Node] = {}
    widened: dict[Site | None, list[Node]] = defaultdict(list)
    for node in facts.nodes:
        if node.call.phase != "forward" or not node.outputs or not floats(node.outputs):
            continue
        result, operands = node.outputs[0], floats(node.inputs)
        earlier = next((source[v.producer] for v in operands if v.producer in source), None)
        promotes = node.reason == "promotion" or (node.reason == "autocast" and node.policy == "promote")
        narrow = [
            v
            for v in operands
            if bits(v.dtype) < bits(result.dtype) and (v.dtype in HALVES or result.dtype == "float64")
        ]
        if promotes and narrow and not (is_half(node) or node.may_differ):
            first = node
        elif earlier and node.policy in (None, "promote") and node.reason is None:
            first = earlier
        else:
            if earlier and node.reason == "autocast" and is_half(node):
                widened[earlier.call.site].append(node)
            continue
        source[node.id] = first
        if node is first or (node.kind != "view" and not node.may_differ):
            widened[first.call.site].append(node)
    for nodes in widened.values():
        first = next(node for node in nodes if source.get(node.id) is node)
        wide = first.outputs[0].dtype
        narrow_dtype = next(v.dtype for v in floats(first.inputs) if bits(v.dtype) < bits(wide))
        decider = next((value for value in first.inputs if value.dtype == wide), None)
        extra = sum(_bytes(node) if is_half(node) else _bytes(node) // 2 for node in nodes)
        cause = f"{label(decider, facts.recording)} is {wide}" if decider else f"another operand is {wide}"
        yield Candidate(
            "promotion",
            "note",
            f"{first.call.name} widens {narrow_dtype} to {wide} because {cause}. With what follows from it, "
            f"forward writes {size(extra)} more.",
            "If the extra digits are not wanted, as they often are in a residual stream, convert the wide operand:\n"
            "x + y.to(x.dtype)",
            [first, *(node for node in nodes if node is not first)],
            weight=extra,
        )


def _repeated_casts(facts: Facts, forward: list[Node]) -> Iterator[Candidate]:
    casts: dict[object, list[Node]] = defaultdict(list)
    for node in forward:
        if node.short_op == "_to_copy" and node.reason and floats(node.inputs) and floats(node.outputs):
            source = node.inputs[0]
            while (view := facts.maker(source)) and view.kind == "view" and view.inputs[0].numel == source.numel:
                source = view.inputs[0]
            casts[source, node.outputs[0].dtype].append(node)
    by_line: dict[Site | None, list[list[Node]]] = defaultdict(list)
    for nodes in casts.values():
        if len(nodes) > 2:
            by_line[nodes[1].call.site].append(nodes)
    for groups in by_line.values():
        largest = max(groups, key=lambda nodes: _bytes(nodes[0]) * len(nodes))
        cast, extra = largest[1], sum(_bytes(node) for nodes in groups for node in nodes[1:])
        dtype, origin = cast.outputs[0].dtype, facts.recording.origin(cast.inputs[0])
        why = " Autocast caches the casts only of leaves that require grad, and none in inference mode."
        fix = f"Convert it once, before its uses:\nx = x.to(torch.{dtype})"
        if origin.role in WEIGHT_ROLES and cast.reason == "autocast":
            fix = _for_weights(facts, origin.name, dtype)
        yield Candidate(
            "repeated-cast",
            "note",
            f"{label(cast.inputs[0], facts.recording)} is cast to {dtype} {len(largest):,} times; the repeats on this "
            f"line write {size(extra)}.{why if cast.reason == 'autocast' else ''}",
            fix,
            [cast, *(node for nodes in groups for node in nodes if node is not cast)],
            weight=extra,
        )


def _for_weights(facts: Facts, name: str, dtype: str) -> str:
    """Weights that train must stay float32: their updates would round away, and a GradScaler refuses float16."""
    stores = [node for node in facts.nodes if node.call.name == GRADIENT_STORE and node.outputs]
    if any(node.outputs[0].name == f"{name}.grad" for node in stores):
        return (
            f"It trains, so keep it in float32. Convert it once for all these uses:\nweight = weight.to(torch.{dtype})"
        )
    condition = "It gets no gradient here. If it is never trained" if stores else "If this model is never trained"
    return f"{condition}, store it in {dtype}:\nmodule.to(torch.{dtype})"


def _round_trips(facts: Facts, forward: list[Node]) -> Iterator[Candidate]:
    """The code converts to float32 and back, with nothing but views in between."""
    by_line: dict[Site | None, list[Node]] = defaultdict(list)
    for node in forward:
        if node.reason == "explicit" and node.inputs[-1].dtype in HALVES and node.outputs[0].dtype == "float32":
            readers = [r for r in facts.downstream(node, lambda other: other.kind == "view") if r.kind != "view"]
            if readers and all(r.reason == "explicit" and r.outputs[0].dtype == node.inputs[-1].dtype for r in readers):
                by_line[node.call.site] += [node, *readers]
    for nodes in by_line.values():
        yield Candidate(
            "round-trip-cast",
            "note",
            f"{facts.at(nodes[0])} converts to float32, and {facts.at(nodes[1])} converts back before anything is "
            f"computed. That changes no value, and writes {size(sum(map(_bytes, nodes)))}.",
            "Remove both conversions, or put the work that needs float32 between them.",
            nodes,
            weight=sum(map(_bytes, nodes)),
        )
