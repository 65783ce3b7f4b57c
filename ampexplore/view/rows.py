"""The row of one call: its name, dtype, side operands and change of precision."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from ..analysis.casts import listed_name, operands
from ..analysis.compute import elements, forward_call, is_float_work, is_product, main_op, ran_in
from ..model.dtypes import is_float, short
from ..model.graph import Node, Value, position, principal
from ..model.recording import Recording
from . import wording
from .edges import Edge
from .parameters import parameters_of


@dataclass(slots=True)
class PrecisionChange:
    """A change of precision in a few words: "fp32 → bf16 **autocast** runs linear in bf16"."""

    before: str | None
    after: str | None
    reason: str
    text: str


@dataclass(slots=True, eq=False)
class Row:
    """A call with its `nodes`, or a group with its `children`.

    - `main`: the node that stands for a call, or for a routine of the optimizer.
    - `dtype`: that in which its main op ran; of a group, that of most of its work.
    - `result`: the dtype of what a call passes on, where that is another.
    - `flops`, `elements`: by the dtype of the op, the FLOPs and the elements that its floating-point work comes to.
    - `cast_before`, `cast_after`: the target of a cast on the way into the main op, and on the way out of it.
    - `parameters`: those that a call of the optimizer touches.
    - `sides`: operands that come from outside the flow, such as weights: name, dtype, and dtype after a cast.
    - `quiet`: only views or a counter, which the picture leaves out until asked.
    - `tally`: the calls in it, counted by the reason for their change of precision; "" for none.
    - `signature`: equal for rows with the same ops, lines and dtypes.
    """

    kind: Literal["call", "module", "function", "subgraph", "graph", "repeat", "routine", "parameter"]
    label: str
    detail: str = ""
    module: str = ""
    nodes: list[Node] = field(default_factory=list)
    main: Node | None = None
    children: list[Row] = field(default_factory=list)
    dtype: str | None = None
    result: str | None = None
    flops: Counter[str] = field(default_factory=Counter)
    elements: Counter[str] = field(default_factory=Counter)
    parameters: list[str] = field(default_factory=list)
    change: PrecisionChange | None = None
    sides: list[tuple[str, str, str]] = field(default_factory=list)
    tally: Counter[str] = field(default_factory=Counter)
    signature: int = 0
    cast_before: str | None = None
    cast_after: str | None = None
    quiet: bool = False
    opaque: bool = False
    failed: bool = False
    open: bool = False

    @property
    def dtypes(self) -> list[str]:
        """All in which its work ran: its own `dtype`, and then the others."""
        return list(dict.fromkeys(filter(None, [self.dtype, *self.dtypes_by_work()])))

    def dtypes_by_work(self) -> list[str]:
        """Matrix products count first, since they are what mixed precision is for."""
        return sorted(self.elements, key=lambda dtype: (-self.flops[dtype], -self.elements[dtype]))

    def leaves(self) -> Iterator[Row]:
        if self.nodes:
            yield self
        for child in self.children:
            yield from child.leaves()


def call_row(recording: Recording, nodes: list[Node], edges: dict[Value, list[Edge]]) -> Row:
    forward = forward_call(recording, nodes[0])
    passed_on = _passed_on(nodes, edges) if forward else []
    onward = _feeding(nodes, passed_on)
    main = main_op(nodes, preferred=onward)
    row = Row("call", f"{forward.name} backward" if forward else main.call.name, nodes=nodes, main=main)
    row.module = main.call.module
    if main.kind in ("group", "opaque") and main.call.group:
        row.label = main.short_op if main.error else "returns" if main.kind == "group" else "opaque kernel"
    row.detail = "recomputed" if main.call.phase == "recompute" else ""
    row.opaque, row.failed = main.kind == "opaque", main.error is not None
    only_views = all(node.kind == "view" and not node.reason for node in nodes)
    row.quiet = not row.failed and (only_views or _only_counts(recording, nodes))
    if main.call.phase == "optimizer":
        row.parameters = parameters_of(recording, nodes)
    if not row.failed:
        row.dtype = ran_in(main)
        result = _result(nodes, main, passed_on, is_derivative=forward is not None)
        row.result = result if result != row.dtype else None
        _weigh(recording, row)

    is_working_derivative = forward is not None and main.kind == "op" and not row.failed
    for_weights = set(nodes) - onward - {main} if is_working_derivative else set()
    changes = _note_sides(recording, row, for_weights)
    if changes:
        row.change = _change(recording, changes)
    elif row.opaque:
        row.change = PrecisionChange(None, None, "opaque", "only its boundary is seen")
    for cast in (node for node in changes if node.kind == "cast"):
        if position(cast) > position(main):
            row.cast_after = cast.outputs[0].dtype
        else:
            row.cast_before = cast.outputs[0].dtype
    if not row.quiet:
        row.tally[row.change.reason if changes and row.change else ""] += 1
    working = [node for node in nodes if node.kind != "view"]
    facts = [(n.op, n.reason, n.error, *((v.dtype, bool(v.nonfinite)) for v in n.outputs)) for n in working]
    row.signature = hash((row.label, main.call.site, row.dtype, *facts))
    return row


def _passed_on(nodes: list[Node], edges: dict[Value, list[Edge]]) -> list[Value]:
    """The gradients that a derivative hands on, the foremost first. A weight's counts only if there is no other."""
    own = set(map(position, nodes))
    results = (value for node in nodes for value in node.outputs)
    leaving = {edge: value for value in results for edge in edges[value] if edge.reader not in own}
    ranked = sorted(leaving)
    return [leaving[edge] for edge in ranked if edge.is_final == ranked[0].is_final]


