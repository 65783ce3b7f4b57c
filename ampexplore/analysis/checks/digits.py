"""Digits that half precision lacks: positions and indices, sums that stall, and any ruinous rounding."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

from ...model.finding import Culprit
from ...model.graph import Node, Value, principal
from ..casts import label
from . import errors
from .facts import MATRIX_OPS, Facts, Lead, base, floats, in_float32, in_place, is_half
from .formats import HALVES, figure, listing, percent, spacing

CHECKS = ("positions-in-half", "upcast-undone", "accumulation-stalls", "update-rounds-away", "ruinous-rounding")

_PERIODIC = frozenset("sin cos tan polar".split())
# An error in an operand of these is an error of the same relative size in the result.
_LINEAR = frozenset(
    "mul div add sub neg cat stack clone repeat index index_select mm bmm round floor ceil clamp".split()
)
_ADDERS = frozenset("add sub lerp addcmul addcdiv".split())
_LEAST_TERMS = 8


def check(facts: Facts) -> Iterator[Lead]:
    yield from _positions(facts)
    yield from _stalled_sums(facts)
    yield from _stalled_updates(facts)
    yield from _undone_upcasts(facts)
    yield from _culprit(facts)


def _is_linear(node: Node) -> bool:
    return node.kind != "op" or base(node) in _LINEAR


def _whole_numbers_moved(facts: Facts, node: Node) -> float:
    """By how much a node has rounded positions or counts, at most."""
    if base(node) == "arange" and is_half(node):
        result, step = node.outputs[0], abs(facts.scalars(node).get("step", 1.0))
        gap = spacing(result.max_abs or facts.scalars(node).get("end", 0.0), result.dtype)
        return gap / 2 if gap > step else 0.0
    mixed = node.promotes and is_half(node) and any(value.dtype.startswith("int") for value in node.inputs)
    if mixed or (
        base(node) == "cumsum" and is_half(node) and (node.inputs[0].low, node.inputs[0].high) in ((0, 1), (1, 1))
    ):
        whole = node.outputs[0] if not mixed else next(value for value in node.inputs if value.dtype.startswith("int"))
        gap = spacing(whole.max_abs or 0, node.outputs[0].dtype)
        return gap / 2 if gap > 1 else 0.0
    return facts.evidence.whole.get(node.id, 0.0)


def _positions(facts: Facts) -> Iterator[Lead]:
    """Starts from the ops that need every digit, and walks back to where the digits went."""
    reported: set[Node] = set()
    for node in facts.nodes:
        if node.call.phase != "forward" or not node.outputs or not (operands := floats(node.inputs)):
            continue
        is_index = node.kind == "cast" and node.outputs[0].dtype in ("int64", "int32")
        size = operands[-1].max_abs or 0
        if not (is_index or base(node) in _PERIODIC) or size < 64:
            continue
        path = list(facts.upstream(operands[-1:], _is_linear))
        if found := _first_rounding(facts, path, operands[-1]):
            cause, value = found
            gap = spacing(size, value.dtype)
            if gap >= (2 if is_index else 1):
                reported.update(path)
                yield _position_lead(facts, cause or node, value, node, gap, path)
    for node in facts.nodes:
        if node.call.phase == "forward" and node not in reported and (moved := _whole_numbers_moved(facts, node)):
            result = node.outputs[0]
            readers = list(facts.downstream(node, _is_linear, most=12))
            yield Lead(
                "positions-in-half",
                "warning" if base(node) == "arange" or any(base(r) in ("eq", "ne") for r in readers) else "note",
                f"{facts.name(node)} puts whole numbers of up to {figure(result.max_abs or 0)} in {result.dtype}, "
                "which "
                f"moves some by {figure(moved)}: neighbours become equal.",
                "Keep positions, indices and counts as integers or in float32.",
                [node],
                covers={reader.id for reader in readers},
                remedy=in_float32([node]),
                if_harmed="error",
            )


def _first_rounding(facts: Facts, path: list[Node], operand: Value) -> tuple[Node | None, Value] | None:
    """Of the half-precision values behind an operand, the earliest among those that lose most."""
    found: list[tuple[float, int, Node | None, Value]] = []
    for node in path:
        for value in floats(node.inputs) if _is_linear(node) else ():
            is_fixed = value.producer is None and value.role == "buffer" and (value.max_abs or 0) <= 1
            if is_fixed and value.dtype in HALVES and value.low != value.high:
                found.append((0.0, 0, node, value))  # Frequencies that were converted along with the model.
        if not is_half(node) or node.kind in ("view", "group"):
            continue
        result, from_whole = node.outputs[0], not floats(node.inputs) and base(node) != "linspace"
        if (from_whole and not _whole_numbers_moved(facts, node)) or base(node) in ("cat", "clone", "index"):
            continue
        if node.kind == "cast" and node.id not in facts.evidence.whole and _is_whole(node.inputs[-1]):
            continue
        is_large = spacing(result.max_abs or 0, result.dtype) >= 1
        found.append((1.0 + is_large, -int(node.id[1:]), node, result))
    if not found:
        return None
    _, _, node_found, value = max(found, key=lambda item: item[:2])
    return node_found, value


def _is_whole(value: Value) -> bool:
    return value.low is not None and value.high is not None and value.low % 1 == value.high % 1 == 0


def _position_lead(facts: Facts, cause: Node, value: Value, reader: Node, gap: float, path: list[Node]) -> Lead:
    size, dtype = floats(reader.inputs)[-1].max_abs or 0, value.dtype
    is_angle = base(reader) in _PERIODIC
    harm = (
        f"{facts.at(reader)} gets {'angles' if is_angle else 'indices'} of up to {figure(size)}, which are off by as "
        f"much as {figure(gap / 2)}{' rad' * is_angle}"
    )
    check, fix = (
        "positions-in-half",
        "Keep positions, and all that is computed from them, in float32 until after this use.",
    )
    if value.producer is None:
        message = f"The buffer {value.name} is stored in {dtype}, and converting it back restores nothing: {harm}."
        fix = f"Compute {value.name} in float32 where it is used, or convert the model without it."
    elif cause.listed:
        message = f"Autocast runs {cause.call.name} in {dtype}, whatever its operands are: {harm}."
        fix = errors.island(facts, "angles = positions.float() @ frequencies.float()")
        check = "upcast-undone" if _was_upcast(facts, cause) else check
    else:
        message = f"{facts.name(cause)} rounds values of up to {figure(value.max_abs or 0)} to {dtype}: {harm}."
    rounding = [node for node in path if is_half(node)]
    return Lead(
        check,
        "warning",
        message,
        fix,
        list(dict.fromkeys([cause, *rounding, reader])),
        covers={node.id for node in (*path, reader)} | _fails_after(facts, reader),
        remedy=in_float32(rounding) if rounding else None,
        if_harmed="error",
    )


def _fails_after(facts: Facts, node: Node) -> set[str]:
    """An index that was rounded up can be out of bounds."""
    failed = facts.failed
    behind = facts.upstream(failed.inputs, _is_linear) if failed else ()
    return {failed.id} if failed and node.kind == "cast" and node in behind else set()


def _terms(facts: Facts, node: Node) -> Iterator[tuple[Value, float]]:
    """For each result of an addition, the total that it adds to and the usual size of what is added."""
    count, name, scalars = len(node.outputs), base(node), facts.scalars(node)
    for index in range(count):
        total, *others = node.inputs[index::count]
        sizes = [value.typical or 0 for value in others]
        if name in ("add", "sub"):
            yield (
                total,
                (sizes[0] if sizes else abs(scalars.get("other", scalars.get("scalar", 0))))
                * abs(scalars.get("alpha", 1)),
            )
        elif name == "lerp" and "weight" in scalars:
            yield total, max(sizes[0], total.typical or 0) * scalars["weight"]
        elif len(sizes) == 2 and sizes[1] and name != "lerp" and (scalars or count == 1):
            yield (
                total,
                abs(scalars.get("value", 1)) * (sizes[0] * sizes[1] if name == "addcmul" else sizes[0] / sizes[1]),
            )


def _adders(facts: Facts) -> Iterator[Node]:
    return (node for node in facts.nodes if is_half(node) and node.inputs and base(node) in _ADDERS)


def _stalled_sums(facts: Facts) -> Iterator[Lead]:
    """Terms may rightly be too small to count, as a series' last are. Together they must amount to something."""
    chain_of: dict[str, list[tuple[Node, float]]] = {}
    chains = []
    for node in _adders(facts):
        for total, term in _terms(facts, node) if len(node.outputs) == 1 else ():
            earlier = next((v for v in node.inputs[:2] if v.producer in chain_of), None)
            if earlier is not None and earlier is not total and base(node) == "add":
                total, term = earlier, total.typical or 0
            chain = chain_of.pop(earlier.producer or "") if earlier else []
            if not chain:
                chains.append(chain)
            chain.append((node, term if term <= spacing(total.typical or 0, node.outputs[0].dtype) / 2 else 0.0))
            chain_of[node.id] = chain
    for chain in chains:
        stalled, result = [node for node, lost in chain if lost], chain[-1][0].outputs[0]
        lost, total_size = sum(lost for _, lost in chain), result.typical or 0
        signed = any((value.low or 0) < 0 < (value.high or 0) for node in stalled[:1] for value in node.inputs)
        if len(stalled) >= _LEAST_TERMS and lost / (len(stalled) ** 0.5 if signed else 1) > 0.05 * total_size > 0:
            node = stalled[0]
            by_engine = node.call.phase == "backward" and not node.call.group
            yield Lead(
                "accumulation-stalls",
                "warning",
                f"{'Autograd sums a gradient' if by_engine else 'A sum is kept'} in {result.dtype}, whose numbers are "
                f"{figure(spacing(total_size, result.dtype))} apart at {figure(total_size)}: {len(stalled):,} of its "
                f"{len(chain):,} terms are too small to change it.",
                "The uses of one cached weight share a half-precision gradient. Turn the cache off:\n"
                "torch.autocast(..., cache_enabled=False)"
                if by_engine
                else "Keep the total in float32:\ntotal = total + term.float()",
                stalled,
                covers={i for other, _ in chain for i in (other.id, *other.reads)},
                remedy=None if by_engine else in_float32(other for other, _ in chain),
                if_harmed="error",
                if_unharmed=None if facts.states.get(node.id) or by_engine else "note",
            )


