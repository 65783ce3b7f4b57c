"""Reads the graphs of compiled autograd, in which each op belongs to a node of the eager autograd graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from ...model.graph import GRADIENT_STORE, GRADIENT_SUM, Call, Node, Phase, Stage, engine_call
from ...model.recording import Recording
from . import fx_nodes
from .aot_reader import ForwardReader
from .compilation import CompiledGraph, Origin
from .dynamo_reader import DynamoReader


class StepReader(DynamoReader):
    """Dynamo's trace of the engine's work. `forward_ids` leads from each call to its eager forward op."""

    def __init__(
        self,
        stage: Stage,
        graph: CompiledGraph,
        index: int,
        recording: Recording,
        origins: dict[tuple[str, int], Origin],
    ) -> None:
        self._recording, self._origins = recording, origins
        self._step_calls: dict[Origin | None, Call] = {}
        self.forward_ids: dict[Call, str | None] = {}
        super().__init__(stage, graph, index, recording.settings, {})

    def call_of(self, node: fx.Node) -> Call:
        # After a graph break in a custom backward, the engine's frame is a real one around the graph.
        places = (*fx_nodes.stack_of(node), *self.graph.stack)
        origin = next((self._origins[place] for place in places if place in self._origins), None)
        forward = self._recording.by_id.get(origin.forward_id or "") if origin else None
        scope = forward.call.scope if forward else None
        site, user_site = fx_nodes.sites(node)
        if site:
            call = Call(fx_nodes.written_name(node), "backward", scope, site, user_site, self.index)
            call.names_dtype = fx_nodes.names_dtype(node)
        elif node.target is torch.add:
            return engine_call(GRADIENT_SUM, forward, self.index)
        elif origin and origin.name == GRADIENT_STORE and origin not in self._step_calls:
            call = self._step_calls[origin] = self._storing_call(node)
        else:
            name = origin.name if origin else fx_nodes.written_name(node)
            call = self._step_calls.setdefault(origin, engine_call(name, forward, self.index))
        self.forward_ids[call] = forward.id if forward else None
        return call

    def _storing_call(self, node: fx.Node) -> Call:
        """Storing a gradient has no forward op, so it goes with the op that made the gradient."""
        makers = (self.nodes[operand].call for operand in node.all_input_nodes if operand in self.nodes)
        maker = next((call for call in makers if call.site), Call(""))
        return Call(GRADIENT_STORE, "backward", maker.scope, maker.site, maker.user_site, self.index)


class CompiledAutogradReader(ForwardReader):
    """What AOTAutograd makes of that trace: ATen ops, with autocast's casts."""

    dynamo: StepReader

    def __init__(self, stage: Stage, module: fx.GraphModule, dynamo: StepReader) -> None:
        super().__init__(stage, module, dynamo)
        checks = {node for source, node in dynamo.nodes.items() if fx_nodes.written_name(source) == "validate_outputs"}
        for node, origin in self.sources.items():
            node.forward_id = dynamo.forward_ids.get(origin.call)
            if node.kind == "cast" and not node.reason and (origin in checks or node.call.name.startswith("ToCopy")):
                node.reason = "autograd"

    @property
    def phase(self) -> Phase:
        return "backward"

    def describe_placeholder(self, source: fx.Node, node: Node, prefix: str) -> None:
        description: Any = source.meta.get("desc")
        known = dict(enumerate(self.graph.inputs))
        name, role = known.get(getattr(description, "idx", -1), ("", ""))
        node.outputs[0].name, node.outputs[0].role = name or source.name, role
