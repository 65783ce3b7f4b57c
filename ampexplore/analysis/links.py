"""Finds the same call in two runs of the code. No link is better than a wrong link."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from ..model.graph import Call, Node, NodeKind, Stage, position, position_of, principal
from ..model.sequences import pairs_in_order, twins_by_count

# The reflected forms of Python's operators, and other spellings of one call.
_SPELLINGS = {
    "rsub": "sub", "radd": "add", "rmul": "mul", "rpow": "pow", "rdiv": "div", "rtruediv": "div",
    "truediv": "div", "rmatmul": "matmul", "rfloordiv": "floordiv", "floor_divide": "floordiv", "mod": "remainder",
}  # fmt: skip
_FUNCTION = "autograd_function_apply"

PlaceOfCall = Callable[[Call, list[Node]], Hashable]


@dataclass(slots=True, eq=False)
class _NamedCall:
    """The nodes of a call, under the `spelling` that all stages share."""

    name: str
    nodes: list[Node]

    @property
    def kind(self) -> NodeKind:
        return principal(self.nodes).kind


def _nodes_by_call(nodes: Iterable[Node]) -> dict[Call, list[Node]]:
    found = defaultdict(list)
    for node in nodes:
        if node.kind != "placeholder":
            found[node.call].append(node)
    return found


def spelling(call: Call, nodes: list[Node]) -> str:
    if nodes[0].op.endswith(".forward") and nodes[0].kind in ("group", "opaque"):
        return _FUNCTION
    name = call.name.strip("_")
    return _SPELLINGS.get(name, name)


def match_calls(ours: Stage, theirs: Stage) -> dict[Node, Node]:
    """For each node of a dynamo stage, the main node of the same call on the same line and module."""

    def place(call: Call, nodes: list[Node]) -> Hashable:
        is_derivative = call.phase == "backward" and call.group is None
        if is_derivative or call.phase == "recompute":
            return None
        return call.site, call.module

    matches = {}
    for mine, other in _paired_calls(ours, theirs, place):
        matches.update(dict.fromkeys(mine, principal(other)))
    return matches


def match_graphs(ours: Stage, theirs: Stage) -> dict[Node, Node]:
    """The same for two dynamo stages, placeholders too."""
    named = {node.outputs[0].name: node for node in theirs.nodes if node.kind == "placeholder"}
    inputs = (node for node in ours.nodes if node.kind == "placeholder" and node.outputs[0].name in named)
    return {node: named[node.outputs[0].name] for node in inputs} | match_calls(ours, theirs)


def _paired_calls(ours: Stage, theirs: Stage, place: PlaceOfCall) -> Iterator[tuple[list[Node], list[Node]]]:
    """The nodes of each call and of its twin. Only calls with the same `place`, other than None, can be twins."""
    others = _calls_by_place(theirs, place)
    for where, calls in _calls_by_place(ours, place).items():
        for mine, other in _align(calls, others[where]):
            yield mine.nodes, other.nodes


def _calls_by_place(stage: Stage, place: PlaceOfCall) -> dict[Hashable, list[_NamedCall]]:
    found = defaultdict(list)
    for call, nodes in _nodes_by_call(stage.nodes).items():
        if (where := place(call, nodes)) is not None:
            found[where].append(_NamedCall(spelling(call, nodes), nodes))
    return found


def _align(ours: list[_NamedCall], theirs: list[_NamedCall]) -> list[tuple[_NamedCall, _NamedCall]]:
    """Pair the calls of one place by name, in order.

    A call that changes nothing, like `.float()` on float32, has no op in eager, and is a view in dynamo's graph. So
    the calls that did something are paired first.
    """
    if [call.name for call in ours] == [call.name for call in theirs]:
        return list(zip(ours, theirs, strict=True))
    pairs: list[tuple[_NamedCall, _NamedCall]] = []

    def unpaired(calls: list[_NamedCall]) -> list[_NamedCall]:
        taken = {call for pair in pairs for call in pair}
        return [call for call in calls if call not in taken]

    def pair(left: list[_NamedCall], right: list[_NamedCall], key: Callable[[_NamedCall], Hashable]) -> None:
        left, right = unpaired(left), unpaired(right)
        pairs.extend((left[i], right[j]) for i, j in pairs_in_order(list(map(key, left)), list(map(key, right))))

    working = [call for call in ours if call.kind != "view"]
    pair(working, theirs, _name_and_size)
    pair(working, theirs, lambda call: call.name)
    our_views = [call for call in ours if call.kind == "view"]
    their_views = [call for call in theirs if call.kind == "view"]
    pair(our_views, their_views, _name_and_size)

    # Dynamo keeps a Python function of torch's whole, such as multi-head attention, where eager opens it.
    alone = [call for call in unpaired(ours) if call.kind == "op"]
    opened = [node for call in unpaired(theirs) for node in call.nodes if node.kind == "op"]
    if len(alone) == 1 and opened:
        pairs.append((alone[0], _NamedCall(alone[0].name, opened)))
    return pairs


def _name_and_size(call: _NamedCall) -> Hashable:
    return call.name, next((value.numel for value in principal(call.nodes).outputs), None)


def link_dynamo(dynamo: Stage, eager: Stage) -> None:
    for node, twin in match_calls(dynamo, eager).items():
        node.source_id = node.eager_id = twin.id
        if twin.reason == "custom_fwd" and node.kind == "cast":
            node.reason = "custom_fwd"
        if node.call.name == _FUNCTION and node.call.scope:
            node.call.name = node.call.scope.name = twin.call.name


def link_aot(stage: Stage, sources: dict[Node, Node], eager: Stage) -> None:
    """Give each AOT node its eager twin: the op of that name in the call that its dynamo node matched."""
    by_id = {node.id: node for node in eager.nodes}
    forward = _nodes_by_call(eager.nodes)
    backward = defaultdict(list)
    for node in eager.nodes:
        if node.forward_id and node.call.phase == "backward":
            backward[by_id[node.forward_id].call].append(node)
    for call, nodes in _nodes_by_call(stage.nodes).items():
        source = next((sources[node] for node in nodes if node in sources), None)
        if source is None or source.eager_id is None:
            continue
        twin = by_id[source.eager_id]
        is_derivative = call.phase == "backward" and twin.call.phase != "backward"
        candidates = backward[twin.call] if is_derivative else forward[twin.call]
        _link_twins(nodes, candidates)
        for node in nodes:
            if source.reason == "custom_fwd" and node.kind == "cast":
                node.reason = "custom_fwd"


def link_compiled_autograd(stage: Stage, eager: Stage) -> None:
    """Its calls are eager's own: the backward of the same forward op, or the same line of a custom backward."""

    def place(call: Call, nodes: list[Node]) -> Hashable:
        if call.phase == "backward" and nodes[0].forward_id:
            return nodes[0].forward_id, call.site
        return None

    for nodes, candidates in _paired_calls(stage, eager, place):
        _link_twins(nodes, candidates)
        for node in nodes:
            node.source_id = node.eager_id


