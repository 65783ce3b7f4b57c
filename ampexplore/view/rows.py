"""The row of one call: its name, dtype, side operands and change of precision."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..analysis.casts import listed_name, operands
from ..analysis.compute import elements, forward_call, is_float_work, is_product, main_op, ran_in
from ..model.dtypes import is_float, short
from ..model.graph import Call, Node, Value, position, principal
from ..model.recording import Recording
from . import wording
from .edges import Edge
from .parameters import parameters_of

_CAUSES = {
    "custom_fwd": "cast_inputs",
    "fsdp": "its MixedPrecisionPolicy",
    "autograd": "matches the gradient to its tensor",
}


@dataclass(slots=True)
class PrecisionChange:
    """A change of precision in a few words: "fp32 → bf16 **autocast** runs linear in bf16"."""

    before: str | None
    after: str | None
    reason: str
    text: str


class SideOperand(NamedTuple):
    """An operand from outside the flow, such as a weight, with its dtype before and after any cast."""

    name: str
    dtype: str
    cast_to: str


@dataclass(slots=True, eq=False)
class Row:
    """A call with its `nodes`, or a group with its `children`.

    - `main`: the node that stands for a call, or for a routine of the optimizer.
    - `dtype`: that in which its main op ran; of a group, that of most of its work.
    - `result`: the dtype of what a call passes on, where that is another.
    - `flops`, `elements`: by the dtype of the op, the FLOPs and the elements that its floating-point work comes to.
    - `cast_before`, `cast_after`: the target of a cast on the way into the main op, and on the way out of it.
    - `parameters`: those that a call of the optimizer touches.
    - `sides`: operands that come from outside the flow, such as weights.
    - `quiet`: only views, a counter or a dummy, which the picture leaves out until asked.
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
    sides: list[SideOperand] = field(default_factory=list)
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
    """Make the row of the call that has these nodes. For a derivative, it is named after its forward call."""
    forward = forward_call(recording, nodes[0])
    passed_on = _passed_on(nodes, edges) if forward else []
    onward = _feeding(nodes, passed_on)
    main = main_op(nodes, preferred=onward)
    row = Row("call", _label(main, forward), module=main.call.module, nodes=nodes, main=main)
    row.opaque = main.kind == "opaque"
    row.failed = main.error is not None
    if main.call.phase == "recompute":
        row.detail = "recomputed"
    if main.call.phase == "optimizer":
        row.parameters = parameters_of(recording, nodes)

    for_weights: set[Node] = set()  # The nodes of a derivative that serve only the gradients of weights.
    if not row.failed:
        only_views = all(node.kind == "view" and not node.reason for node in nodes)
        row.quiet = only_views or _only_counts(recording, nodes) or all(map(_makes_a_dummy, nodes))
        row.dtype = ran_in(main)
        result = _result(nodes, main, passed_on, is_derivative=forward is not None)
        if result != row.dtype:
            row.result = result
        _weigh(recording, row)
        if forward and main.kind == "op":
            for_weights = set(nodes) - onward - {main}

    changes = _note_sides(recording, row, for_weights)
    _note_changes(recording, row, main, changes)
    row.signature = _signature(row, main)
    return row


def _label(main: Node, forward: Call | None) -> str:
    if main.kind in ("group", "opaque") and main.call.group:
        if main.error:
            return main.short_op
        return "returns" if main.kind == "group" else "opaque kernel"
    return f"{forward.name} backward" if forward else main.call.name


def _note_changes(recording: Recording, row: Row, main: Node, changes: list[Node]) -> None:
    """Fill in the row's `change`, `cast_before`, `cast_after` and `tally`."""
    reason = ""
    if changes:
        row.change = _change(recording, changes)
        reason = row.change.reason
    elif row.opaque:
        row.change = PrecisionChange(None, None, "opaque", "only its boundary is seen")
    if not row.quiet:
        row.tally[reason] += 1
    for node in changes:
        if node.kind == "cast" and position(node) > position(main):
            row.cast_after = node.outputs[0].dtype
        elif node.kind == "cast":
            row.cast_before = node.outputs[0].dtype


def _signature(row: Row, main: Node) -> int:
    facts = []
    for node in row.nodes:
        if node.kind != "view":
            results = tuple((value.dtype, bool(value.nonfinite)) for value in node.outputs)
            facts.append((node.op, node.reason, node.error, results))
    return hash((row.label, main.call.site, row.dtype, *facts))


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


