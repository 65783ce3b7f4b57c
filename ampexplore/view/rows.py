"""The row of one call: its name, dtype, side operands and change of precision."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from ..analysis.casts import listed_name, operands
from ..model.dtypes import is_float, short
from ..model.graph import GRADIENT_STORE, Call, Node, Value, position, principal
from ..model.recording import Recording
from . import wording
from .edges import Edge


@dataclass(slots=True)
class Change:
    """A change of precision in a few words: "fp32 → bf16 **autocast** runs linear in bf16"."""

    before: str | None
    after: str | None
    reason: str
    text: str


@dataclass(slots=True, eq=False)
class Row:
    """A call with its `nodes`, or a group with its `children`.

    - `main`: the node that stands for a call, or for a routine of the optimizer.
    - `edges`: those that leave it, the foremost first. `end`: the position of its last node.
    - `sides`: operands that come from outside the flow, such as weights: name, dtype, and dtype after a cast.
    - `quiet`: only views, which the picture leaves out until asked.
    - `tally`: the calls in it, counted by the reason for their change of precision; "" for none.
    - `signature`: equal for rows with the same ops, lines and dtypes.
    """

    kind: Literal["call", "module", "function", "subgraph", "graph", "repeat", "routine"]
    label: str
    detail: str = ""
    module: str = ""
    nodes: list[Node] = field(default_factory=list)
    main: Node | None = None
    children: list[Row] = field(default_factory=list)
    dtype: str | None = None
    edges: list[Edge] = field(default_factory=list)
    end: int = 0
    change: Change | None = None
    sides: list[tuple[str, str, str]] = field(default_factory=list)
    tally: Counter[str] = field(default_factory=Counter)
    signature: int = 0
    casts: bool = False
    quiet: bool = False
    opaque: bool = False
    failed: bool = False
    open: bool = False

    def follow_edges(self) -> None:
        """Take the dtype of the foremost edge, unless one that is as important has the present dtype."""
        if self.edges and all(e.dtype != self.dtype for e in self.edges if e.is_final == self.edges[0].is_final):
            self.dtype = self.edges[0].dtype

    def leaves(self) -> Iterator[Row]:
        if self.nodes:
            yield self
        for child in self.children:
            yield from child.leaves()


def forward_call(recording: Recording, node: Node) -> Call | None:
    """The call that a built-in derivative belongs to. The engine takes several steps for one `linear`."""
    forward = recording.by_id.get(node.forward_id or "")
    if forward and node.call.phase == "backward" and node.call.site == forward.call.site and not node.call.group:
        return forward.call
    return None


def call_row(recording: Recording, nodes: list[Node], edges: dict[Value, list[Edge]]) -> Row:
    main = principal(nodes)
    forward = forward_call(recording, nodes[0])
    row = Row("call", f"{forward.name} backward" if forward else main.call.name, nodes=nodes, main=main)
    row.module, row.end = main.call.module, position(nodes[-1])
    results = [value for node in nodes for value in node.outputs]
    leaving = {edge: value for value in results for edge in edges[value] if edge.reader > row.end}
    row.edges = sorted(leaving)
    if main.kind in ("group", "opaque") and main.call.group:
        row.label = main.short_op if main.error else "returns" if main.kind == "group" else "opaque kernel"
    row.detail = "recomputed" if main.call.phase == "recompute" else ""
    row.opaque, row.failed = main.kind == "opaque", main.error is not None
    row.quiet = not row.failed and all(node.kind == "view" and not node.reason for node in nodes)

    for_weights: set[Node] = set()
    if forward and not row.failed and (work := _derivative_op(nodes, edges, leaving)):
        row.main = work
        row.dtype = row.edges[0].dtype if row.edges else work.outputs[0].dtype
        passed_on = [leaving[edge] for edge in row.edges if edge.is_final == row.edges[0].is_final]
        for_weights = set(nodes).difference(_feeding(nodes, passed_on), [work])
    elif results and not row.failed:
        row.dtype = (main.outputs[0] if main.outputs and nodes[-1].kind != "cast" else results[-1]).dtype
        # A recomputed call may be run only for what it saves, which is not its result.
        if main.call.phase != "recompute":
            row.follow_edges()

    sides = _side_operands(recording, nodes)
    changes = []
    for node in filter(wording.changes_precision, nodes):
        result = node.outputs[0].dtype
        cast = [recording.origin(v) for v in operands(node) if is_float(v.dtype) and v.dtype != result]
        if node.reason == "autocast" and cast and all(source in sides for source in cast):
            sides.update({source: (*sides[source][:2], result) for source in cast})
        elif node in for_weights and node.kind == "cast":
            sides[results[0]] = ("grads", node.inputs[0].dtype, node.outputs[0].dtype)
        else:
            changes.append(node)
    row.sides = list(dict.fromkeys(sides.values()))
    if changes:
        row.change, row.casts = _change(recording, changes), any(node.kind == "cast" for node in changes)
    elif row.opaque:
        row.change = Change(None, None, "opaque", "only its boundary is seen")
    if not row.quiet:
        row.tally[row.change.reason if changes and row.change else ""] += 1
    working = [node for node in nodes if node.kind != "view"]
    facts = [(n.op, n.reason, n.error, *((v.dtype, bool(v.nonfinite)) for v in n.outputs)) for n in working]
    row.signature = hash((row.label, main.call.site, *facts))
    return row


def _derivative_op(nodes: list[Node], edges: dict[Value, list[Edge]], leaving: dict[Edge, Value]) -> Node | None:
    """The op that makes the gradient which goes on. If all are only stored, the largest: not a bias's `sum`."""
    ops = [node for node in nodes if node.kind == "op" and node.outputs and node.call.name != GRADIENT_STORE]
    if leaving and not (first := min(leaving)).is_final:
        feeding = _feeding(nodes, [leaving[first]])
        return next((node for node in reversed(ops) if node in feeding), ops[-1] if ops else None)
    last = [node for node in ops if all(edge.is_final for value in node.outputs for edge in edges[value])]
    return max(reversed(last), key=lambda node: node.outputs[0].numel or 0, default=None)


