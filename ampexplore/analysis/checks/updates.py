"""Updates to stored half-precision tensors that are too small for them, unless the code makes up for that."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ...model.dtypes import HALVES, spacing
from ...model.graph import GRADIENT_STORE, Node, Value
from ...model.op_names import ADD_TO_FIRST
from ...model.thresholds import LOST_CHANGE
from ..compute import read_values
from ..words import figure, listing, percent
from .facts import Candidate, Facts, base, in_place
from .sums import adders, is_lost, terms

CHECKS = ("update-rounds-away",)

_FIX = "Store what is updated in small steps in float32. Autocast makes half-precision copies where they are needed."
_FIX_FOR_KERNEL = "Make this update with another kernel, as an optimizer does with fused=False."
_LEAST_COUNT = 1e-3  # A constant that is smaller is an eps, and no step of a counter.
_SLOW_AVERAGE = 0.02  # The momentum below which a norm's statistics in half precision stop far from their goal.


class _Stall(NamedTuple):
    """`step` is the usual change and `size` the usual element. `unmoved` is a share, if that was measured."""

    node: Node
    stored: Value
    step: float
    size: float
    unmoved: float | None = None

    @property
    def name(self) -> str:
        return self.stored.name or (
            "the optimizer's state" if self.node.call.phase == "optimizer" else "a stored tensor"
        )

    @property
    def is_kernels_fault(self) -> bool:
        """Rounding cannot lose a step that reaches the next number."""
        return self.unmoved == 1 and self.step >= spacing(self.size, self.stored.dtype)


def check(facts: Facts) -> Iterator[Candidate]:
    by_line: dict[object, list[_Stall]] = defaultdict(list)
    for stall in (*_measured(facts), *_estimated(facts)):
        if not is_compensated(facts, stall.node):
            by_line[stall.node.call.site].append(stall)
    named = {stall.name for stalls in by_line.values() for stall in stalls}
    changes = facts.diagnosis.mixed.of_kind("change") if facts.diagnosis.mixed else []
    for name in (change.name for change in changes if change.is_off and LOST_CHANGE < change.error <= 1):
        if name not in named and (found := averaging(facts).get(name)) and found[1].dtype in HALVES:
            by_line[found[0].call.site].append(_Stall(*found, 0.0, found[1].typical or 0))
    for stalls in by_line.values():
        decays = [stall for stall in stalls if base(stall.node) in ("mul", "div")]
        steps = [stall for stall in stalls if base(stall.node) not in ("mul", "div")]
        nodes = list(dict.fromkeys(stall.node for stall in (*steps, *decays)))
        yield Candidate(
            "update-rounds-away",
            "warning",
            " ".join(_sentence(group, is_decay) for group, is_decay in ((steps, False), (decays, True)) if group),
            _FIX_FOR_KERNEL if _largest(stalls).is_kernels_fault else _FIX,
            nodes,
            covers={i for node in nodes for i in (node.id, *node.reads)},
            if_harmed="error",
        )


def _largest(stalls: list[_Stall]) -> _Stall:
    return max(stalls, key=lambda stall: stall.stored.numel or 0)


def _sentence(stalls: list[_Stall], is_decay: bool) -> str:
    worst, names = _largest(stalls), listing([stall.name for stall in stalls])
    dtype = worst.stored.dtype
    apart = f"{dtype} numbers are {figure(spacing(worst.size, dtype))} apart at {figure(worst.size)}"
    if not worst.step:
        return f"In float32 this line changes {names}, and here most of that change is lost: {apart}."
    if worst.is_kernels_fault:
        outcome = f"rounding would keep it, but {worst.node.short_op} moves none of the sampled elements"
    elif worst.stored.numel == 1:
        outcome = "it does not move"
    elif worst.unmoved is None:
        outcome = "most elements do not move"
    else:
        outcome = f"{percent(worst.unmoved)} of the sampled elements do not move"
    return (
        f"The {'decay of' if is_decay else 'update to'} {names} is near {figure(worst.step)}, and {apart}: {outcome}."
    )


def _measured(facts: Facts) -> Iterator[_Stall]:
    for lost in facts.evidence.lost_updates or ():
        node = facts.by_id[lost.node_id]
        stored = facts.stored(node.inputs[lost.index])
        is_of_gradients = node.call.name == GRADIENT_STORE or node.call.routine in ("clip", "unscale")
        if stored is None or is_of_gradients or stored.role == "gradient":
            continue
        if base(node) == "add" and 0 < abs(facts.scalars(node).get("other", 0)) < _LEAST_COUNT:
            continue
        if base(node) != "copy" or _is_made_from(facts, node, stored):
            yield _Stall(node, stored, lost.step, lost.size, lost.unmoved)


def _is_made_from(facts: Facts, copy: Node, stored: Value) -> bool:
    """Whether a copy stores an updated value. One from a float32 master loses nothing, since the master remembers."""
    sources = copy.inputs[len(copy.inputs) // 2 :]

    def carries(node: Node) -> bool:
        return node.kind != "op" or base(node) in ADD_TO_FIRST or base(node) in ("mul", "clone")

    behind = [node for node in facts.upstream(sources, carries) if carries(node)]
    return any(value is stored for node in behind for value in read_values(node))


def _estimated(facts: Facts) -> Iterator[_Stall]:
    """From the ranges alone: for averages that get a new tensor each time, and for files that have no measurements."""
    by_line: dict[object, list[tuple[Node, Value, Value, float]]] = defaultdict(list)
    for node in adders(facts):
        is_measured = facts.evidence.lost_updates is not None and node.id in facts.states
        stored = None if is_measured or node.call.name == GRADIENT_STORE else _updated_state(facts, node)
        if stored and (node.call.phase != "optimizer" or (in_place(node) and stored.role == "parameter")):
            found = ((node, stored, total, term) for total, term in terms(facts, node) if term and total.typical)
            by_line[node.call.site].extend(found)
    for updates in by_line.values():
        stalled = [update for update in updates if is_lost(update[0], *update[2:])]
        if 2 * sum(update[2].numel or 0 for update in stalled) > sum(update[2].numel or 0 for update in updates):
            yield from (_Stall(node, stored, term, total.typical or 0) for node, stored, total, term in stalled)


def _updated_state(facts: Facts, node: Node) -> Value | None:
    """The tensor from outside that an addition updates: in place, by a copy, or as a moving average."""
    if node.id in facts.states or node.call.phase == "backward":
        return facts.states.get(node.id)
    for reader in facts.readers(node):
        if reader.short_op == "copy_" and reader.id in facts.states:
            return facts.states[reader.id]
    decay = facts.maker(node.inputs[0])
    if decay and base(decay) == "mul" and 0.9 < facts.scalars(decay).get("other", 0) < 1:
        return facts.stored(decay.inputs[0])
    return None


def is_compensated(facts: Facts, write: Node) -> bool:
    """Whether the code takes the difference between what a write stored and what it was given, and keeps that."""

    def moves(node: Node) -> bool:
        return node.kind in ("view", "cast") or base(node) in ("clone", "copy")

    def origins(values: list[Value]) -> set[Value]:
        behind = (node for node in facts.upstream(values, moves, most=40 * len(values)) if moves(node))
        found = {*values, *(value for node in behind for value in read_values(node))}
        return found | {stored for value in found if (stored := facts.stored(value))}

    def is_kept(node: Node) -> bool:
        onward = (node, *facts.downstream(node, lambda other: moves(other) or base(other) in ("add", "sub", "neg")))
        alike = (one for one in onward if one.outputs and one.outputs[0].numel == node.outputs[0].numel)
        return any(one.id in facts.states or not facts.readers(one) for one in alike if one is not write)

    given = origins(write.inputs)
    for reader in facts.downstream(write, moves):
        subtracts = base(reader) == "sub" or (base(reader) == "add" and facts.scalars(reader).get("alpha") == -1)
        others = [value for value in reader.inputs if write.id not in {v.producer for v in origins([value])}]
        if subtracts and others and not given.isdisjoint(origins(others)) and is_kept(reader):
            return True
    return False


def averaging(facts: Facts) -> dict[str, tuple[Node, Value]]:
    """By name, each buffer that has something added to its old value, with the op that does it."""
    found: dict[str, tuple[Node, Value]] = {}
    for node in facts.nodes:
        is_slow_norm = "batch_norm" in base(node) and 0 < facts.scalars(node).get("momentum", 0) < _SLOW_AVERAGE
        if node.call.phase != "backward" and (is_slow_norm or base(node) in ("add", "sub", "lerp", "addcmul")):
            scaled = facts.upstream(node.inputs, lambda other: other.kind != "op" or base(other) == "mul", most=6)
            near = [value for other in scaled if other.kind != "op" or base(other) == "mul" for value in other.inputs]
            for stored in filter(None, map(facts.stored, (*node.inputs, *near))):
                if stored.role == "buffer" and (is_slow_norm or stored.numel == node.outputs[0].numel):
                    found.setdefault(stored.name, (node, stored))
    return found


def unjudged_changes(facts: Facts, changed: Collection[str]) -> Collection[str]:
    """Those of the `changed` tensors that need not change as in float32. A step that a scaler skips changes nothing."""
    if not changed or any(step.skipped for step in facts.recording.scaler_steps):
        return changed
    writes = {node: facts.states[node.id] for node in facts.nodes if in_place(node) and node.id in facts.states}
    halves = [node for node, stored in writes.items() if stored.dtype in HALVES]
    if any(is_compensated(facts, node) for node in halves):
        return changed
    # The half-precision copy of a master weight rightly stands still, since the master remembers.
    copies = (node for node in halves if base(node) == "copy")
    written = [(node, facts.stored(value)) for node in copies for value in node.inputs[: max(1, len(node.inputs) // 2)]]
    copied = (stored for node, stored in written if stored and not _is_made_from(facts, node, stored))
    return {stored.name for stored in copied if stored.role != "input"}  # An input is judged by what it holds.
