"""Turns the FX graphs of a compilation into the nodes of stages."""

from __future__ import annotations

import bisect
import re
from collections import defaultdict
from typing import Any

import torch
from torch import fx

from ..model.dtypes import is_float, name_of
from ..model.graph import GRADIENT_SUM, Call, Node, Phase, Scope, Stage, Value, principal
from ..model.recording import Settings
from . import fx_nodes
from .compiled import MARK, CompiledGraph
from .values import describe_tensor

_ID_PREFIXES = {"dynamo": "d", "aot_forward": "f", "aot_backward": "b", "aot_inference": "i"}


class _Reader:
    """Appends one graph, with its subgraphs, to a stage."""

    def __init__(self, stage: Stage, graph: CompiledGraph, index: int) -> None:
        self.stage, self.graph, self.index = stage, graph, index
        self.nodes: dict[fx.Node, Node] = {}
        self._results: dict[fx.Node, list[Value]] = {}

    def read(self, module: fx.GraphModule, prefix: str = "") -> None:
        for node in module.graph.nodes:
            if node.op in ("placeholder", "get_attr"):
                self._read_placeholder(module, node, prefix)
            elif node.op != "output":
                self._read_call(module, node, prefix)

    def call_of(self, node: fx.Node) -> Call:
        raise NotImplementedError

    def describe_placeholder(self, source: fx.Node, node: Node, prefix: str) -> None:
        raise NotImplementedError

    def read_subgraphs(self, bodies: dict[str, fx.GraphModule], node: fx.Node, call: Call) -> None:
        for prefix, body in bodies.items():
            self.read(body, prefix)

    def _read_placeholder(self, module: fx.GraphModule, source: fx.Node, prefix: str) -> None:
        tensors = fx_nodes.tensors_of(source)
        if tensors and source not in self._results:
            call = Call(source.op, self.phase, graph=self.index)
            node = self._append(source, Node(source.op, call, [], kind="placeholder"), prefix)
            self.describe_placeholder(source, node, prefix)

    @property
    def phase(self) -> Phase:
        return "backward" if self.stage.name == "aot_backward" else "forward"

    def _read_call(self, module: fx.GraphModule, source: fx.Node, prefix: str) -> None:
        mark = source.meta.pop(MARK, None)
        operands = fx_nodes.operand_nodes(source)
        inputs = [value for operand in operands for value in self._results.get(operand, [])]
        if not inputs and not fx_nodes.tensors_of(source):
            return
        if fx_nodes.is_unpacking(source) and operands[0] in self.nodes:
            parts = fx_nodes.example(operands[0])
            position = source.args[1] % len(parts) if isinstance(source.args[1], int) else 0
            start = len(fx_nodes.tensors_among(parts[:position]))
            inputs = inputs[start : start + len(fx_nodes.tensors_of(source))]
            call = self.nodes[operands[0]].call
            if not inputs:
                return
        else:
            call = self.call_of(source)
        node = Node(fx_nodes.op_name(source), call, inputs, kind=fx_nodes.kind_of(source))
        node.promotes = fx_nodes.promotes(source)
        attributes = (operand for operand in operands if operand.op == "get_attr")
        bodies = {f"{prefix}{a.target}.": getattr(module, str(a.target), None) for a in attributes}
        if bodies := {name: body for name, body in bodies.items() if isinstance(body, fx.GraphModule)}:
            node.kind = "group"
            self.read_subgraphs(bodies, source, call)
            returned = [
                self.nodes.get(n) for b in bodies.values() for n in b.graph.output_node().all_input_nodes
            ]
            node.after = tuple(result.id for result in returned if result)
        elif mark:
            node.listed, node.policy, node.autocast = mark.op, mark.policy, mark.dtype
            node.reason = "autocast" if mark.casts else None
        self._append(source, node, prefix)

    def _append(self, source: fx.Node, node: Node, prefix: str) -> Node:
        node.id, node.name = f"{_ID_PREFIXES[self.stage.name]}{len(self.stage.nodes)}", prefix + source.name
        node.outputs = [describe_tensor(tensor, node.id) for tensor in fx_nodes.tensors_of(source)]
        self.stage.nodes.append(node)
        self.nodes[source], self._results[source] = node, node.outputs
        return node


