"""What the eager stage computes, writes and keeps for backward, by call site and dtype."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ..model.dtypes import bits, is_float
from ..model.graph import WEIGHT_ROLES, Call, Node, Phase, SavedTensor, Site
from ..model.recording import Recording
from .compute import forward_call, main_op, ran_in
from .words import listing


class Where(NamedTuple):
    """A call site in one phase. A site whose calls ran in several dtypes has one for each."""

    module: str
    call: str
    site: Site | None
    phase: Phase
    dtype: str | None


@dataclass(slots=True)
class Cost:
    """Each amount is by dtype: FLOPs by that of the op, and bytes by that of the tensor.

    `casts` are the part of `written` that changes of dtype wrote. `saved` is what autograd keeps, beyond the weights.
    """

    flops: Counter[str] = field(default_factory=Counter)
    written: Counter[str] = field(default_factory=Counter)
    casts: Counter[str] = field(default_factory=Counter)
    saved: Counter[str] = field(default_factory=Counter)

    def add(self, other: Cost) -> None:
        self.flops += other.flops
        self.written += other.written
        self.casts += other.casts
        self.saved += other.saved


class StepCost:
    """`sites` has the cost of each call site, `mains` the main op of its first call, and `total` the sum of all.

    `uncounted` names the calls whose FLOPs are unknown.
    """

    def __init__(self, recording: Recording) -> None:
        self.recording, self.stage = recording, recording.stages["eager"]
        self.kept = [kept for kept in self.stage.kept if kept.role not in WEIGHT_ROLES]
        self.sites: dict[Where, Cost] = defaultdict(Cost)
        self.mains: dict[Where, Node] = {}
        self.total = Cost()
        self.uncounted = [node.call.name for node in self.stage.nodes if node.flops is None]
        kept_by: dict[str, list[SavedTensor]] = defaultdict(list)
        for kept in self.kept:
            kept_by[kept.node_id].append(kept)
        for (call, phase), nodes in self._calls().items():
            main = main_op(nodes)
            where = Where(call.module, call.name, call.site, phase, ran_in(main))
            cost = _cost_of(nodes, [kept for node in nodes for kept in kept_by.get(node.id, ())])
            if cost.flops or cost.written or cost.saved or any(node.flops is None for node in nodes):
                self.mains.setdefault(where, main)
                self.sites[where].add(cost)
                self.total.add(cost)

    def _calls(self) -> dict[tuple[Call, Phase], list[Node]]:
        """A derivative goes by the name of its forward call."""
        calls = defaultdict(list)
        for node in self.stage.nodes:
            calls[forward_call(self.recording, node) or node.call, node.call.phase].append(node)
        return calls

    @property
    def half_flop_share(self) -> float | None:
        """The share of the FLOPs in formats of 16 bits or fewer. None if none were counted."""
        flops = self.total.flops
        narrow = sum(number for dtype, number in flops.items() if bits(dtype) <= 16)
        return narrow / flops.total() if flops else None

    @property
    def saved_in_float32(self) -> int | None:
        """What the same ops would keep for backward without mixed precision."""
        sizes = [kept.float32_nbytes for kept in self.kept]
        return None if None in sizes else sum(filter(None, sizes))

    def limits(self) -> Iterator[str]:
        """Sentences on what the figures leave out."""
        stage, settings = self.stage, self.recording.settings
        if not stage.has_flops:
            yield "The FLOPs are unknown, as they were not counted when this capture was made. Capture again for them."
        if self.uncounted:
            yield f"The FLOPs leave out {listing(self.uncounted)}, for which no formula is known."
        yield from stage.kept_notes
        if self.saved_in_float32 is None:
            yield "What float32 would keep for backward is unknown, as it was not noted when this capture was made."
        if stage.failure:
            yield "The run raised an exception, so the figures cover only the ops before it."
        if settings.mode == "train" and not any(node.call.phase == "backward" for node in stage.nodes):
            yield "Backward did not run, so what it would keep was not counted."
        if settings.imitated:
            yield f"{settings.rules.upper()}'s rules were imitated, and its own kernels may write and keep other sizes."
        if self.recording.uses_compile:
            yield "These are the ops of eager mode. The compiler fuses many of them, casts above all, and writes less."
        yield "These are counts from the shapes of the tensors. No time was measured."


def is_conversion(node: Node) -> bool:
    """Whether it is a cast from one floating-point format to another, and no mere copy."""
    if node.kind != "cast" or not (node.inputs and node.outputs):
        return False
    before, after = node.inputs[-1].dtype, node.outputs[0].dtype
    return before != after and is_float(before) and is_float(after)


def runs_a_kernel(node: Node) -> bool:
    """Views and allocations write nothing, and the results of a group are those of the ops within it."""
    return node.kind in ("op", "cast", "opaque") and "empty" not in node.short_op and node.short_op != "resize_"


def _cost_of(nodes: list[Node], kept: list[SavedTensor]) -> Cost:
    cost = Cost()
    for node in filter(runs_a_kernel, nodes):
        if node.flops:
            cost.flops[ran_in(node) or ""] += node.flops
        for value in node.outputs:
            if nbytes := value.nbytes:
                cost.written[value.dtype] += nbytes
                if is_conversion(node):
                    cost.casts[value.dtype] += nbytes
    for tensor in kept:
        cost.saved[tensor.dtype] += tensor.nbytes
    return cost
