"""Reads AOTAutograd's graphs, and links them to dynamo's and to each other."""

from __future__ import annotations

import bisect
from collections import defaultdict
from typing import Any

from torch import fx

from ...model.dtypes import is_float
from ...model.graph import GRADIENT_SUM, Call, Node, Phase, Scope, Stage, principal
from ...runtime.internals.compiler import traces_backward_under_autocast
from . import fx_nodes
from .dynamo_reader import DynamoReader
from .fx_reader import GraphReader


class ForwardReader(GraphReader):
    """AOTAutograd's forward or inference graph. Each node takes the call of the dynamo node that it came from."""

    def __init__(self, stage: Stage, module: fx.GraphModule, dynamo: DynamoReader) -> None:
        super().__init__(stage, dynamo.graph, dynamo.index)
        self.module, self.dynamo = module, dynamo
        self.sources: dict[Node, Node] = {}
        self._by_origin = {(id(source.graph), source.name): node for source, node in dynamo.nodes.items()}
        self._calls: dict[Any, Call] = {}
        self.read(module)
        for source, node in self.nodes.items():
            if node.kind != "placeholder" and (origin := self.origin_of(source)):
                self.sources[node] = origin
                node.autocast = node.autocast or origin.autocast

    def origin_of(self, node: fx.Node) -> Node | None:
        trail = list(node.meta.get("from_node") or ())
        for earlier in trail:
            if found := self._by_origin.get((earlier.graph_id, earlier.name)):
                return found
            trail += earlier.from_node
        return None

    def call_of(self, node: fx.Node) -> Call:
        origin = self.origin_of(node)
        if origin is None:
            return self.own_call(node)
        return self.copy_of(origin.call, origin.call.name, self.phase)

    def own_call(self, node: fx.Node) -> Call:
        """A pass has made this node. It is in the module of an operand from the same line."""
        site, user_site = fx_nodes.sites(node)
        calls = (self.nodes[operand].call for operand in node.all_input_nodes if operand in self.nodes)
        scope = next((call.scope for call in calls if site and call.site == site), None)
        return Call(fx_nodes.written_name(node), self.phase, scope, site, user_site, self.index)

    def copy_of(self, call: Call, name: str, phase: Phase, key: Any = None) -> Call:
        copy = Call(name, phase, call.scope, call.site, call.user_site, self.index, call.names_dtype and not key)
        return self._calls.setdefault((call, phase, key), copy)

    def describe_placeholder(self, source: fx.Node, node: Node, prefix: str) -> None:
        description: Any = source.meta.get("desc")
        value = node.outputs[0]
        while hasattr(description, "base_of") or hasattr(description, "base"):
            description = getattr(description, "base_of", None) or description.base
        placeholders = self.graph.dynamo.graph.find_nodes(op="placeholder")
        is_plain = type(description).__name__ == "PlainAOTInput" and description.idx < len(placeholders)
        if is_plain and (origin := self.dynamo.nodes.get(placeholders[description.idx])):
            value.name, value.role = origin.outputs[0].name, origin.outputs[0].role
            node.call.scope, self.sources[node] = origin.call.scope, origin
        else:
            value.name = getattr(description, "target", source.name)