def _link_twins(nodes: list[Node], candidates: list[Node]) -> None:
    """Give each node the eager op that is like it, or else the call's main op."""
    if candidates:
        for node, same in _alike(nodes, candidates):
            node.eager_id = (same or principal(candidates)).id


def _alike(nodes: list[Node], candidates: list[Node]) -> Iterator[tuple[Node, Node | None]]:
    return zip(nodes, twins_by_count(nodes, candidates, key=_likeness), strict=True)


def _likeness(node: Node) -> Hashable:
    op = "cast" if node.kind == "cast" else node.op  # Each stage has its own op for a cast.
    return op, tuple((value.dtype, value.shape) for value in node.outputs)


def link_recomputation(eager: Stage) -> None:
    """Tie recomputed ops to the forward ops that they repeat, and send their derivatives there too.

    On entry a recomputed node's `forward_id` is the op whose backward asked for it.
    """
    runs = defaultdict(list)
    for node in eager.nodes:
        if node.call.phase == "recompute" and node.forward_id:
            runs[node.forward_id].append(node)
            node.forward_id = None
    if not runs:
        return
    by_call = _nodes_by_call(eager.nodes)
    for call, twin in _repeated_calls(runs, eager).items():
        call.scope = twin.scope
        for node, same in _alike(by_call[call], by_call[twin]):
            if same:
                node.forward_id = same.id
    by_id = {node.id: node for node in eager.nodes}
    for node in eager.nodes:
        if node.call.phase == "backward" and node.forward_id:
            repeat = by_id[node.forward_id]
            if repeat.call.phase == "recompute" and repeat.forward_id:
                node.forward_id, node.call.scope = repeat.forward_id, repeat.call.scope


