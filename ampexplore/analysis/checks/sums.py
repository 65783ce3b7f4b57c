"""Sums and updates whose terms are too small for the half-precision number that they are added to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from ...model.dtypes import spacing
from ...model.graph import GRADIENT_STORE, Node, Value
from ..words import figure, listing
from .facts import Candidate, Facts, base, in_float32, in_place, is_half

CHECKS = ("accumulation-stalls", "update-rounds-away")

_ADDERS = frozenset("add sub lerp addcmul addcdiv".split())
_LEAST_TERMS = 8


def check(facts: Facts) -> Iterator[Candidate]:
    updates = list(_stalled_updates(facts))
    covered = {node_id for update in updates for node_id in update.covers}
    yield from updates
    yield from (candidate for candidate in _stalled_sums(facts) if candidate.nodes[0].id not in covered)


def _terms(facts: Facts, node: Node) -> Iterator[tuple[Value, float]]:
    """For each result of an addition, the total that it adds to and the usual size of what is added."""
    count, name, scalars = len(node.outputs), base(node), facts.scalars(node)
    for index in range(count):
        total, *others = node.inputs[index::count]
        sizes = [value.typical or 0 for value in others]
        if name in ("add", "sub"):
            term = sizes[0] if sizes else abs(scalars.get("other", scalars.get("scalar", 0)))
            yield total, term * abs(scalars.get("alpha", 1))
        elif name == "lerp" and "weight" in scalars:
            both_positive = min(total.low or 0, others[0].low or 0) > 0
            gap = abs(sizes[0] - (total.typical or 0)) if both_positive else max(sizes[0], total.typical or 0)
            yield total, gap * scalars["weight"]
        elif len(sizes) == 2 and sizes[1] and name != "lerp" and (scalars or count == 1):
            term = sizes[0] * sizes[1] if name == "addcmul" else sizes[0] / sizes[1]
            yield total, term * abs(scalars.get("value", 1))


def _is_lost(node: Node, total: Value, term: float) -> bool:
    return term <= spacing(total.typical or 0, node.outputs[0].dtype) / 2


def _adders(facts: Facts) -> Iterator[Node]:
    return (node for node in facts.nodes if is_half(node) and node.inputs and base(node) in _ADDERS)


def _stalled_sums(facts: Facts) -> Iterator[Candidate]:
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
            chain.append((node, term if _is_lost(node, total, term) else 0.0))
            chain_of[node.id] = chain
    for chain in chains:
        stalled, result = [node for node, lost in chain if lost], chain[-1][0].outputs[0]
        lost, total_size = sum(lost for _, lost in chain), result.typical or 0
        signed = any((value.low or 0) < 0 < (value.high or 0) for node in stalled[:1] for value in node.inputs)
        if len(stalled) >= _LEAST_TERMS and lost / (len(stalled) ** 0.5 if signed else 1) > 0.05 * total_size > 0:
            node = stalled[0]
            by_engine = node.call.phase == "backward" and not node.call.group
            yield Candidate(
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
                to_try=None if by_engine else in_float32(other for other, _ in chain),
                if_harmed="error",
                if_unharmed=None if facts.states.get(node.id) or by_engine else "note",
            )


def _stalled_updates(facts: Facts) -> Iterator[Candidate]:
    """Weights and running averages that are stored in half precision, and changed by less than it can show."""
    by_line: dict[object, list[tuple[Node, Value, float]]] = defaultdict(list)
    for node in _adders(facts):
        stored = _updated_state(facts, node)
        if stored and node.call.name != GRADIENT_STORE and (node.call.phase != "optimizer" or _is_weight(node, stored)):
            for total, term in _terms(facts, node):
                if term and total.typical:
                    by_line[node.call.site].append((node, total, term))
    for updates in by_line.values():
        stalled = [update for update in updates if _is_lost(*update)]
        if 2 * sum(total.numel or 0 for _, total, _ in stalled) > sum(total.numel or 0 for _, total, _ in updates):
            node, total, term = max(stalled, key=lambda update: update[1].numel or 0)
            names = [(_updated_state(facts, n) or value).name or "a stored tensor" for n, value, _ in stalled]
            yield Candidate(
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


def _updated_state(facts: Facts, node: Node) -> Value | None:
    """The tensor from outside that an addition updates: in place, by a copy, or as a moving average."""
    if node.id in facts.states or node.call.phase == "backward":
        return facts.states.get(node.id)
    for reader in facts.readers(node):
        if reader.short_op == "copy_" and reader.id in facts.states:
            return facts.states[reader.id]
    decay = facts.maker(node.inputs[0])
    if decay and base(decay) == "mul" and 0.9 < facts.scalars(decay).get("other", 0) < 1:
        old = decay.inputs[0]
        return facts.states.get(old.producer) if old.producer else old
    return None


def _is_weight(node: Node, stored: Value) -> bool:
    return in_place(node) and stored.role == "parameter"
