"""Follows each inf and NaN from where it was born to where it matters.

Healthy code holds infinities too: masks, and `log(0)` that is thrown away. So an origin is reported
only if it reaches a result, or is absorbed by an op that turns it into a wrong finite number.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from ...model.dtypes import is_float
from ...model.graph import GRADIENT_STORE, Node, Value, position
from ...model.op_names import CARRY_MASKS
from ..compute import read_values
from ..words import listing
from . import errors, origins, singular, undefined
from .facts import Candidate, Facts, base, in_place
from .peaks import is_too_large

CHECKS = tuple(
    """
    overflow loss-scale-overflow constant-out-of-range eps-lost rounded-to-singularity cancellation underflow
    nonfinite nonfinite-input nonfinite-from-other-rank
    """.split()
)

# These make zero of an infinity, where the true result was merely small.
_DIVIDERS = frozenset("div reciprocal rsqrt pow addcdiv nan_to_num".split())
_TESTS_OF_FINITENESS = ("isfinite", "isinf", "isnan")
_LAST_OPS = 24
OF_NONFINITE = re.compile(r"\bnan|\binf\b|infinit|finite|invalid values|between 0 and 1", re.I)


@dataclass(slots=True, eq=False)
class Origin:
    """Where an inf or NaN was born.

    A "mask" is an infinity that was written as one, and a "constant" or a "pole" may serve as a mask.
    These are at fault only once they have `spoiled` something, by turning into NaN.
    """

    node: Node
    kind: Literal["overflow", "singular", "input", "constant", "pole", "mask"]
    spoiled: Node | None = None
    reached: list[str] = field(default_factory=list)
    consequences: list[Node] = field(default_factory=list)
    absorbers: list[Node] = field(default_factory=list)

    @property
    def at_fault(self) -> bool:
        return self.kind in ("overflow", "singular", "input") or self.spoiled is not None


def check(facts: Facts) -> Iterator[Candidate]:
    if any(value.nonfinite for node in facts.nodes for value in (*node.inputs, *node.outputs)):
        yield from _Spread(facts).candidates()
    else:
        yield from singular.idle_guards(facts)


class _Spread:
    """`blame` leads from each node with a non-finite result to the origin that accounts for it.

    `earlier` leads from each node to those of `blame` that it read, and `holds_nan` tells NaN from infinities.
    """

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.origins: list[Origin] = []
        self.blame: dict[str, Origin] = {}
        self.holds_nan: set[str] = set()
        self.earlier: dict[str, list[str]] = {}
        for node in facts.nodes:
            self._follow(node)

    def candidates(self) -> Iterator[Candidate]:
        self._walk_back_from_results()
        hidden = self._hidden_overflows()
        for origin in self.origins:
            if candidate := self._candidate(origin):
                if hidden and candidate.check == "overflow" and origin.reached:
                    origins.add_hidden(self.facts, candidate, hidden)
                    hidden = []
                candidate.covers |= {node.id for node in origin.consequences}
                candidate.nodes += [node for node in origin.consequences if node is not candidate.nodes[0]]
                yield candidate

    def _hidden_overflows(self) -> list[Node]:
        """Those that only the float32 run shows, as this one was NaN by then."""
        born = {origin.node.call for origin in self.origins}
        nodes = (self.facts.by_id[node_id] for node_id in self.facts.diagnosis.peaks)
        return [node for node in nodes if node.call not in born and node.kind == "op" and node.id in self.blame]

    def _follow(self, node: Node) -> None:
        """Find the origin of a node's inf or NaN, given those of all earlier nodes."""
        tainted = [value for value in read_values(node) if self._is_tainted(value)]
        makers = [*(value.producer for value in tainted), *node.after]
        sources = [node_id for node_id in makers if node_id and node_id in self.blame]
        inherited = min((self.blame[source] for source in sources), key=_gravity, default=None)
        self.earlier[node.id] = sources
        if not any(value.nonfinite for value in node.outputs):
            self._pass_by(node, inherited if tainted else None)
            return

        was_given_nan = any(source in self.holds_nan for source in sources)
        special = self.facts.evidence.specials.get(node.id)
        if special:
            is_nan = special == "nan"
        else:  # It was not measured, so it is taken to be NaN unless the op can pass an infinity on.
            carries = node.kind != "op" or base(node) in CARRY_MASKS
            is_nan = was_given_nan or (bool(tainted) and not carries)
        if is_nan:
            self.holds_nan.add(node.id)

        makes_nan = is_nan and not was_given_nan
        from_outside = next((value for value in tainted if value.producer not in self.blame), None)
        if inherited is None:
            origin = self._born(node, from_outside, is_nan)
        elif inherited.at_fault:
            origin = inherited
        elif (
            makes_nan and from_outside and from_outside.name
        ):  # A harmless mask has met a named tensor with inf or NaN.
            origin = self._born(node, from_outside, is_nan)
        elif makes_nan:
            origin = Origin(inherited.node, inherited.kind, spoiled=node)
            self.origins.append(origin)
        elif special == "+inf" and self._overflows_past_mask(node, sources):
            origin = self._born(node, None, is_nan)
        else:
            origin = inherited
        self.blame[node.id] = origin

    def _is_tainted(self, value: Value) -> bool:
        """Whether it holds inf or NaN. A buffer that was filled piece by piece has no range, so its maker tells."""
        if value.nonfinite is None:
            return value.producer in self.blame
        return value.nonfinite > 0

    def _overflows_past_mask(self, node: Node, sources: list[str]) -> bool:
        only_masks = all(self.facts.evidence.specials.get(i) == "-inf" for i in sources)
        return only_masks and base(node) in ("add", "addmm", "baddbmm") and node.outputs[0].dtype == "float16"

    def _pass_by(self, node: Node, inherited: Origin | None) -> None:
        """A finite result. A write to one part of a tensor leaves what the other parts hold."""
        if node.inputs and (node.kind == "view" or in_place(node)):
            if (target := node.inputs[0].producer) in self.blame and target:
                self.blame[node.id], self.earlier[node.id] = self.blame[target], [target]
            if node.kind == "view":
                return
        if inherited and node.outputs:
            inherited.absorbers.append(node)

    def _born(self, node: Node, from_outside: Value | None, is_nan: bool) -> Origin:
        """Note a new origin: a node that has made inf or NaN, or the first that reads some `from_outside`."""
        if from_outside:
            self.origins.append(self._origin_outside(node, from_outside, is_nan))
        else:
            self.origins.append(self._origin_in_op(node, is_nan))
        return self.origins[-1]

    def _origin_outside(self, node: Node, value: Value, is_nan: bool) -> Origin:
        if is_nan and origins.is_mask(value) and node.kind == "op":
            return Origin(node, "mask", spoiled=node)
        is_gradient = value.role == "gradient"
        is_scaled_seed = is_gradient and not value.name and self.facts.scale_at(node) > 1
        if is_scaled_seed:
            return Origin(node, "overflow")
        return Origin(node, "input" if is_nan or is_gradient else "mask")

    def _origin_in_op(self, node: Node, is_nan: bool) -> Origin:
        facts = self.facts
        is_written_out = base(node) == "lift_fresh" or not all(map(math.isfinite, facts.scalars(node).values()))
        if is_written_out:
            return Origin(node, "mask")
        if origins.constant_of(facts, node):
            return Origin(node, "constant", spoiled=node if is_nan else None)
        if singular.is_singular(facts, node) and not is_too_large(facts, node):
            return Origin(node, "singular" if is_nan or singular.explain(facts, node) else "pole")
        return Origin(node, "overflow")

    def _walk_back_from_results(self) -> None:
        """Tell each origin that is at fault which results it has reached, and through which nodes."""
        reaches: dict[str, set[str]] = defaultdict(set)
        for node_id, what, must_be_finite in self._results():
            if origin := self.blame.get(node_id):
                if must_be_finite and not origin.at_fault and origin.kind != "mask":
                    origin.spoiled = origin.node
                if origin.at_fault:
                    reaches[node_id].add(what)
        for node in reversed(self.facts.nodes):
            if node.id in reaches and (origin := self.blame[node.id]).at_fault:
                origin.reached += sorted(reaches[node.id] - set(origin.reached))
                origin.consequences.append(node)
                for source in self.earlier[node.id]:
                    reaches[source] |= reaches[node.id]
        for origin in self.origins:
            origin.consequences.reverse()

    def _results(self) -> Iterator[tuple[str, str, bool]]:
        """The nodes whose values matter, a word for each, and whether even a mask would be wrong there."""
        facts, failure = self.facts, self.facts.failure
        for output in facts.evidence.outputs:
            if output.nonfinite:
                is_constant = (origin := self.blame.get(output.node_id)) is not None and origin.kind == "constant"
                # A constant that leaves no element finite has not served as a mask.
                yield output.node_id, "the output", output.numel == (output.nonfinite if is_constant else 1)
        is_about_values = failure is not None and bool(OF_NONFINITE.search(failure.message))
        masks_returned = any(output.nonfinite and output.numel > 1 for output in facts.evidence.outputs)
        # Code that raises by itself has just tested something.
        tested = facts.nodes[-_LAST_OPS:] if failure and (is_about_values or not facts.failed) else []
        for node in [node for node in tested if _tests(node) or node is facts.failed] + errors.asserting(facts):
            yield from ((source, "the exception", True) for source in self.earlier[node.id])
        for node in facts.nodes:
            if base(node) == "_local_scalar_dense":
                yield from ((source, "a number that the code reads", True) for source in self.earlier[node.id])
            if node.id not in self.blame or not any(value.nonfinite for value in node.outputs):
                continue
            if node.call.name == GRADIENT_STORE:
                yield node.id, "the gradients", True
            elif base(node).startswith("_fused") and not node.outputs[0].nonfinite:
                continue  # Its results include the gradients that made it skip the step.
            elif in_place(node) and (state := facts.states.get(node.id)) and not state.nonfinite:
                yield node.id, "the weights" if node.call.phase == "optimizer" else state.name or "stored state", False
            elif node.call.phase == "forward" and not self._is_read(node):
                if node.outputs[0].numel == 1:
                    yield node.id, "the loss" if facts.settings.mode == "train" else "the output", not masks_returned
                elif facts.settings.recorded or not facts.evidence.outputs:
                    yield node.id, "the last result", False

    def _is_read(self, node: Node) -> bool:
        if in_place(node) or base(node) == "detach":
            return True  # Autograd saves a result by detaching it.
        readers = self.facts.readers(node)
        return any(reader.call.phase == "forward" and base(reader) != "detach" for reader in readers)

    def _candidate(self, origin: Origin) -> Candidate | None:
        facts, node = self.facts, origin.node
        if not origin.reached:
            return self._absorbed(origin) if origin.kind in ("overflow", "constant") else None
        if collective := origins.delivering_collective(facts, node):
            if any(value.nonfinite for value in collective.inputs):
                return None  # This rank sent one too, and that has its own origin.
            candidate = origins.received(facts, collective)
        elif origin.kind == "overflow":
            candidate = origins.overflow(facts, node)
        elif origin.kind == "constant":
            candidate = origins.constant(facts, node, origin.spoiled)
        elif origin.kind == "input":
            candidate = origins.bad_input(facts, node)
        elif origin.kind == "mask":
            candidate = origins.spoiled_mask(facts, node, origin.spoiled or node)
        else:
            candidate = (
                singular.explain(facts, node) or undefined.explained(facts, node) or singular.unexplained(facts, node)
            )
        reached = [what for what in origin.reached if what != "the loss" or "the output" not in origin.reached]
        if candidate.severity != "note" and (named := sorted(set(reached) - {"the exception"}, reverse=True)):
            candidate.message += f" It reaches {listing(named)}."
        if "the exception" in reached and facts.failure:
            candidate.covers.add(facts.failure_id)
        if reached == ["the loss"] and base(node) == "sum" and node.reads[:1] and self._is_output(node.reads[0]):
            candidate.severity = "note"  # Only the value of the `loss=` function is lost.
        return candidate

    def _is_output(self, node_id: str) -> bool:
        node = self.facts.by_id[node_id]
        makers = {output.node_id for output in self.facts.evidence.outputs}
        return node_id in makers or (node.kind == "view" and any(map(self._is_output, node.reads)))

    def _absorbed(self, origin: Origin) -> Candidate | None:
        numeric = [n for n in origin.absorbers if n.call.phase == origin.node.call.phase and not _tests(n)]
        if origin.node.outputs[0].dtype != "float16":
            return None
        if not numeric:
            return self._thrown_away(origin)
        divider = next((node for node in numeric if base(node) in _DIVIDERS), None)
        is_constant = origin.kind == "constant"
        candidate = (origins.constant if is_constant else origins.overflow)(self.facts, origin.node)
        if (
            candidate.severity == "note"
            or (is_constant and not divider)
            or undefined.explained(self.facts, origin.node)
        ):
            return None
        absorber = divider or next((node for node in numeric if is_float(node.outputs[0].dtype)), numeric[0])
        # 1 / (1 + exp(x)) saturates as it should.
        what = "that" if candidate.check == "nonfinite" else "the inf"
        is_harmful = divider is not None and base(origin.node) != "exp"
        candidate.message += f" Then {self.facts.at(absorber)} turns {what} into a finite number, which hides it."
        candidate.severity = "warning" if is_harmful else "note"
        candidate.if_harmed, candidate.if_unharmed = "error", "note"
        candidate.nodes.append(absorber)
        candidate.covers |= {origin.node.id, *(node.id for node in numeric)}
        return candidate

    def _thrown_away(self, origin: Origin) -> Candidate | None:
        """An overflow in forward that reaches a number, such as the loss, which the code tests and then drops."""
        tests = (node for node in origin.absorbers if node.call.name in _TESTS_OF_FINITENESS)
        test = next((node for node in tests if node.inputs[0].numel == 1), None)
        if test is None or origin.kind != "overflow" or origin.node.call.phase != "forward":
            return None
        candidate = origins.overflow(self.facts, origin.node)
        if candidate.check != "overflow":
            return None
        candidate.message += f" Then {self.facts.at(test)} finds that, and the code goes on without the number."
        candidate.severity = "warning"
        candidate.if_harmed, candidate.if_unharmed = "error", "note"
        candidate.nodes.append(test)
        return candidate


def _gravity(origin: Origin) -> tuple[bool, bool, int]:
    return not origin.at_fault, origin.kind == "mask", position(origin.node)


def _tests(node: Node) -> bool:
    return bool(node.outputs) and node.outputs[0].dtype == "bool"
