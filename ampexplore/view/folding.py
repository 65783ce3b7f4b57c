"""Nests rows in modules that open and close, and gathers repeats."""

from __future__ import annotations

from ..analysis.words import count
from ..model.graph import GRADIENT_SUM, Scope
from .parameters import owners
from .rows import PrecisionChange, Row

_LONGEST_PERIOD = 8
_OPEN_ROWS = 44

_Key = Scope | int | str  # A module or Function, a graph, or a routine of the optimizer.


def nest(calls: list[Row], many_graphs: bool) -> list[Row]:
    """Consecutive calls of one scope make a group."""
    top = Row("graph", "")
    trail: list[tuple[_Key, Row]] = []
    for row in calls:
        call = row.nodes[0].call
        scopes = call.scope.lineage() if call.scope else []
        # The model itself is the whole picture, and needs no frame.
        wanted: list[_Key] = [s for s in scopes if s.kind != "module" or s.parent or s.module]
        if many_graphs:
            wanted.insert(0, call.graph)
        if call.phase == "optimizer":
            wanted.append(call.routine or "optimizer")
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


def _group_row(key: _Key, around: str) -> Row:
    if isinstance(key, str):
        return Row("routine", key, module=around)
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
    group.children = (group.kind == "routine" and _by_parameter(children)) or _fold_repeats(children)
    group.opaque = group.kind == "function" and children[-1].opaque
    group.quiet = not loud
    if group.kind == "routine":
        group.main = max((leaf for leaf in group.leaves() if leaf.main), key=_prominence).main
    return [_summed(group, children)]


def _by_parameter(calls: list[Row]) -> list[Row] | None:
    """A loop over parameters as one open update of each kind, followed by one row for all that are like it."""
    for call in calls:
        if not call.detail and call.parameters:
            call.detail = call.parameters[0] if len(call.parameters) == 1 else count(len(call.parameters), "parameter")
    names = owners([call.nodes for call in calls], [call.parameters for call in calls])
    if names is None:
        return None
    updates: dict[str, Row] = {}
    for call, name in zip(calls, names, strict=True):
        if name:
            updates.setdefault(name, Row("parameter", name, module=call.module)).children.append(call)
    alike: dict[int, list[Row]] = {}
    for update in updates.values():
        alike.setdefault(_summed(update, update.children).signature, []).append(update)
    start = names.index(next(iter(updates)))
    rows = calls[:start]
    for first, *rest in alike.values():
        first.open = True
        rows.append(first)
        if rest:
            first.detail = f"×{len(rest) + 1:,}"
            others = Row("repeat", count(len(rest), "more parameter"), f"as {first.label}", children=rest)
            rows.append(_summed(others, rest))
    return rows + [call for call, name in zip(calls[start:], names[start:], strict=True) if not name]


def _prominence(row: Row) -> tuple[bool, ...]:
    """Which call a click on a closed routine selects: one that raised, the first with inf or NaN, or else the first."""
    return row.failed, not row.quiet, any(value.nonfinite for node in row.nodes for value in node.outputs)


def _summed(group: Row, children: list[Row]) -> Row:
    loud = [child for child in children if not child.quiet] or children
    group.failed = any(child.failed for child in children)
    group.signature = hash((group.kind, group.detail, *(child.signature for child in loud)))
    for child in children:
        group.tally.update(child.tally)
        group.flops.update(child.flops)
        group.elements.update(child.elements)
    group.dtype = next(iter(group.dtypes_by_work()), loud[-1].dtype)
    reasons = [(reason, number) for reason, number in group.tally.most_common() if reason]
    if group.opaque:
        group.change = PrecisionChange(None, None, "opaque", "its kernel cannot be seen")
    elif reasons:
        group.change = PrecisionChange(None, None, "inside", ", ".join(f"{n:,} {reason}" for reason, n in reasons))
    return group


def _fold_repeats(rows: list[Row]) -> list[Row]:
    """Keep the first of a run of equal blocks, and gather the others in one row."""
    places = [index for index, row in enumerate(rows) if not row.quiet]
    signatures = [rows[index].signature for index in places]
    places.append(len(rows))
    folded = rows[: places[0]]
    at = 0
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
        unit = signatures[at : at + period]
        times = 1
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
        label = f"×{times:,} more"
        detail = f"as the {'row' if period == 1 else f'{period} rows'} above"
    return _summed(Row("repeat", label, detail, children=rest), rest)


def open_some(rows: list[Row]) -> None:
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
        if row.failed or (row.kind not in ("repeat", "routine") and not row.opaque and fits):
            row.open = True
            shown = shown + more
            waiting += [child for child in row.children if child.children]
