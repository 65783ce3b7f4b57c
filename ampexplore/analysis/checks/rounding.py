"""Any other rounding that ruins the result, and conversions to float32 that autocast undoes."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ...model.dtypes import FORMATS, HALVES, bits, spacing
from ...model.finding import Culprit
from ...model.graph import Node, principal
from ..words import figure, listing, percent
from . import errors, flaws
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
    if culprit is None or (culprit.harm not in ("outputs", "gradients", "changes") and not culprit.nodes):
        return
    if any(not key.startswith(CHECKS) for key in facts.diagnosis.patches):
        return  # With the patch for another finding, the run agrees with float32.
    nodes, harm = [facts.by_id[node_id] for node_id in culprit.nodes], _harm(culprit, facts.format)
    if culprit.is_spread and nodes:
        yield _spread(facts, culprit, nodes, harm)
        return
    if not nodes:
        message = f"{harm[0].upper()}{harm[1:]}, and no few lines are to blame."
        yield Candidate(
            "ruinous-rounding", "note", message, "accuracy() shares the error out, and repair() searches further.", []
        )
        return
    line = [node for node in nodes if node.call.site == nodes[0].call.site and is_half(node)] or nodes
    first = principal([node for node in line if node.call is line[0].call])
    check, how = "ruinous-rounding", _why_it_matters(facts, first, nodes)
    if culprit.harm in ("gradients", "one gradient"):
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
        "warning" if culprit.harm in ("rows", "one gradient") else "error",
        f"{(how or _coarseness(facts, first)).strip()} So {harm}.{share}",
        fix,
        [first, *(node for node in nodes if node is not first)],
        covers={facts.failure_id, *(node.id for node in facts.nodes)} if culprit.harm == "breakage" else set(),
    )


def _spread(facts: Facts, culprit: Culprit, nodes: list[Node], harm: str) -> Candidate:
    """Deep networks that are healthy can be some percent off, but not by a quarter."""
    return Candidate(
        "ruinous-rounding",
        "warning" if (culprit.before.bulk_error or culprit.before.output_error or 0) > 0.25 else "note",
        f"{harm[0].upper()}{harm[1:]}, and no few lines are to blame. This one has the largest share of that error, "
        f"{percent(culprit.share or 0)}. {_coarseness(facts, principal(nodes))}",
        "accuracy() shares the error out, and repair() searches for the calls to keep in float32.",
        [principal(nodes)],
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


def _harm(culprit: Culprit, dtype: str) -> str:
    run = culprit.before
    if culprit.harm in ("rows", "one gradient", "changes"):
        return flaws.described(run, culprit.harm, dtype)
    if culprit.harm == "breakage":
        return f"the run {'fails' if run.failure else 'gives inf or NaN'} where float32 does not"
    if culprit.harm == "gradients":
        return f"the gradients are {percent(run.grad_error or 0)} away from float32's"
    name = "the output" if run.output == "output" else run.output
    return f"{name} is {percent(run.output_error or 0)} away from float32's"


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