def _stalled_updates(facts: Facts) -> Iterator[Lead]:
    """Weights and running averages that are stored in half precision, and changed by less than it can show."""
    by_line: dict[object, list[tuple[Node, Value, float]]] = defaultdict(list)
    for node in _adders(facts):
        stored = facts.states.get(node.id)
        if stored is None and node.call.phase != "backward":
            copies = (
                r for r in facts.readers.get(node.id, ()) if r.short_op == "copy_" and r.inputs[1].producer == node.id
            )
            stored = next((facts.states.get(copy.id) for copy in copies), None)
        if (
            stored
            and node.call.name != "AccumulateGrad"
            and (node.call.phase != "optimizer" or _is_weight(node, stored))
        ):
            for total, term in _terms(facts, node):
                if term and total.typical:
                    by_line[node.call.site].append((node, total, term))
    for updates in by_line.values():
        stalled = [
            (n, total, term) for n, total, term in updates if term < spacing(total.typical or 0, n.outputs[0].dtype) / 2
        ]
        if 2 * sum(total.numel or 0 for _, total, _ in stalled) > sum(total.numel or 0 for _, total, _ in updates):
            node, total, term = max(stalled, key=lambda update: update[1].numel or 0)
            names = [label(facts.states.get(n.id, value), facts.recording) for n, value, _ in stalled]
            yield Lead(
                "update-rounds-away",
                "warning",
                f"The update to {listing(names)} is near {figure(term)}, and {total.dtype} numbers are "
                f"{figure(spacing(total.typical or 0, node.outputs[0].dtype))} apart at {figure(total.typical or 0)}: "
                "most elements do not move.",
                "Store what is updated in small steps in float32. Autocast makes half-precision copies where "
                "they are needed.",
                list(dict.fromkeys([node, *(other for other, _, _ in stalled)])),
                covers={i for other, _, _ in updates for i in (other.id, *other.reads)},
                if_harmed="error",
            )


