"""Joins what ran, the reference decompositions and the replays into the tree of a call."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from torch import fx

from ... import progress
from ...analysis import upcasts
from ...analysis.call_nodes import CallNodes, enclosing, is_boundary, outside_in
from ...model.decomposition import BORROWED, HIDDEN_UPCAST, Branch, Step, Tree, Why
from ...model.dtypes import name_of
from ...model.graph import Node
from ...model.recording import ID_PREFIXES, Recording
from ...model.sequences import pairs_in_order
from ...runtime import overrides
from ...runtime.program.program import only_capture
from ..eager.arguments import arguments_of
from ..eager.specs import Invocation, invocation, quiet, trouble
from . import reasons
from .likeness import examples
from .reference import References
from .registry import Registry, op_of
from .routes import ReplayedCall, Replayer, Request

Graphs = Mapping[str, list[fx.GraphModule]]
Dtypes = tuple[str, ...]

_CALLS_WORTH_A_BAR = 30
_COLLECTIVES = ("c10d", "_c10d", "_dtensor", "fsdp")


def grow(
    calls: list[CallNodes], recording: Recording, graphs: Graphs, rules: list[overrides.Rule], with_aot: bool = True
) -> list[Tree]:
    """The tree of each call. One that cannot be worked out says why. `rules` hold for AOTAutograd's tracing."""
    grower, trees = _Grower(recording, graphs), []
    bar = progress.shown("Decomposing") if len(calls) >= _CALLS_WORTH_A_BAR else nullcontext(lambda _: None)
    with only_capture(), quiet(), bar as report:
        with overrides.applied(rules):
            replays = grower.replays(calls, report, with_aot)
        for call in calls:
            try:
                trees.append(grower.tree(call, replays.get(call) or ReplayedCall()))
            except Exception as error:
                trees.append(Tree(call.head.call.name, (), (), Why(f"It could not be decomposed: {trouble(error)}.")))
    return trees


def grow_for_report(
    calls: list[CallNodes], recording: Recording, graphs: Graphs, rules: list[overrides.Rule]
) -> list[Tree]:
    """As `grow`, with two savings that each tree owns up to.

    A call that differs from an earlier one in its numbers alone borrows that tree. AOTAutograd, which would take
    most of the time, traces only for a capture that has a compiled stage.
    """
    with only_capture():
        found = examples(calls, arguments_of(recording))
    firsts = list(dict.fromkeys(example for example, _ in found.values()))
    with_aot = len(recording.stages) > 1
    own = dict(zip(firsts, grow(firsts, recording, graphs, rules, with_aot), strict=True))
    lent = {call: replace(tree, notes=(*tree.notes, BORROWED)) for call, tree in own.items()}
    return [(own if is_equal else lent)[example] for example, is_equal in found.values()]


