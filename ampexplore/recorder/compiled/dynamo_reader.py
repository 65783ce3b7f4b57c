"""Reads the graph that dynamo hands to a backend."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import fx

from ...model.dtypes import name_of
from ...model.graph import Call, Node, Phase, Scope, Stage
from ...model.recording import Settings
from ...runtime.internals.backends import source_name
from . import fx_nodes
from .compilation import CompiledGraph
from .fx_reader import GraphReader


class DynamoReader(GraphReader):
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
        for prefix, body, source, regions in reversed(self._backwards):
            self._regions = regions
            first, boundary = len(self.stage.nodes), self.nodes[source]
            self._around, self._depth = boundary.call.scope, len(source.meta.get("nn_module_stack") or ())
            self.read(body, prefix)
            for node in self.stage.nodes[first:]:
                node.forward_id = boundary.id

    def _read_call(self, module: fx.GraphModule, source: fx.Node, prefix: str) -> None:
        name = getattr(source.target, "__name__", "")
        if name == "_enter_autocast":
            arguments: Any = source.args
            device, dtype, enabled = (*arguments, None, True)[:3]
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
    name = re.sub(r"^[LG]\['(\w+)'\]", r"\1", source_name(placeholder))
    return re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", name)