def _repeated_calls(runs: dict[str, list[Node]], eager: Stage) -> dict[Call, Call]:
    """For each recomputed call, the forward call that it repeats. `runs` are by the op whose backward asked for them.

    A recomputation repeats one unbroken stretch of forward, which begins no later than that op.
    """
    forward = [node for node in eager.nodes if node.call.phase == "forward" and _runs_in_both_passes(node)]
    keys = [_repeat_key(node) for node in forward]
    twins: dict[Call, Call] = {}
    for asker, nodes in runs.items():
        working = [node for node in nodes if _runs_in_both_passes(node) and node.outputs]
        if not working:
            continue
        wanted = [_repeat_key(node) for node in working]
        starts = [i for i, key in enumerate(keys) if key == wanted[0] and keys[i : i + len(wanted)] == wanted]
        stretches = [forward[i : i + len(wanted)] for i in starts if position(forward[i]) <= position_of(asker)]
        if stretches:
            repeated = min(stretches, key=partial(_misfit, working, asker))
            twins.update({again.call: first.call for again, first in zip(working, repeated, strict=True)})
            _extend_to_views(nodes, twins, eager)
    return twins


def _runs_in_both_passes(node: Node) -> bool:
    """The weight cache may spare a cast in one pass and not in the other."""
    return node.kind != "view" and node.reason != "autocast"


def _misfit(again: list[Node], asker: str, forward: list[Node]) -> tuple[int, int]:
    """Blocks are alike, so the one that was repeated is told by its modules, and then by how near it is."""
    strangers = sum(a.call.module != b.call.module for a, b in zip(again, forward, strict=True))
    return strangers, max(position_of(asker) - position(forward[-1]), 0)


def _extend_to_views(nodes: list[Node], twins: dict[Call, Call], eager: Stage) -> None:
    """Pair the calls that only made views and casts, as the last one does when recomputation stops within it.

    They lie between the others, in the same order in both passes.
    """
    calls = list(dict.fromkeys(node.call for node in nodes))
    matched = {twins[call] for call in calls if call in twins}
    span = [position(node) for node in eager.nodes if node.call in matched]
    margin = sum(node.call not in twins for node in nodes)
    nearby = eager.nodes[max(0, min(span) - margin) : max(span) + margin + 1]
    theirs = list(dict.fromkeys(node.call for node in nearby if node.call.phase == "forward"))
    first = next(index for index, call in enumerate(calls) if call in twins)
    start = theirs.index(twins[calls[first]])
    for ours, others in ((calls[first:], theirs[start:]), (calls[:first][::-1], theirs[:start][::-1])):
        at = 0
        for call in ours:
            alike = (c for c in others[at:] if c not in matched and (c.name, c.site) == (call.name, call.site))
            same = twins.get(call) or next(alike, None)
            if same and same in others:
                twins[call], at = same, others.index(same) + 1


def _repeat_key(node: Node) -> Hashable:
    return node.op, node.call.site, tuple(value.shape for value in node.outputs)
