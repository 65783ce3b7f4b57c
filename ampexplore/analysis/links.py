"""Finds the same call in two runs of the code. No link is better than a wrong link."""

from __future__ import annotations

import difflib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from ..model.graph import Call, Node, Stage, position, position_of, principal

# The reflected forms of Python's operators, and other spellings of one call.
_SPELLINGS = {
    "rsub": "sub", "radd": "add", "rmul": "mul", "rpow": "pow", "rdiv": "div", "rtruediv": "div",
    "truediv": "div", "rmatmul": "matmul", "rfloordiv": "floordiv", "floor_divide": "floordiv", "mod": "remainder",
}  # fmt: skip
_FUNCTION = "autograd_function_apply"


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
    places: dict[Any, tuple[list[Any], list[Any]]] = defaultdict(lambda: ([], []))
    for side, stage in enumerate((ours, theirs)):
        for call, nodes in _nodes_by_call(stage.nodes).items():
            is_derivative = call.phase == "backward" and call.group is None
            if call.phase != "recompute" and not is_derivative:
                places[call.site, call.module][side].append((spelling(call, nodes), nodes))
    matches = {}
    for left, right in places.values():
        for mine, other in _align(left, right):
            matches.update(dict.fromkeys(mine, principal(other)))
    return matches


def match_graphs(ours: Stage, theirs: Stage) -> dict[Node, Node]:
    """The same for two dynamo stages, placeholders too."""
    named = {node.outputs[0].name: node for node in theirs.nodes if node.kind == "placeholder"}
    inputs = (node for node in ours.nodes if node.kind == "placeholder" and node.outputs[0].name in named)
    return {node: named[node.outputs[0].name] for node in inputs} | match_calls(ours, theirs)


def _align(left: list[Any], right: list[Any]) -> list[tuple[list[Node], list[Node]]]:
    """Pair calls by name, in order. A call that changes nothing, like `.float()` on float32, has no op."""
    if [name for name, _ in left] == [name for name, _ in right]:
        return [(a, b) for (_, a), (_, b) in zip(left, right, strict=True)]
    # Dynamo keeps the calls that did nothing, so those that did something are paired first.
    pairs, mine, free = [], list(left), list(right)
    for views, by_size in ((False, True), (False, False), (True, True)):
        ours = [item for item in mine if (principal(item[1]).kind == "view") == views]
        theirs = [item for item in free if not views or principal(item[1]).kind == "view"]
        a, b = [[(name, by_size and _size(nodes)) for name, nodes in side] for side in (ours, theirs)]
        for i, j, length in difflib.SequenceMatcher(None, a, b, autojunk=False).get_matching_blocks():
            pairs += [(ours[i + k][1], theirs[j + k][1]) for k in range(length)]
        taken = {id(nodes) for pair in pairs for nodes in pair}
        mine, free = ([item for item in side if id(item[1]) not in taken] for side in (mine, free))
    # Dynamo keeps a Python function of torch's whole, such as multi-head attention, where eager opens it.
    alone = [nodes for _, nodes in mine if principal(nodes).kind == "op"]
    if len(alone) == 1 and (rest := [node for _, nodes in free for node in nodes if node.kind == "op"]):
        pairs.append((alone[0], rest))
    return pairs


def _size(nodes: list[Node]) -> int | None:
    return next((value.numel for value in principal(nodes).outputs), None)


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
        for node in nodes if source.reason == "custom_fwd" else ():
            node.reason = "custom_fwd" if node.kind == "cast" else node.reason


def link_compiled_autograd(stage: Stage, eager: Stage) -> None:
    """Its calls are eager's own: the backward of the same forward op, or the same line of a custom backward."""
    places: dict[Any, tuple[list[Any], list[Any]]] = defaultdict(lambda: ([], []))
    for side, nodes in enumerate((stage.nodes, eager.nodes)):
        for call, members in _nodes_by_call(nodes).items():
            if members[0].forward_id and call.phase == "backward":
                places[members[0].forward_id, call.site][side].append((spelling(call, members), members))
    for left, right in places.values():
        for nodes, candidates in _align(left, right):
            _link_twins(nodes, candidates)
            for node in nodes:
                node.source_id = node.eager_id


def _link_twins(nodes: list[Node], candidates: list[Node]) -> None:
    """Each gets the eager op that is like it, or else the call's main op."""
    for node, same in _alike(nodes, candidates) if candidates else ():
        node.eager_id = (same or principal(candidates)).id


def _alike(nodes: list[Node], candidates: list[Node]) -> Iterator[tuple[Node, Node | None]]:
    """Each node with the first candidate like it that no earlier node has taken."""
    unused = list(candidates)
    for node in nodes:
        if same := next((other for other in unused if _likeness(other) == _likeness(node)), None):
            unused.remove(same)
        yield node, same


def _likeness(node: Node) -> Any:
    return node.kind == "cast" or node.op, [(value.dtype, value.shape) for value in node.outputs]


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
    # The weight cache may spare a cast in one pass and not in the other.
    forward = [n for n in eager.nodes if n.call.phase == "forward" and n.kind != "view" and n.reason != "autocast"]
    keys = [_repeat_key(node) for node in forward]
    by_call = _nodes_by_call(eager.nodes)
    twins: dict[Call, Call] = {}
    for asker, nodes in runs.items():
        working = [node for node in nodes if node.kind != "view" and node.reason != "autocast" and node.outputs]
        wanted = [_repeat_key(node) for node in working]
        starts = [
            i for i, key in enumerate(keys) if wanted and key == wanted[0] and keys[i : i + len(wanted)] == wanted
        ]
        starts = [i for i in starts if position(forward[i]) <= position_of(asker)]
        if starts:
            repeated = min((forward[i : i + len(wanted)] for i in starts), key=partial(_misfit, working, asker))
            twins.update({a.call: b.call for a, b in zip(working, repeated, strict=True)})
            _extend_to_views(nodes, twins, eager)
    for call, twin in twins.items():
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


def _repeat_key(node: Node) -> Any:
    return node.op, node.call.site, tuple(value.shape for value in node.outputs)
