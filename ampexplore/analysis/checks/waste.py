"""Work that buys nothing: products in float32, promotions, and casts that repeat or cancel. All are notes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from ...model.dtypes import HALVES, bits
from ...model.graph import GRADIENT_STORE, WEIGHT_ROLES, Call, Node, Site, Value
from ..casts import label, other_devices_region, why_wide
from ..compute import ran_in
from ..savings import LARGE_SHARE
from ..words import percent, size
from .facts import Candidate, Facts, base, floats, is_half

CHECKS = ("float32-matmul", "promotion", "repeated-cast", "round-trip-cast")

_SUMS = ("add", "sub")
_MOST = 3
_LEAST_BYTES = 64
_LEAST_SHARE = 0.02  # Of all the bytes that forward writes.


def check(facts: Facts) -> Iterator[Candidate]:
    forward = [n for n in facts.nodes if n.call.phase == "forward" and n.kind in ("op", "cast") and n.outputs]
    forward = [node for node in forward if not node.may_differ]
    written = sum(map(_bytes, forward))
    yield from _float32_products(facts, written)
    least = max(_LEAST_BYTES, _LEAST_SHARE * written)
    for candidates in (_promotions(facts, forward), _repeated_casts(facts, forward), _round_trips(facts, forward)):
        yield from sorted(
            (candidate for candidate in candidates if candidate.weight > least), key=lambda candidate: -candidate.weight
        )[:_MOST]


def _bytes(node: Node) -> int:
    return node.outputs[0].nbytes or 0


def _float32_products(facts: Facts, written: int) -> Iterator[Candidate]:
    """Notes are ranked by bytes. These go before the others, so they weigh more than all that forward has `written`."""
    products = [node for node in facts.nodes if node.flops and node.call.phase == "forward"]
    total = sum(node.flops or 0 for node in products)
    by_line: dict[Site | None, list[Node]] = defaultdict(list)
    for node in products:
        if node.autocast in HALVES and ran_in(node) == "float32":
            by_line[node.call.site].append(node)
    for nodes in by_line.values():
        share = sum(node.flops or 0 for node in nodes) / total
        if share >= LARGE_SHARE:
            first = nodes[0]
            why = why_wide(first, facts.recording)
            yield Candidate(
                "float32-matmul",
                "note",
                f"{first.call.name} runs in float32 under {first.autocast} autocast, and has {percent(share)} of "
                f"forward's FLOPs. That is because {why}" + " It runs as TF32." * (first.math_mode == "tf32"),
                _for_float32_product(facts, first),
                nodes,
                weight=written * (1 + share),
            )


def _for_float32_product(facts: Facts, node: Node) -> str:
    if other_devices_region(node, facts.recording):
        device = str(node.device).partition(":")[0]
        return (
            f'Open a region for the device of its operands, with `torch.autocast("{device}", torch.{node.autocast})`.'
        )
    if node.policy == "lower_precision":
        return "Give it arguments that a fused kernel of this device takes. Dropout or a mask may be in the way."
    if node.listed:
        return f"If it can do with fewer digits, call it where autocast is off, on {node.autocast} operands."
    return f"Convert its operands to {node.autocast} yourself, the weight too."


def _residual_sums(facts: Facts) -> dict[str, list[Value]]:
    """The sums that add to a wide stream of activations, each with the operands that are such a stream.

    A bias, a mask or a table is none: it is smaller than the sum, or comes from no weight and is only ever added.
    """
    learned: set[str] = set()
    found = {}

    def is_stream(value: Value, total: Value) -> bool:
        if (value.dtype, value.shape) != (total.dtype, total.shape):
            return False
        origin = facts.recording.origin(value)
        return origin.role not in WEIGHT_ROLES and (value.producer in learned or origin in computed_with)

    forward = [node for node in facts.nodes if node.call.phase == "forward" and node.outputs]
    others = (node for node in forward if node.kind == "op" and base(node) not in _SUMS)
    computed_with = {facts.recording.origin(value) for node in others for value in node.inputs}
    for node in forward:
        if learned.intersection(node.reads) or any(value.role == "parameter" for value in node.inputs):
            learned.add(node.id)
        if base(node) in _SUMS and len(node.inputs) == 2 and not is_half(node):
            found[node.id] = [value for value in node.inputs if is_stream(value, node.outputs[0])]
    return found


def _is_torchs_own(facts: Facts, node: Node) -> bool:
    """Whether an op is one step of a layer or function of torch's, where the user cannot convert an operand."""
    scope = node.call.scope
    return bool(scope and scope.is_torchs) or sum(other.kind == "op" for other in facts.same_call(node)) > 1