def _makes_a_dummy(node: Node) -> bool:
    """Whether a factory or a custom Function gives only tensors with no elements, as in torch 2.11's `checkpoint`."""
    if node.inputs and node.kind != "group":
        return False
    return bool(node.outputs) and all(value.numel == 0 for value in node.outputs)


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
            for source in cast:
                sides[source] = sides[source]._replace(cast_to=result)
        elif node in for_weights and node.kind == "cast":
            # Under AOT a bias's gradient is cast twice. Only the last cast gives the dtype that is stored.
            earlier = recording.origin(node.inputs[0], through=("view",))
            if recording.by_id.get(earlier.producer or "") in for_weights:
                sides.pop(earlier, None)
            sides[node.outputs[0]] = SideOperand("grads", node.inputs[0].dtype, result)
        else:
            changes.append(node)
    row.sides = list(dict.fromkeys(sides.values()))
    return changes


def _feeding(nodes: list[Node], results: list[Value]) -> set[Node]:
    """Those of a call's nodes that these results are computed by."""
    wanted = {value.producer for value in results}
    for node in reversed(nodes):
        if node.id in wanted:
            wanted.update(node.reads)
    return {node for node in nodes if node.id in wanted}


def _side_operands(recording: Recording, nodes: list[Node]) -> dict[Value, SideOperand]:
    own = {node.id for node in nodes}
    sides = {}
    for node in nodes:
        for value in node.inputs:
            if value.producer in own or not is_float(value.dtype):
                continue
            origin = recording.origin(value)
            name = _side_name(recording, node, origin)
            if name is not None:
                sides[origin] = SideOperand(name, value.dtype, value.dtype)
    return sides


def _side_name(recording: Recording, reader: Node, origin: Value) -> str | None:
    """Name an operand that comes from outside the flow. It is None for one that comes with the flow."""
    if origin.role == "gradient":
        return None
    maker = recording.by_id.get(origin.producer or "")
    is_from_forward = maker is None or maker.call.phase != "backward"
    if reader.call.phase == "backward" and (origin.role == "saved" or is_from_forward):
        return "saved"
    if origin.role == "parameter":
        return "cached weights" if reader.reused else "weights"
    if origin.role == "buffer":
        return origin.name.rpartition(".")[2]
    return None


def _change(recording: Recording, changes: list[Node]) -> PrecisionChange:
    """Describe the first of a call's changes. One that the op makes for itself counts only if there is no other."""
    node = next((node for node in changes if node.reason != "internal"), changes[0])
    sources = [value for value in operands(node) if is_float(value.dtype)]
    results = [value.dtype for value in node.outputs if is_float(value.dtype)]
    after = next((dtype for dtype in results if any(value.dtype != dtype for value in sources)), results[0])
    before = next((value.dtype for value in sources if value.dtype != after), after)
    reason = str(node.reason)
    if reason == "autocast":
        text = f"runs {listed_name(node)} in {short(after)}"
    elif reason == "promotion":
        text = " with ".join(dict.fromkeys(_promoted_operand(recording, value) for value in sources))
    elif reason == "explicit":
        text = _explicit_call(node.call, after)
    elif reason in _CAUSES:
        text = _CAUSES[reason]
    elif node.kind == "cast":
        text = f"works in {short(after)} inside"
    elif results[0] != ran_in(node):
        text = f"{node.short_op} itself"
    else:
        # The op keeps its dtype and has operands or side results in another, as a norm's statistics.
        own = results[0]
        other = next(dtype for dtype in (*results, *(value.dtype for value in sources)) if dtype != own)
        rest = "statistics" if "norm" in node.short_op else "some tensors"
        return PrecisionChange(None, None, reason, f"runs in {short(own)}, with {rest} in {short(other)}")
    return PrecisionChange(before, after, reason, text)


def _promoted_operand(recording: Recording, value: Value) -> str:
    """As "fp32 bias", or the dtype alone if it has no name."""
    name = recording.origin(value).name.rpartition(".")[2]
    return f"{short(value.dtype)} {name}".strip()


def _explicit_call(call: Call, dtype: str) -> str:
    if call.name in ("setitem", "copy_"):
        return "a write"
    return f"{call.name}({short(dtype)})" if call.names_dtype else f"{call.name}()"