def _is_weight(node: Node, stored: Value) -> bool:
    return in_place(node) and stored.role == "parameter"


def _was_upcast(facts: Facts, node: Node) -> bool:
    """Whether the code asked for float32 for an operand of this call. On float32, `.float()` leaves no op."""
    if re.search(r"\.float\(\)|float32", facts.recording.code(node.call.site)):
        return True
    behind = facts.upstream(node.inputs, lambda other: other.kind == "view" or other.call is node.call)
    return any(other.reason == "explicit" and other.outputs[0].dtype == "float32" for other in behind)


def _undone_upcasts(facts: Facts) -> Iterator[Lead]:
    for node in facts.nodes:
        if node.reason != "explicit" or node.call.phase != "forward" or node.inputs[-1].dtype not in HALVES:
            continue
        readers = [r for r in facts.downstream(node, lambda other: other.kind == "view") if r.kind != "view"]
        if (
            node.outputs[0].dtype == "float32"
            and readers
            and all(r.reason == "autocast" and is_half(r) for r in readers)
        ):
            cast = readers[0]
            yield Lead(
                "upcast-undone",
                "note",
                f"{facts.at(node)} converts to float32, and autocast casts the result straight back to "
                f"{cast.outputs[0].dtype} for {cast.call.name}.",
                errors.island(facts, "y = a.float() @ b.float()"),
                [cast, node],
                weight=node.outputs[0].nbytes or 0,
            )