def _promotions(facts: Facts, forward: list[Node]) -> Iterator[Candidate]:
    """A promotion is charged with the wide results that follow from it, up to the cast that narrows them again.

    A float32 residual stream is what autocast is meant to give, so neither its sums nor its beginning count.
    It is credited with the casts that it spares, where an op would widen its result anyway.
    """
    residual = _residual_sums(facts)
    beginnings: set[Site | None] = set()
    source: dict[str, Node] = {}
    widened: dict[Site | None, list[Node]] = defaultdict(list)
    spared: dict[Site | None, dict[tuple[Call, Value], int]] = defaultdict(dict)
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
        streams = [source.get(value.producer or "") for value in residual.get(node.id, ())]
        if streams and (narrow or None in streams):
            beginnings.update(start.call.site for start in streams if start and narrow)
            continue
        # A small factor, such as a weight for each row, is not why a result is wide if the large operand is too.
        is_wide_anyway = any((v.dtype, v.shape) == (result.dtype, result.shape) for v in operands) and all(
            v.shape != result.shape for v in narrow
        )
        if promotes and narrow and not (is_half(node) or node.may_differ or is_wide_anyway):
            if _is_torchs_own(facts, node):
                continue
            first = node
        elif earlier and node.policy in (None, "promote") and node.reason in (None, "promotion"):
            first = earlier
        else:
            if earlier and node.reason == "autocast" and is_half(node):
                widened[earlier.call.site].append(node)
            for value in operands:
                if value.producer in source and _would_be_widened(value, node):
                    spared[source[value.producer].call.site][node.call, value] = value.nbytes or 0
            continue
        source[node.id] = first
        if node is first or (node.kind != "view" and not node.may_differ):
            widened[first.call.site].append(node)
    for nodes in (nodes for site, nodes in widened.items() if site not in beginnings):
        first = next(node for node in nodes if source.get(node.id) is node)
        extra = sum(_bytes(node) if is_half(node) else _bytes(node) // 2 for node in nodes)
        extra -= sum(spared[first.call.site].values())
        if extra > 0:
            cause, fix = _cause_of_promotion(facts, first)
            yield Candidate(
                "promotion",
                "note",
                f"{first.call.name} widens {cause}. With what follows from it, forward writes {size(extra)} more.",
                f"If the extra digits are not wanted, {fix}.",
                [first, *(node for node in nodes if node is not first)],
                weight=extra,
            )


def _would_be_widened(value: Value, reader: Node) -> bool:
    """Whether autocast would have a float32 copy made of an operand, were it narrow. A reduction needs no copy."""
    if value.dtype != "float32":
        return False
    if reader.policy in ("float32_set_dtype", "float32_append_dtype"):
        return reader.outputs[0].numel == value.numel
    return reader.policy == "float32"


def _cause_of_promotion(facts: Facts, node: Node) -> tuple[str, str]:
    """What a node widens and why, and what to do about it."""
    wide = node.outputs[0].dtype
    narrow = list(dict.fromkeys(v.dtype for v in floats(node.inputs) if bits(v.dtype) < bits(wide)))
    decider = next((value for value in node.inputs if value.dtype == wide), None)
    if decider is None and len(narrow) > 1:
        cause = f"{' and '.join(narrow)} to {wide} because neither holds the other"
        return cause, "convert one operand to the dtype of the other"
    operand = label(decider, facts.recording) if decider else "another operand"
    return f"{narrow[0]} to {wide} because {operand} is {wide}", f"convert the {wide} operand to {narrow[0]}"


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
        fix = f"Convert it to {dtype} once, before its uses."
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
        return f"It trains, so keep it in float32. Convert it to {dtype} once for all these uses."
    condition = "It gets no gradient here. If it is never trained" if stores else "If this model is never trained"
    return f"{condition}, store it in {dtype}."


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