class _Grower:
    def __init__(self, recording: Recording, graphs: Graphs) -> None:
        self._recording, self._graphs, self._arguments = recording, graphs, arguments_of(recording)
        self._registry = Registry(recording.settings.device)
        self._references = References(self._registry)

    def replays(self, calls: list[CallNodes], report: progress.Report, with_aot: bool) -> dict[CallNodes, ReplayedCall]:
        requests = {call: request for call in calls if (request := self._request(call))}
        done: dict[Any, ReplayedCall] = {}
        if requests:
            with Replayer(self._recording.settings).ready() as replayer:
                for call, request in requests.items():
                    if request.key not in done:
                        report(call.head.call.name)
                        done[request.key] = replayer.replay(request, with_aot)
        return {call: done[request.key] for call, request in requests.items()}

    def tree(self, call: CallNodes, replay: ReplayedCall) -> Tree:
        takes, returns = self._dtypes(call, replay)
        if call.head.kind == "placeholder":
            return Tree("graph input", (), returns, Why("Nothing is computed here: the graph is given this value."))
        branches = self._branches(call, replay, takes, returns)
        ran = list(filter(None, map(op_of, call.forward)))
        working = [op for op in ran if op.kind == "op" and not op.allocates]
        ops = list({op.name: op for op in (*replay.composites.values(), *(working or ran))}.values())
        forward = [branch.step for branch in branches if not branch.backward]
        return Tree(
            call=call.head.call.name,
            in_dtypes=takes,
            out_dtypes=returns,
            why=reasons.of_call(call, forward, replay, self._registry),
            autocast=reasons.of_autocast(call, self._recording.settings),
            branches=tuple(branches),
            routes=tuple(replay.routes),
            differences=tuple(reasons.of_differences(ops, replay, self._registry)),
            registrations=tuple(entry for op in ops for entry in self._registry.registrations(op)),
            notes=tuple(dict.fromkeys(reasons.remarks(call, replay))),
        )

    def _request(self, call: CallNodes) -> Request | None:
        """A custom Function is not replayed: its Python code, or an extension's, may not survive fake tensors."""
        head, first = call.head, call.forward[0]
        called = self._arguments.operators.get(head) if call.boundary else self._arguments.calls.get(head.call)
        if called is None or head.call.phase in ("backward", "optimizer"):
            return None
        ops = list(filter(None, map(op_of, call.forward)))
        if any(op.name.startswith(_COLLECTIVES) for op in ops):
            return None
        if call.boundary and first.listed == head.op:
            called = self._arguments.calls.get(first.call) or called  # As it was before its own autocast rule.
        return Request(called, first.autocast if first.listed == head.op else head.autocast, tuple(ops))

    def _dtypes(self, call: CallNodes, replay: ReplayedCall) -> tuple[Dtypes, Dtypes]:
        if replay.takes is not None:
            takes = replay.takes
        elif call.boundary:
            takes = tuple(value.dtype for value in call.boundary.inputs)
        else:
            inside = {node.id for node in call.forward}
            read = dict.fromkeys(value for node in call.forward for value in node.inputs)
            takes = tuple(value.dtype for value in read if value.producer not in inside)
        # Only the replay tells which of the ops' results the call returns.
        made = {value.dtype for node in call.forward for value in node.outputs}
        only_views = all(node.kind == "view" for node in call.forward)
        if replay.returns and not (call.boundary or only_views) and made.issuperset(replay.returns):
            return takes, replay.returns
        return takes, tuple(value.dtype for value in call.forward[-1].outputs)

    def _branches(self, call: CallNodes, replay: ReplayedCall, takes: Dtypes, returns: Dtypes) -> list[Branch]:
        reused = (self._recording.by_id[cast] for node in call.forward for cast in node.reused)
        cached = [cast for cast in dict.fromkeys(reused) if cast not in call.forward]
        forward, backward = ([node for node in part if self._is_step(node)] for part in (call.forward, call.backward))
        paths = _composite_paths(forward, replay)
        # No compiler looks into the kernel of a custom op.
        sealed = {node.call.scope for node in (*forward, *backward) if is_boundary(node) and op_of(node)}
        branches = []
        for nodes in (cached, forward, backward):
            is_backward = nodes is backward
            for node in outside_in(nodes):
                kernels = [scope.name for scope in enclosing(node) if scope in sealed]
                is_inner = (is_backward or call.boundary) and not is_boundary(node)
                via = tuple(kernels) or paths.get(node) or ((node.call.name,) if is_inner else ())
                step = self._step(node, call, via, *((returns, takes) if is_backward else (takes, returns)))
                operand = f"{self._arguments.operand_of(node)}{' (cached)' if nodes is cached else ''}".strip()
                op = None if kernels or node.error else op_of(node)
                expansions = self._references.of(op, self._invocation(node), step) if op else ()
                branches.append(Branch(step, is_backward, operand, expansions))
        return branches

    def _is_step(self, node: Node) -> bool:
        """The boundary of a Function or a composite op adds nothing to the ops within it."""
        return node.kind != "group" or ((op := op_of(node)) is not None and not self._registry.splits(op))

    def _step(self, node: Node, call: CallNodes, via: tuple[str, ...], takes: Dtypes, returns: Dtypes) -> Step:
        operands, results = (tuple(value.dtype for value in values) for values in (node.inputs, node.outputs))
        step = Step(node.op, operands, results, node.kind, node.reason or "", via)
        mark = upcasts.mark(step, takes, returns)
        if node.reason == "internal":
            step = replace(step, mark=mark if node.kind == "cast" or mark == HIDDEN_UPCAST else "")
        elif node.reason == "explicit" and call.boundary and mark == HIDDEN_UPCAST:
            step = replace(step, mark=mark)  # The caller of a custom Function or op does not see its casts.
        return replace(step, why=reasons.of_step(node, via, self._registry))

    def _invocation(self, node: Node) -> Invocation | None:
        """A compiled node's arguments are in its FX graph."""
        if not node.name:
            return self._arguments.of(node)
        stage = next(name for name, prefix in ID_PREFIXES.items() if node.id.startswith(prefix))
        read = {(value.dtype, value.shape) for value in node.inputs}
        modules = [inner for module in self._graphs.get(stage, []) for inner in module.modules()]
        for item in (item for module in modules if isinstance(module, fx.GraphModule) for item in module.graph.nodes):
            if item.name == node.name.rpartition(".")[2] and str(item.target) == node.op:
                args, kwargs = fx.node.map_arg((item.args, item.kwargs), lambda operand: operand.meta.get("val"))
                called = invocation(item.target, args, dict(kwargs))
                if called and read == {(name_of(spec.dtype), tuple(spec.shape)) for spec in called.tensors()}:
                    return called
        return None


def _composite_paths(nodes: list[Node], replay: ReplayedCall) -> dict[Node, tuple[str, ...]]:
    """The composite ops around each node, by matching what ran with the replay under inference_mode."""
    steps = next((route.steps for route in replay.routes if (route.tracer, route.mode) == ("eager", "inference")), ())
    works = [node for node in nodes if node.reason != "autocast" or node.kind != "cast"]
    entries = {step.via[:1] for step in steps if step.via or step.kind != "cast"}
    paths = dict.fromkeys(works, entries.pop()) if len(entries) == 1 else {}
    for ran, replayed in pairs_in_order([node.op for node in works], [step.op for step in steps]):
        paths[works[ran]] = steps[replayed].via
    return paths