class BackwardReader(ForwardReader):
    """AOTAutograd's backward graph. A node's `seq_nr` names its forward op, but is stale in places."""

    def __init__(self, stage: Stage, module: fx.GraphModule, forward: ForwardReader) -> None:
        self._forward = forward
        self._named = {node.name: node for node in forward.nodes.values()}
        self._numbered: dict[int, list[fx.Node]] = defaultdict(list)
        for source, node in forward.nodes.items():
            if node.kind != "placeholder" and "seq_nr" in source.meta:
                self._numbered[source.meta["seq_nr"]].append(source)
        self._numbers = sorted(self._numbered)
        self._links: dict[fx.Node, Node | None] = {}
        super().__init__(stage, module, forward.dynamo)
        for source, node in self.nodes.items():
            self._link(source, node)

    @property
    def phase(self) -> Phase:
        return "backward"

    def call_of(self, node: fx.Node) -> Call:
        origin = self.origin_of(node)
        if origin and origin.call.phase == "backward":  # From a custom Function's own backward.
            self._links[node] = self._result_of(origin.call.scope)
            return self.copy_of(origin.call, origin.call.name, "backward")
        if origin and node.meta.get("partitioner_tag") == "is_forward":
            self._links[node] = self._named.get(node.name)
            return self.copy_of(origin.call, origin.call.name, "recompute")
        site, user_site = fx_nodes.sites(node)
        if node.meta.get("is_gradient_acc"):
            previous = next((n.call for n in reversed(self.stage.nodes) if n.kind != "placeholder"), None)
            return Call(GRADIENT_SUM, "backward", previous.scope if previous else None, site, user_site, self.index)
        forward = self._links[node] = self._forward_of(node)
        if forward is None:
            return self.own_call(node)
        if function := _function_around(forward.call.scope):
            # Inside a Function only its own backward has ops, so this one is the engine's.
            self._links[node] = self._result_of(function)
            return Call(f"{function.name} backward", "backward", function.parent, site, user_site, self.index)
        return self.copy_of(forward.call, f"{forward.call.name} backward", "backward", key="derivative")

    def _forward_of(self, node: fx.Node) -> Node | None:
        """Ops that need no gradient repeat the last number, and some numbers have no op, so check the line."""
        position = bisect.bisect_right(self._numbers, node.meta.get("seq_nr", -1)) - 1
        if position < 0:
            return None
        number = self._numbers[position]
        first, *later = (self._forward.nodes[source] for source in self._numbered[number])
        if _function_around(first.call.scope):
            return first if number == node.meta["seq_nr"] else None
        site = fx_nodes.sites(node)[0]
        if site and site != first.call.site:
            return None
        # Functionalization replays views just ahead of the op that reads them.
        readers = (n for n in later if n.call is first.call and n.kind != "view" and first.kind == "view")
        return next((n for n in readers if first.id in n.reads and is_float(n.outputs[0].dtype)), first)

    def _result_of(self, scope: Scope | None) -> Node | None:
        function = _function_around(scope)
        inside = [n for n in self._forward.nodes.values() if _function_around(n.call.scope) is function]
        return principal(inside) if inside else None

    def _link(self, source: fx.Node, node: Node) -> None:
        if node.kind == "placeholder":
            return
        forward = self._links.get(source)
        if fx_nodes.is_unpacking(source):
            forward = self._links[source] = self._links.get(source.all_input_nodes[0])
        if forward:
            node.forward_id = forward.id
            if node not in self.sources and forward in self._forward.sources:
                self.sources[node] = self._forward.sources[forward]
        if node.call.phase == "backward" and self.origin_of(source) is None:
            node.autocast = node.autocast or (self.graph.autocast if traces_backward_under_autocast() else None)
            number = source.meta.get("seq_nr")
            inner = [u for u in source.users if u.meta.get("seq_nr") == number and not u.meta.get("is_gradient_acc")]
            of_gradient = node.kind == "cast" and node.inputs[0].role != "saved"
            if of_gradient and node.reason is None and (not inner or (forward and forward.kind == "cast")):
                node.reason = "autograd"

    def describe_placeholder(self, source: fx.Node, node: Node, prefix: str) -> None:
        value, saved = node.outputs[0], self._named.get(node.name)
        if saved is None:
            value.name, value.role = source.name, "" if prefix else "gradient"
            return
        value.name, value.role, node.forward_id = saved.outputs[0].name, "saved", saved.id
        node.call.scope, node.call.site = saved.call.scope, saved.call.site
        if saved in self._forward.sources:
            self.sources[node] = self._forward.sources[saved]


def _function_around(scope: Scope | None) -> Scope | None:
    """The outermost custom Function: autograd sees nothing within it."""
    return next((s for s in scope.lineage() if s.kind == "function"), None) if scope else None
