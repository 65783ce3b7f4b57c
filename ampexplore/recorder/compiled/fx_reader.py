"""Turns an FX graph into nodes. Subclasses say whose call each node is."""

from __future__ import annotations

from torch import fx

from ...model.graph import Call, Node, Phase, Stage, Value
from ...model.recording import ID_PREFIXES
from ..eager.values import describe_tensor
from . import fx_nodes
from .compilation import MARK, CompiledGraph


class GraphReader:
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
        return "forward"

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
            returned = [self.nodes.get(n) for b in bodies.values() for n in b.graph.output_node().all_input_nodes]
            node.after = tuple(result.id for result in returned if result)
        elif mark:
            node.listed, node.policy, node.autocast = mark.op, mark.policy, mark.dtype
            node.reason = "autocast" if mark.casts else None
        self._append(source, node, prefix)

    def _append(self, source: fx.Node, node: Node, prefix: str) -> Node:
        node.id, node.name = f"{ID_PREFIXES[self.stage.name]}{len(self.stage.nodes)}", prefix + source.name
        node.outputs = [describe_tensor(tensor, node.id) for tensor in fx_nodes.tensors_of(source)]
        self.stage.nodes.append(node)
        self.nodes[source], self._results[source] = node, node.outputs
        return node
