"""Folds a stage into rows: one per call, inside modules that open and close, with repeats gathered."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from ..analysis.casts import listed_name, operands
from ..model.dtypes import is_float, short
from ..model.graph import GRADIENT_SUM, Call, Node, Scope, Stage, Value, principal
from ..model.recording import Recording
from . import wording

_LONGEST_PERIOD = 8
_OPEN_ROWS = 44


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

    - `main`: the node that stands for a call.
    - `sides`: operands that come from outside the flow, such as weights: name, dtype, and dtype after a cast.
    - `quiet`: only views, which the picture leaves out until asked.
    - `tally`: the calls in it, counted by the reason for their change of precision; "" for none.
    - `signature`: equal for rows with the same ops, lines and dtypes.
    """

    kind: Literal["call", "module", "function", "subgraph", "graph", "repeat"]
    label: str
    detail: str = ""
    module: str = ""
    nodes: list[Node] = field(default_factory=list)
    main: Node | None = None
    children: list[Row] = field(default_factory=list)
    dtype: str | None = None
    change: Change | None = None
    sides: list[tuple[str, str, str]] = field(default_factory=list)
    tally: Counter[str] = field(default_factory=Counter)
    signature: int = 0
    casts: bool = False
    quiet: bool = False
    opaque: bool = False
    failed: bool = False
    open: bool = False

    def leaves(self) -> Iterator[Row]:
        if self.nodes:
            yield self
        for child in self.children:
            yield from child.leaves()


@dataclass(slots=True)
class Pass:
    """Forward, backward with its recomputation, or the optimizer."""

    name: str
    rows: list[Row]
    inputs: dict[Value, Node]  # With the first node that reads each.

    @property
    def tally(self) -> Counter[str]:
        return sum((row.tally for row in self.rows), Counter())


def outline(recording: Recording, stage: Stage) -> list[Pass]:
    passes: dict[str, list[list[Node]]] = {}
    for nodes in _merged_calls(recording, stage):
        phase = nodes[0].call.phase
        passes.setdefault("backward" if phase == "recompute" else phase, []).append(nodes)
    home = {node.id: index for calls in passes.values() for index, nodes in enumerate(calls) for node in nodes}
    escaping = {
        value
        for calls in passes.values()
        for index, nodes in enumerate(calls)
        for node in nodes
        for value in node.inputs
        if value.producer and home.get(value.producer) != index
    }
    many_graphs = len({node.call.graph for node in stage.nodes}) > 1
    seeds = wording.seeds(stage.nodes)
    result = []
    for name, calls in passes.items():
        rows = _nest([_call_row(recording, nodes, escaping, seeds) for nodes in calls], many_graphs)
        _open_some(rows)
        result.append(Pass(name, rows, _inputs(recording, calls, name)))
    return result


def _forward_call(recording: Recording, node: Node) -> Call | None:
    """The call that a built-in derivative belongs to. The engine takes several steps for one `linear`."""
    forward = recording.by_id.get(node.forward_id or "")
    if forward and node.call.phase == "backward" and node.call.site == forward.call.site and not node.call.group:
        return forward.call
    return None


def _merged_calls(recording: Recording, stage: Stage) -> list[list[Node]]:
    merged: list[list[Node]] = []
    previous = None
    for call, nodes in stage.calls():
        if nodes[0].kind == "placeholder":
            continue
        key = _forward_call(recording, nodes[0]) or (previous if call.name == "AccumulateGrad" else None)
        if key is not None and key is previous:
            merged[-1] += nodes
        else:
            merged.append(list(nodes))
        previous = key
    return merged


def _inputs(recording: Recording, calls: list[list[Node]], name: str) -> dict[Value, Node]:
    role = {"forward": "input", "backward": "gradient"}.get(name)
    found: dict[Value, Node] = {}
    for node in (node for nodes in calls for node in nodes):
        for value in node.inputs:
            if value.role == role and (not value.producer or recording.by_id[value.producer].kind == "placeholder"):
                found.setdefault(value, node)
    return found