def _feeding(nodes: list[Node], results: list[Value]) -> set[Node]:
    """Those of a call's nodes that these results are computed by."""
    wanted = {value.producer for value in results}
    for node in reversed(nodes):
        wanted.update(node.reads if node.id in wanted else ())
    return {node for node in nodes if node.id in wanted}


def _side_operands(recording: Recording, nodes: list[Node]) -> dict[Value, tuple[str, str, str]]:
    own, sides = {node.id for node in nodes}, {}
    for node in nodes:
        for value in node.inputs:
            origin = recording.origin(value)
            if value.producer in own or not is_float(value.dtype) or origin.role == "gradient":
                continue
            maker = recording.by_id.get(origin.producer or "")
            from_forward = maker is None or maker.call.phase != "backward"
            if node.call.phase == "backward" and (origin.role == "saved" or from_forward):
                sides[origin] = ("saved", value.dtype, value.dtype)
            elif origin.role == "parameter":
                sides[origin] = ("cached weights" if node.reused else "weights", value.dtype, value.dtype)
            elif origin.role == "buffer":
                sides[origin] = (origin.name.rpartition(".")[2], value.dtype, value.dtype)
    return sides


def _change(recording: Recording, changes: list[Node]) -> Change:
    node = next((node for node in changes if node.reason != "internal"), changes[0])
    sources = [value for value in operands(node) if is_float(value.dtype)]
    results = [value.dtype for value in node.outputs if is_float(value.dtype)]
    after = next((dtype for dtype in results if any(value.dtype != dtype for value in sources)), results[0])
    before = next((value.dtype for value in sources if value.dtype != after), after)
    name, reason = node.call.name, str(node.reason)
    if reason == "autocast":
        text = f"runs {listed_name(node)} in {short(after)}"
    elif reason == "promotion":
        names = (recording.origin(value).name.rpartition(".")[2] for value in sources)
        text = " with ".join(
            dict.fromkeys(f"{short(v.dtype)} {n}".strip() for v, n in zip(sources, names, strict=True))
        )
    elif reason == "explicit":
        text = "a write" if name in ("setitem", "copy_") else f"{name}({short(after) if node.call.names_dtype else ''})"
    elif reason == "custom_fwd":
        text = "cast_inputs"
    elif reason == "fsdp":
        text = "its MixedPrecisionPolicy"
    elif reason == "autograd":
        text = "matches the gradient to its tensor"
    elif node.kind == "cast":
        text = f"works in {short(after)} inside"
    else:
        # The op keeps its dtype and has operands or side results in another, as a norm's statistics.
        mixed = len({value.dtype for value in sources}) > 1
        if results[0] == sources[0].dtype:
            other = next(d for d in (*results, *(value.dtype for value in sources)) if d != results[0])
            return Change(None, None, reason, f"also {'takes' if mixed else 'returns'} {short(other)}")
        text = f"{node.short_op} itself"
    return Change(before, after, reason, text)
