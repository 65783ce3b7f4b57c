"""Reads the graphs of compiled autograd, in which each op belongs to a node of the eager autograd graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from ...model.graph import GRADIENT_STORE, GRADIENT_SUM, Call, Node, Phase, Stage, engine_call
from ...model.recording import Recording
from . import fx_nodes
from .aot_reader import ForwardReader
from .compilation import AutogradNode, CompiledGraph
from .dynamo_reader import DynamoReader


class EngineReader(DynamoReader):
    """Dynamo's trace of the engine's work. `forward_ids` leads from each call to its eager forward op."""

    def __init__(
        self,
        stage: Stage,
        graph: CompiledGraph,
        index: int,
        recording: Recording,
        autograd_nodes: dict[tuple[str, int], AutogradNode],
    ) -> None:
        self._recording, self._autograd_nodes = recording, autograd_nodes
        self._engine_calls: dict[AutogradNode | None, Call] = {}
        self.forward_ids: dict[Call, str | None] = {}
        super().__init__(stage, graph, index, recording.settings, {})

    def call_of(self, node: fx.Node) -> Call:
        # After a graph break in a custom backward, the engine's frame is a real one around the graph.
        places = (*fx_nodes.stack_of(node), *self.graph.stack)
        owner = next((self._autograd_nodes[place] for place in places if place in self._autograd_nodes), None)
        forward = self._recording.by_id.get(owner.forward_id or "") if owner else None
        scope = forward.call.scope if forward else None
        site, user_site = fx_nodes.sites(node)
        if site:
            call = Call(fx_nodes.written_name(node), "backward", scope, site, user_site, self.index)
            call.names_dtype = fx_nodes.names_dtype(node)
        elif node.target is torch.add:
            return engine_call(GRADIENT_SUM, forward, self.index)
        elif owner and owner.name == GRADIENT_STORE and owner not in self._engine_calls:
            call = self._engine_calls[owner] = self._storing_call(node)
        else:
            name = owner.name if owner else fx_nodes.written_name(node)
            call = self._engine_calls.setdefault(owner, engine_call(name, forward, self.index))
        self.forward_ids[call] = forward.id if forward else None
        return call

    def _storing_call(self, node: fx.Node) -> Call:
        """Storing a gradient has no forward op, so it goes with the op that made the gradient."""
        makers = (self.nodes[operand].call for operand in node.all_input_nodes if operand in self.nodes)
        maker = next((call for call in makers if call.site), Call(""))
        return Call(GRADIENT_STORE, "backward", maker.scope, maker.site, maker.user_site, self.index)


class CompiledAutogradReader(ForwardReader):
    """What AOTAutograd makes of that trace: ATen ops, with autocast's casts."""

    dynamo: EngineReader

    def __init__(self, stage: Stage, module: fx.GraphModule, dynamo: EngineReader) -> None:
        super().__init__(stage, module, dynamo)
        checks = {node for source, node in dynamo.nodes.items() if fx_nodes.written_name(source) == "validate_outputs"}
        for node, traced in self.sources.items():
            node.forward_id = dynamo.forward_ids.get(traced.call)
            if node.kind == "cast" and not node.reason and (traced in checks or node.call.name.startswith("ToCopy")):
                node.reason = "autograd"

    @property
    def phase(self) -> Phase:
        return "backward"

    def describe_placeholder(self, source: fx.Node, node: Node, prefix: str) -> None:
        description: Any = source.meta.get("desc")
        known = dict(enumerate(self.graph.inputs))
        name, role = known.get(getattr(description, "idx", -1), ("", ""))
        node.outputs[0].name, node.outputs[0].role = name or source.name, role