def _call_row(recording: Recording, nodes: list[Node], escaping: set[Value], seeds: set[Value]) -> Row:
    main = principal(nodes)
    forward = _forward_call(recording, nodes[0])
    row = Row("call", f"{forward.name} backward" if forward else main.call.name, nodes=nodes)
    row.module = main.call.module
    results = [value for node in nodes for value in node.outputs]
    passed_on = [value for value in results if value in escaping]
    if forward is None and main.outputs and nodes[-1].kind != "cast":
        row.dtype = main.outputs[0].dtype
    elif results and not main.error:
        row.dtype = (passed_on or results)[-1].dtype
    if main.kind in ("group", "opaque") and main.call.group:
        row.label = "returns" if main.kind == "group" else "opaque kernel"
    row.detail = "recomputed" if main.call.phase == "recompute" else ""
    row.opaque, row.failed = main.kind == "opaque", main.error is not None
    row.quiet = not row.failed and all(node.kind == "view" and not node.reason for node in nodes)

    sides = _side_operands(recording, nodes, seeds)
    feeding = {value.producer for value in passed_on}  # The rest of a derivative is for the weights.
    for node in reversed(nodes):
        feeding.update(node.reads if node.id in feeding else ())
    for_input = [node for node in nodes if node.id in feeding and node.kind == "op"]
    row.main = principal(for_input) if forward and for_input and not main.error else main
    changes = []
    for node in filter(wording.changes_precision, nodes):
        result = node.outputs[0].dtype
        cast = [recording.origin(v) for v in operands(node) if is_float(v.dtype) and v.dtype != result]
        if node.reason == "autocast" and cast and all(source in sides for source in cast):
            sides.update({source: (*sides[source][:2], result) for source in cast})
        elif forward and passed_on and node.id not in feeding:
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


def _side_operands(recording: Recording, nodes: list[Node], seeds: set[Value]) -> dict[Value, tuple[str, str, str]]:
    own, sides = {node.id for node in nodes}, {}
    for node in nodes:
        for value in node.inputs:
            if value.producer in own or not is_float(value.dtype) or (origin := recording.origin(value)) in seeds:
                continue
            maker = recording.by_id.get(origin.producer or "")
            from_forward = maker.call.phase != "backward" if maker else origin.role != "gradient"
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


def _nest(calls: list[Row], many_graphs: bool) -> list[Row]:
    """Consecutive calls of one scope make a group."""
    top = Row("graph", "")
    trail: list[tuple[Scope | int, Row]] = []
    for row in calls:
        call = row.nodes[0].call
        scopes = call.scope.lineage() if call.scope else []
        # The model itself is the whole picture, and needs no frame.
        wanted: list[Scope | int] = [s for s in scopes if s.kind != "module" or s.parent or s.module]
        if many_graphs:
            wanted.insert(0, call.graph)
        if call.name == GRADIENT_SUM and trail and sum(not r.quiet for r in trail[-1][1].children) == 1:
            wanted = wanted[:-1] or wanted  # It would turn a layer of one call into a group.
        shared = 0
        while shared < min(len(trail), len(wanted)) and trail[shared][0] == wanted[shared]:
            shared += 1
        del trail[shared:]
        for key in wanted[shared:]:
            parent = trail[-1][1] if trail else top
            parent.children.append(_group_row(key, parent.module))
            trail.append((key, parent.children[-1]))
        (trail[-1][1] if trail else top).children.append(row)
    return _fold_repeats([row for child in top.children for row in _finish(child)])


def _group_row(key: Scope | int, around: str) -> Row:
    if isinstance(key, int):
        return Row("graph", f"graph {key}")
    if key.kind != "module":
        return Row(key.kind, key.name, "custom" if key.kind == "function" else "subgraph", key.module)
    relative = key.module.removeprefix(f"{around}.") if key.module != around else ""
    relative = f"[{relative}]" if relative.isdigit() else relative
    return Row("module", relative or key.name, key.name if relative else "", key.module)