def _culprit(facts: Facts) -> Iterator[Lead]:
    """The lines that `diagnose` has found by running the code with them in float32."""
    culprit = facts.diagnosis.culprit
    if culprit is None or (culprit.harm == "breakage" and not culprit.nodes):
        return
    nodes, harm = [facts.by_id[node_id] for node_id in culprit.nodes], _harm(culprit)
    if not nodes:
        message = f"{harm[0].upper()}{harm[1:]}, and no few lines are to blame."
        yield Lead(
            "ruinous-rounding", "note", message, "accuracy() shares the error out, and repair() searches further.", []
        )
        return
    line = [node for node in nodes if node.call.site == nodes[0].call.site and is_half(node)] or nodes
    first = principal([node for node in line if node.call is line[0].call])
    check, how = "ruinous-rounding", _why_it_matters(facts, first, nodes)
    fix = "Convert the operands of this line first:\nx = x.float()"
    if product := next((node for node in line if node.listed and node.kind == "op"), None):
        fix = errors.island(facts, "...  # this line, on x.float()")
        if _was_upcast(facts, product):
            check, first = "upcast-undone", product
            how = (
                f" Its operands are float32, but autocast runs {product.call.name} in half precision all the same.{how}"
            )
    if others := [facts.place(node.call.site) for node in nodes if node.call.site != first.call.site]:
        fix += f"\n# Stay in float32 through {listing(others)}."
    yield Lead(
        check,
        "error",
        f"This line rounds to {line[0].outputs[0].dtype}, and {harm}.{how}",
        fix,
        [first, *(node for node in nodes if node is not first)],
        covers={(facts.failure.node_id or "") if facts.failure else first.id},
    )


def _harm(culprit: Culprit) -> str:
    run = culprit.before
    if culprit.harm == "breakage":
        return f"the run {'fails' if run.failure else 'gives inf or NaN'} where float32 does not"
    if culprit.harm == "gradients":
        return f"the gradients are {percent(run.grad_error or 0)} away from float32's"
    return f"{'the ' * (run.output == 'output')}{run.output} is {percent(run.output_error or 0)} away from float32's"


def _why_it_matters(facts: Facts, first: Node, nodes: list[Node]) -> str:
    for node in (*nodes[:40], *facts.downstream(first, lambda other: base(other) not in MATRIX_OPS, most=16)):
        operands = floats(node.inputs)
        if not operands or not node.outputs:
            continue
        size, result = min(value.typical or 0 for value in operands), node.outputs[0]
        if base(node) in ("sub", "add") and len(operands) == 2 and (result.typical or 0) * 8 < size:
            return (
                f" {facts.at(node)} takes the difference of values near {figure(size)}, so their leading digits cancel."
            )
        if (
            base(node) in ("topk", "argmax", "argmin", "sort", "max", "min")
            and len(node.outputs) + (result.dtype == "int64") > 1
        ):
            return f" {facts.at(node)} chooses among values that are too close to tell apart."
        if base(node) in ("_softmax", "_log_softmax", "exp") and (operands[0].max_abs or 0) > 30:
            return (
                f" {facts.at(node)} gets values of up to {figure(operands[0].max_abs or 0)}, and magnifies their "
                "rounding."
            )
    return ""
