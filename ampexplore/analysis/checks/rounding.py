"""Any other rounding that ruins the result, and conversions to float32 that autocast undoes."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from ...model.dtypes import FORMATS, HALVES, bits, spacing
from ...model.finding import Culprit, Severity
from ...model.graph import Node, principal
from ...model.thresholds import MENDED
from .. import verdict
from ..words import figure, listing, percent
from . import confirmation, errors
from .facts import MATRIX_OPS, Candidate, Facts, base, floats, in_float32, in_place, is_half, makes_choice

CHECKS = ("ruinous-rounding", "upcast-undone")

_RUNNING_SUMS = frozenset(
    "scatter_add index_add index_put _index_put_impl scatter_reduce embedding_dense_backward".split()
)


def check(facts: Facts) -> Iterator[Candidate]:
    yield from _undone_upcasts(facts)
    yield from _culprit(facts)


def was_upcast(facts: Facts, node: Node) -> bool:
    """Whether the code asked for float32 for an operand of this call. On float32, `.float()` leaves no op."""
    if re.search(r"[\w\]]\.float\(\)|\w\.to\((dtype=)?torch\.float32", facts.recording.code(node.call.site)):
        return True
    behind = facts.upstream(node.inputs, lambda other: other.kind == "view" or other.call is node.call)
    return any(other.reason == "explicit" and other.outputs[0].dtype == "float32" for other in behind)


def _undone_upcasts(facts: Facts) -> Iterator[Candidate]:
    for node in facts.nodes:
        if node.reason != "explicit" or node.call.phase != "forward" or node.inputs[-1].dtype not in HALVES:
            continue
        readers = [r for r in facts.downstream(node, lambda other: other.kind == "view") if r.kind != "view"]
        if (
            node.outputs[0].dtype == "float32"
            and readers
            and all(r.reason == "autocast" and is_half(r) for r in readers)
        ):
            cast = readers[0]
            yield Candidate(
                "upcast-undone",
                "note",
                f"{facts.at(node)} converts to float32, and autocast casts the result straight back to "
                f"{cast.outputs[0].dtype} for {cast.call.name}.",
                errors.float32_block(facts),
                [cast, node],
                covers={other.id for other in facts.same_call(cast)},
                to_try=in_float32([cast]),
                if_harmed="error",
                weight=node.outputs[0].nbytes or 0,
            )


def _culprit(facts: Facts) -> Iterator[Candidate]:
    """The lines that `diagnose` has found by running the code with them in float32."""
    culprit = facts.diagnosis.culprit
    if culprit is None or not (culprit.before.sound or culprit.nodes or culprit.site):
        return
    if any(not key.startswith(CHECKS) for key in facts.diagnosis.patches):
        return  # With the patch for another finding, the run agrees with float32.
    nodes, harm = [facts.by_id[node_id] for node_id in culprit.nodes], _harm(culprit)
    severity = verdict.severity(culprit.before)
    if culprit.site:
        yield _of_limits(facts, culprit, severity, harm)
        return
    if culprit.is_spread or not nodes:
        yield _spread(facts, culprit, nodes, harm)
        return
    line = [node for node in nodes if node.call.site == nodes[0].call.site and is_half(node)] or nodes
    first = principal([node for node in line if node.call is line[0].call])
    check, how = "ruinous-rounding", _why_it_matters(facts, first, nodes)
    if culprit.before.worst and culprit.before.worst.kind in ("gradient", "gradients"):
        derivatives = (node for node in facts.nodes if node.forward_id in culprit.nodes and is_half(node))
        how = next((_coarseness(facts, node) for node in derivatives if base(node) in _RUNNING_SUMS), how)
    fix = f"Convert the operands of this line first:\n{errors.upcast_code(facts)}"
    share = f" This line has {percent(culprit.share)} of that error." if culprit.share else ""
    if in_place(first) and facts.states.get(first.id):
        fix = "Store the tensor that this line writes in float32."
    if product := next((node for node in line if node.listed and node.kind == "op"), None):
        fix = errors.float32_block(facts, "...  # this line, on x.float()")
        if was_upcast(facts, product):
            check, first = "upcast-undone", product
            how = (
                f" Its operands are float32, but autocast runs {product.call.name} in half precision all the same.{how}"
            )
    if any(errors.has_half_weights(facts, node) for node in line if node.call is first.call):
        fix = errors.STORE_IN_FLOAT32
    if others := [facts.place(node.call.site) for node in nodes if node.call.site != first.call.site]:
        fix += f"\n# Stay in float32 through {listing(others)}."
    yield Candidate(
        check,
        severity,
        f"{(how or _coarseness(facts, first)).strip()} So {harm}.{share}",
        fix,
        [first, *(node for node in nodes if node is not first)],
        covers={facts.failure_id, *(node.id for node in facts.nodes)} if not culprit.before.sound else set(),
        weight=math.inf,
    )


def _of_limits(facts: Facts, culprit: Culprit, severity: Severity, harm: str) -> Candidate:
    on_line = [node for node in facts.nodes if node.call.site == culprit.site]
    change = "float32's eps and tiny there"
    return Candidate(
        "ruinous-rounding",
        severity,
        f"This line takes a constant from torch.finfo of a half-precision dtype, whose eps and tiny are far larger "
        f"than float32's. So {harm}.",
        "Choose the constant by the size of the values that it guards, and not by their dtype.",
        on_line[:1],
        culprit.site,
        confirmed=confirmation.of_change(change, culprit.before, culprit.after) if culprit.after else "",
    )


def _spread(facts: Facts, culprit: Culprit, nodes: list[Node], harm: str) -> Candidate:
    """Deep networks that are healthy can be some percent off, but not by a quarter."""
    is_ruined = any(found.kind == "output" and found.error > MENDED for found in culprit.before.off)
    if culprit.is_spread:
        cause = "The error is spread out: no few lines in float32 remove most of it."
    else:
        cause = "No line was found: the error stays with all lines in float32 that can be."
    if nodes:
        cause += f" This one has the largest share, {percent(culprit.share or 0)}."
        cause += f" {_coarseness(facts, principal(nodes))}"
    return Candidate(
        "ruinous-rounding",
        "warning" if is_ruined else "note",
        f"{harm[0].upper()}{harm[1:]}. {cause}",
        "accuracy() shares the error out, and repair() searches for the calls to keep in float32.",
        [principal(nodes)] if nodes else [],
    )


def _coarseness(facts: Facts, node: Node) -> str:
    halves = [value for value in (*node.outputs, *node.inputs) if value.dtype in FORMATS and bits(value.dtype) <= 16]
    if not halves:
        return f"{facts.at(node)} rounds to {'TF32' if node.math_mode == 'tf32' else 'float32'}, which loses digits."
    if not (size := halves[0].max_abs):
        return f"{facts.at(node)} gives {halves[0].dtype}, which loses digits."
    dtype = halves[0].dtype
    what = "adds its terms one by one, into totals" if base(node) in _RUNNING_SUMS else "gives values"
    return (
        f"{facts.at(node)} {what} of up to {figure(size)}, where {dtype} numbers are {figure(spacing(size, dtype))} "
        "apart, and smaller differences are lost."
    )


def _harm(culprit: Culprit) -> str:
    run = culprit.before
    if not run.sound:
        return f"the run {'fails' if run.failure else 'gives inf or NaN'} where float32 does not"
    if run.worst is None:  # A release with other thresholds has saved it.
        return "the results are far from float32's"
    return verdict.described(verdict.most_telling(run, culprit.after))


def _why_it_matters(facts: Facts, first: Node, nodes: list[Node]) -> str:
    for node in (*nodes[:40], *facts.downstream(first, lambda other: base(other) not in MATRIX_OPS, most=16)):
        operands = floats(node.inputs)
        if not operands or not node.outputs:
            continue
        size, result = min(value.typical or 0 for value in operands), node.outputs[0]
        if base(node) in ("sub", "add") and len(operands) == 2 and (result.typical or 0) * 8 < size:
            return (
                f" {facts.at(node)} takes the difference of values near {figure(size)}, so their leading digits cancel."
            )
        if makes_choice(node):
            return f" {facts.at(node)} chooses among values that are too close to tell apart."
        if base(node) in ("_softmax", "_log_softmax", "exp") and (operands[0].max_abs or 0) > 30:
            return (
                f" {facts.at(node)} gets values of up to {figure(operands[0].max_abs or 0)}, and magnifies their "
                "rounding."
            )
    return ""