def _finish(group: Row) -> list[Row]:
    """Sum a group up. A module of one call is just that call, and so is a custom op with nothing to show."""
    if group.nodes:
        return [group]
    children = [row for child in group.children for row in _finish(child)]
    loud = [child for child in children if not child.quiet]
    if group.kind == "module" and len(loud) == 1 and loud[0].nodes:
        loud[0].detail = " · ".join(filter(None, (group.label, loud[0].detail)))
        return children
    if len(children) == 1 and (children[0].kind, children[0].label) == (group.kind, group.label):
        return children  # A wrapper of the same name says nothing more.
    if group.kind == "function" and len(children) == 1 and children[0].opaque:
        children[0].label = group.label
        return children
    group.children = _fold_repeats(children)
    group.opaque = group.kind == "function" and children[-1].opaque
    group.quiet = not loud
    return [_summed(group, children)]


def _summed(group: Row, children: list[Row]) -> Row:
    loud = [child for child in children if not child.quiet] or children
    group.dtype, group.failed = loud[-1].dtype, any(child.failed for child in children)
    group.signature = hash((group.kind, group.detail, *(child.signature for child in loud)))
    for child in children:
        group.tally.update(child.tally)
    reasons = [(reason, number) for reason, number in group.tally.most_common() if reason]
    if group.opaque:
        group.change = Change(None, None, "opaque", "its kernel cannot be seen")
    elif reasons:
        group.change = Change(None, None, "inside", ", ".join(f"{n:,} {reason}" for reason, n in reasons))
    return group


def _fold_repeats(rows: list[Row]) -> list[Row]:
    """Keep the first of a run of equal blocks, and gather the others in one row."""
    places = [index for index, row in enumerate(rows) if not row.quiet]
    signatures = [rows[index].signature for index in places]
    places.append(len(rows))
    folded, at = rows[: places[0]], 0
    while at < len(signatures):
        period, times = _repetition(signatures, at, is_block=rows[places[at]].tally.total() > 2)
        folded += rows[places[at] : places[at + period]]
        if times > 1:
            rest = rows[places[at + period] : places[at + period * times]]
            folded.append(_repeat_row(rows[places[at]], rest, period, times - 1))
        at += period * times
    return folded


def _repetition(signatures: list[int], at: int, is_block: bool) -> tuple[int, int]:
    for period in range(1, _LONGEST_PERIOD + 1):
        unit, times = signatures[at : at + period], 1
        while signatures[at + period * times : at + period * (times + 1)] == unit:
            times += 1
        if times >= (2 if is_block and period == 1 else 3):
            return period, times
    return 1, 1


def _repeat_row(first: Row, rest: list[Row], period: int, times: int) -> Row:
    loud = [row for row in rest if not row.quiet]
    if period == 1 and first.kind == "module" and loud[0].label != first.label:
        label = loud[0].label if times == 1 else f"{loud[0].label} … {loud[-1].label}"
        detail = f"×{times}, as {first.label}"
    else:
        label, detail = f"×{times:,} more", f"as the {'row' if period == 1 else f'{period} rows'} above"
    return _summed(Row("repeat", label, detail, children=rest), rest)


def _open_some(rows: list[Row]) -> None:
    """Open groups level by level while the picture stays short, and always down to a failure.

    Where not all fits, modules with no change of precision stay closed.
    """
    shown = sum(not row.quiet for row in rows)
    all_fits = sum(row.tally.total() for row in rows) <= _OPEN_ROWS
    waiting = [row for row in rows if row.children]
    for row in waiting:
        more = sum(not child.quiet for child in row.children)
        is_worth = all_fits or row.change or row.kind != "module"
        fits = shown <= 3 or (is_worth and shown + more <= _OPEN_ROWS)
        if row.failed or (row.kind != "repeat" and not row.opaque and fits):
            row.open, shown = True, shown + more
            waiting += [child for child in row.children if child.children]
