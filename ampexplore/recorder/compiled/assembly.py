"""Makes linked stages of one compilation, each with a word on how it ended."""

from __future__ import annotations

from dataclasses import replace

from torch import fx

from ...analysis import links
from ...model.graph import Node, Stage
from ...model.recording import Recording
from .aot_reader import BackwardReader, ForwardReader
from .compilation import Compilation
from .compiled_autograd_reader import CompiledAutogradReader, EngineReader
from .dynamo_reader import DynamoReader
from .fx_reader import GraphReader

_MOST_EXAMPLES = 3
_WITH_BACKWARD = ("aot_backward", "compiled_autograd", "inductor")


class Assembly:
    """`stages` are dynamo's and then those lowered from it; `modules` are the FX graphs of each.

    The first stage after dynamo's gets the forward graphs, and the last the backward graphs.
    """

    def __init__(
        self, compilation: Compilation, names: tuple[str, ...], recording: Recording, paths: dict[int, str]
    ) -> None:
        self.stages = [Stage(name) for name in names]
        self.modules: dict[str, list[fx.GraphModule]] = {stage.name: [] for stage in self.stages}
        self._compilation, self._recording, self._paths = compilation, recording, paths
        self._nodes: dict[fx.Node, Node] = {}
        self._sources: dict[Node, Node] = {}  # From a lowered node to its dynamo node.
        self.modules["dynamo"] = [graph.dynamo for graph in compilation.graphs]
        for reader in self._read():
            self._nodes |= reader.nodes
            if isinstance(reader, ForwardReader):
                self.modules[reader.stage.name].append(reader.module)
                self._sources |= reader.sources
        self._take_real_dtypes()
        self._link()
        self._mark_failure()
        for stage in self.stages:
            self._judge(stage)

    def _read(self) -> list[GraphReader]:
        dynamo, forward, backward = self.stages[0], self.stages[1], self.stages[-1]
        graphs, settings = self._compilation.graphs, self._recording.settings
        traced = [DynamoReader(dynamo, graph, index, settings, self._paths) for index, graph in enumerate(graphs)]
        for reader in reversed(traced):
            reader.finish()
        links.link_dynamo(dynamo, self._recording.stages["eager"])
        firsts = [ForwardReader(forward, r.graph.forward, r) for r in traced if r.graph.forward is not None]
        seconds = [BackwardReader(backward, r.graph.backward, r) for r in firsts[::-1] if r.graph.backward]
        return [*traced, *firsts, *reversed(seconds)]

    def _take_real_dtypes(self) -> None:
        """Tracing asks a fake kernel for each dtype, and some differ from the real one."""
        traced: dict[Node, list[str]] = {}
        for source, dtypes in self._compilation.real_dtypes.items():
            if node := self._nodes.get(source):
                traced[node] = [value.dtype for value in node.outputs]
                for value, dtype in zip(node.outputs, dtypes, strict=True):
                    value.dtype = dtype
        # Dynamo's graph runs only as AOTAutograd's, where one of its results is the last of that shape.
        results = {
            (self._sources[node], value.shape): value
            for node in self.stages[1].nodes
            if node in self._sources
            for value in node.outputs[:1]
        }
        changed = {node.id for node in traced}
        for (origin, shape), value in results.items():
            mine = origin.outputs[0] if origin.outputs else None
            if mine and mine.shape == shape and value.producer in changed and mine.dtype != value.dtype:
                traced[origin], mine.dtype = [v.dtype for v in origin.outputs], value.dtype
        for stage in self.stages:
            wrong = [node for node in stage.nodes if node in traced]
            examples = dict.fromkeys(
                f"{node.short_op} returned {', '.join(v.dtype for v in node.outputs)}, not {', '.join(traced[node])}"
                for node in wrong
                if node.kind not in ("view", "placeholder")
            )
            if wrong:
                stage.notes.append(
                    f"At {len(wrong)} of these nodes, running gave other dtypes than the graph's metadata. "
                    f"The real ones are shown. {'; '.join(list(examples)[:_MOST_EXAMPLES])}".strip()
                )

    def _link(self) -> None:
        # Inductor's graph, and a training capture's inference graph, come from a second run of dynamo.
        shown = self._recording.stages.get("dynamo")
        twins = links.match_graphs(self.stages[0], shown) if shown else None
        for node, source in self._sources.items():
            twin = source if twins is None else twins.get(source)
            node.source_id = twin.id if twin else None
        for stage in self.stages[1:]:
            links.link_aot(stage, self._sources, self._recording.stages["eager"])

    def _mark_failure(self) -> None:
        failure, failed = self._compilation.failure, self._compilation.failed_node
        if failure and failed and (node := self._nodes.get(failed)):
            failure.site, node.error = node.call.site, f"{failure.kind}: {failure.message}"
            if failure.phase == "forward" and node in self._sources:
                self._sources[node].error = node.error

    def _judge(self, stage: Stage) -> None:
        """An empty stage is never a success."""
        compilation = self._compilation
        failure, loose = compilation.failure, compilation.loose_ops
        stage.breaks = list(compilation.breaks)
        if failure and failure.phase == "backward" and stage.name not in _WITH_BACKWARD:
            failure = None
        if stage.name != "dynamo":
            failure = next((graph.aot_failure for graph in compilation.graphs if graph.aot_failure), failure)
        if failure:
            culprit = next((node.id for node in stage.nodes if node.error), None)
            stage.status, stage.failure = "failed", replace(failure, node_id=culprit)
            if _has_ops(stage):
                stage.notes.append("The graphs that were traced before the error are shown.")
        elif _has_ops(stage):
            if loose:
                stage.notes.append(f"Ops that ran outside these graphs, eagerly: {loose:,}.")
        elif stage.name == "aot_backward" and _has_ops(self.stages[1]):
            stage.status = "empty"
            stage.notes.append("No compiled op needs a gradient, so AOTAutograd made no backward graph.")
        elif loose:
            why = compilation.breaks[0].reason if compilation.breaks else "it found no frame to trace."
            stage.status = "skipped"
            stage.notes.append(f"Dynamo skipped this code, which torch.compile would run eagerly. Why: {why}")
        else:
            stage.status = "empty"
            stage.notes.append("No backward op ran." if stage.name == "compiled_autograd" else "No tensor op ran.")
        for index, graph in enumerate(compilation.graphs if _has_ops(stage) else ()):
            if graph.runs > 1:
                stage.notes.append(f"Graph {index} ran {graph.runs} times; modules and links are its first run's.")
            if stage.name == "aot_forward" and graph.forward and graph.backward is None:
                stage.notes.append(f"Nothing in graph {index} needs a gradient, so it is an inference graph.")


class BackwardAssembly(Assembly):
    """Compiled autograd traces eager autograd's graph, so its nodes link straight to the eager stage."""

    def _read(self) -> list[GraphReader]:
        dynamo, lowered = self.stages
        graphs, autograd_nodes = self._compilation.graphs, self._compilation.autograd_nodes
        traced = [
            EngineReader(dynamo, graph, index, self._recording, autograd_nodes) for index, graph in enumerate(graphs)
        ]
        return [*traced, *(CompiledAutogradReader(lowered, r.graph.forward, r) for r in traced if r.graph.forward)]

    def _link(self) -> None:
        links.link_compiled_autograd(self.stages[1], self._recording.stages["eager"])


def _has_ops(stage: Stage) -> bool:
    return any(node.kind != "placeholder" for node in stage.nodes)