class DynamoReader(_Reader):
    """A custom Function is one node with two subgraphs. Its backward is read last, by `finish`."""

    def __init__(
        self, stage: Stage, graph: CompiledGraph, index: int, settings: Settings, paths: dict[int, str]
    ) -> None:
        super().__init__(stage, graph, index)
        self._devices, self._paths = (settings.device, settings.rules), paths
        self._scopes: dict[tuple[Scope | None, str], Scope] = {}
        self._regions: list[str | None] = [graph.autocast]
        self._backwards: list[tuple[str, fx.GraphModule, fx.Node, list[str | None]]] = []
        self._phase: Phase = "forward"
        self._around: Scope | None = None
        self._depth = 0  # How many entries of a node's module stack `_around` already covers.
        for module_id, name in graph.modules:
            self._around = self._module_scope(self._around, str(module_id), name)
        placeholders = graph.dynamo.graph.find_nodes(op="placeholder")
        self._inputs = dict(zip(placeholders, graph.inputs, strict=False))
        self.read(graph.dynamo)

    @property
    def phase(self) -> Phase:
        return self._phase

    def finish(self) -> None:
        self._phase = "backward"
        for prefix, body, source, self._regions in reversed(self._backwards):
            first, boundary = len(self.stage.nodes), self.nodes[source]
            self._around, self._depth = boundary.call.scope, len(source.meta.get("nn_module_stack") or ())
            self.read(body, prefix)
            for node in self.stage.nodes[first:]:
                node.forward_id = boundary.id

    def _read_call(self, module: fx.GraphModule, source: fx.Node, prefix: str) -> None:
        name = getattr(source.target, "__name__", "")
        if name == "_enter_autocast":
            device, dtype, enabled = (*source.args, None, True)[:3]
            outer = self._regions[-1]
            inner = name_of(dtype or outer or torch.get_autocast_dtype(str(device))) if enabled else None
            self._regions.append(inner if device in self._devices else outer)
        elif name == "_exit_autocast" and len(self._regions) > 1:
            self._regions.pop()
        super()._read_call(module, source, prefix)
        if source in self.nodes:
            self.nodes[source].autocast = self.nodes[source].autocast or self._regions[-1]

    def call_of(self, node: fx.Node) -> Call:
        scope = self._around
        for key, (_, kind) in list((node.meta.get("nn_module_stack") or {}).items())[self._depth :]:
            scope = self._module_scope(scope, key, getattr(kind, "__name__", str(kind)))
        site, user_site = fx_nodes.sites(node)
        name, names_dtype = fx_nodes.written_name(node), fx_nodes.names_dtype(node)
        return Call(name, self._phase, scope, site or self.graph.site, user_site, self.index, names_dtype)

    def read_subgraphs(self, bodies: dict[str, fx.GraphModule], node: fx.Node, call: Call) -> None:
        is_function = call.name == "autograd_function_apply"
        call.scope = Scope("function" if is_function else "subgraph", call.name, call.scope, call.module)
        before = self._around, self._depth
        self._around, self._depth = call.scope, len(node.meta.get("nn_module_stack") or ())
        for position, (prefix, body) in enumerate(bodies.items()):
            if is_function and position == 1:
                self._backwards.append((prefix, body, node, list(self._regions)))
            else:
                self.read(body, prefix)
        self._around, self._depth = before

    def _read_placeholder(self, module: fx.GraphModule, source: fx.Node, prefix: str) -> None:
        # A subgraph's placeholder has the very example tensor of the node that it stands for.
        tensor = fx_nodes.example(source)
        for outer in reversed(self._results) if prefix and isinstance(tensor, torch.Tensor) else ():
            if fx_nodes.example(outer) is tensor and (self._phase == "forward" or outer.name == source.name):
                self._results[source] = self._results[outer]
                break
        super()._read_placeholder(module, source, prefix)

    def describe_placeholder(self, source: fx.Node, node: Node, prefix: str) -> None:
        name, role = self._inputs.get(source, ("", ""))
        value = node.outputs[0]
        value.name = name or _variable_name(source)
        value.role = role or ("gradient" if self._phase == "backward" else "input")
        if role in ("parameter", "buffer"):
            node.call.scope = Scope("module", "", None, name.rpartition(".")[0])

    def _module_scope(self, parent: Scope | None, key: str, name: str) -> Scope:
        """`key` is the module's id, with "@1" appended for its second call."""
        if (parent, key) not in self._scopes:
            module_id = key.partition("@")[0]
            path = self._paths.get(int(module_id)) if module_id.isdigit() else None
            inherited = parent.module if parent else ""
            self._scopes[parent, key] = Scope("module", name, parent, inherited if path is None else path)
        return self._scopes[parent, key]


def _variable_name(placeholder: fx.Node) -> str:
    """Dynamo's `L['x']` as "x"."""
    name = getattr(getattr(placeholder, "_dynamo_source", None), "name", placeholder.name)
    name = re.sub(r"^[LG]\['(\w+)'\]", r"\1", name() if callable(name) else name)
    return re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", name)


class ForwardReader(_Reader):
    """AOTAutograd's forward or inference graph. Each node takes the call of the dynamo node that it came from."""

    def __init__(self, stage: Stage, module: fx.GraphModule, dynamo: DynamoReader) -> None:
        super().__init__(stage, dynamo.graph, dynamo.index)
        self.dynamo = dynamo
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
        for step in trail:
            if found := self._by_origin.get((step.graph_id, step.name)):
                return found
            trail += step.from_node
        return None

    def call_of(self, node: fx.Node) -> Call:
        origin = self.origin_of(node)
        if origin is None:
            site, user_site = fx_nodes.sites(node)
            return Call(fx_nodes.written_name(node), self.phase, None, site, user_site, self.index)
        return self.copy_of(origin.call, origin.call.name, self.phase)

    def copy_of(self, call: Call, name: str, phase: Phase, key: Any = None) -> Call:
        copy = Call(
            name, phase, call.scope, call.site, call.user_site, self.index, call.names_dtype and not key
        )
        return self._calls.setdefault((call, phase, key), copy)

    def describe_placeholder(self, source: fx.Node, node: Node, prefix: str) -> None:
        description, value = source.meta.get("desc"), node.outputs[0]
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
            return Call(GRADIENT_SUM, "backward", previous and previous.scope, site, user_site, self.index)
        forward = self._links[node] = self._forward_of(node)
        if forward is None:
            return Call(fx_nodes.written_name(node), "backward", None, site, user_site, self.index)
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
            # AOTAutograd traces backward under the autocast state around the compiled call.
            same_as_forward = torch._functorch.config.backward_pass_autocast == "same_as_forward"
            node.autocast = node.autocast or (self.graph.autocast if same_as_forward else None)
            number = source.meta.get("seq_nr")
            inner = [
                u
                for u in source.users
                if u.meta.get("seq_nr") == number and not u.meta.get("is_gradient_acc")
            ]
            if (
                node.kind == "cast"
                and node.reason is None
                and (not inner or (forward and forward.kind == "cast"))
            ):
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