def _result(nodes: list[Node], main: Node, passed_on: list[Value], is_derivative: bool) -> str | None:
    """The dtype of what a call gives. The gradients of weights are only stored, and do not count."""
    if passed_on:
        return passed_on[0].dtype
    last = nodes[-1] if nodes[-1].kind == "cast" else principal(nodes)
    # A recomputed call may be run only for what it saves, and may not get to its end.
    maker = main if is_derivative or main.call.phase == "recompute" else last
    return maker.outputs[0].dtype if maker.outputs else None


def _only_counts(recording: Recording, nodes: list[Node]) -> bool:
    """Whether a call only advances an integer that a module stores, as batch norm counts its batches."""
    values = [value for node in nodes for value in (*node.inputs, *node.outputs)]
    if any(value.shape or is_float(value.dtype) for value in values):
        return False
    return any(recording.origin(value).role == "buffer" for value in values)


def _weigh(recording: Recording, row: Row) -> None:
    for node in filter(is_float_work, row.nodes):
        dtype = ran_in(node)
        if dtype and (node is row.main or any(value.shape for value in node.inputs)):
            twin = recording.by_id.get(node.eager_id or "", node)  # Only the eager stage has FLOPs.
            row.flops[dtype] += twin.flops or int(is_product(node))
            row.elements[dtype] += elements(node)


def _note_sides(recording: Recording, row: Row, for_weights: set[Node]) -> list[Node]:
    """Fill in the row's `sides`, and give the nodes whose changes of precision are not among those."""
    sides = _side_operands(recording, row.nodes)
    changes = []
    for node in filter(wording.changes_precision, row.nodes):
        result = node.outputs[0].dtype
        cast = [recording.origin(v) for v in operands(node) if is_float(v.dtype) and v.dtype != result]
        if node.reason == "autocast" and cast and all(source in sides for source in cast):
            sides.update({source: (*sides[source][:2], result) for source in cast})
        elif node in for_weights and node.kind == "cast":
            # Under AOT a bias's gradient is cast twice. Only the last cast gives the dtype that is stored.
            earlier = recording.origin(node.inputs[0], through=("view",))
            if recording.by_id.get(earlier.producer or "") in for_weights:
                sides.pop(earlier, None)
            sides[node.outputs[0]] = ("grads", node.inputs[0].dtype, result)
        else:
            changes.append(node)
    row.sides = list(dict.fromkeys(sides.values()))
    return changes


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


def _change(recording: Recording, changes: list[Node]) -> PrecisionChange:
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
        if results[0] == ran_in(node):
            other = next(d for d in (*results, *(value.dtype for value in sources)) if d != results[0])
            rest = "statistics in" if "norm" in node.short_op else "some tensors in"
            return PrecisionChange(None, None, reason, f"runs in {short(results[0])}, with {rest} {short(other)}")
        text = f"{node.short_op} itself"
    return PrecisionChange(before, after, reason, text)
