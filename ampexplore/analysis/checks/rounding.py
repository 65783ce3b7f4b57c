"""Any other rounding that ruins the result, and conversions to float32 that autocast undoes."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from ...model.dtypes import HALVES
from ...model.finding import Culprit, Severity
from ...model.graph import Node, principal
from ...model.thresholds import RUINED_OUTPUT
from .. import verdict
from ..words import listing, percent
from . import confirmation, errors, mechanisms
from .facts import Candidate, Facts, in_float32, in_place, is_half

CHECKS = ("ruinous-rounding", "upcast-undone")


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
                errors.WITHOUT_AUTOCAST,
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
    # The key of a patch begins with the check of its finding.
    another_finding_was_patched = any(not key.startswith(CHECKS) for key in facts.diagnosis.patches)
    if another_finding_was_patched:
        return  # With that patch, the run agrees with float32.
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
    check, cause = "ruinous-rounding", mechanisms.measured(facts, culprit, first, nodes)
    fix = errors.widening_advice(facts, "before this line")
    share = f" This line has {percent(culprit.share)} of that error." if culprit.share else ""
    if in_place(first) and facts.states.get(first.id):
        fix = "Store the tensor that this line writes in float32."
    if product := next((node for node in line if node.listed and node.kind == "op"), None):
        fix = errors.WITHOUT_AUTOCAST
        if was_upcast(facts, product):
            check, first = "upcast-undone", product
            undone = f"Its operands are float32, but autocast runs {product.call.name} in half precision all the same."
            cause = f"{undone} {cause}" if cause else undone
    if any(errors.has_half_weights(facts, node) for node in line if node.call is first.call):
        fix = errors.STORE_IN_FLOAT32
    if others := [facts.place(node.call.site) for node in nodes if node.call.site != first.call.site]:
        fix += f" Stay in float32 through {listing(others)}."
    said = f"{cause} So {harm}." if cause else f"{mechanisms.seen(facts, first)} {harm[0].upper()}{harm[1:]}."
    if not cause and culprit.after:
        effect = "takes most of that away" if culprit.before.sound else "prevents that"
        said += f" Float32 in {'these lines' if others else 'this line'} {effect}."
    yield Candidate(
        check,
        severity,
        f"{said}{share}",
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
    """The candidate for an error that no line is to blame for.

    Whatever `verdict.severity` says, it is a warning if the run is ruined, and else a note. Deep networks that are
    healthy can be some percent off, but not by a third.
    """
    whole = (found for found in culprit.before.off if found.kind in ("output", "gradients"))
    is_ruined = any(found.error > RUINED_OUTPUT and not found.is_tolerable for found in whole)
    if culprit.is_unfinished:
        cause = "No line was found: the search for one did not fit in memory."
    elif culprit.is_spread:
        cause = "The error is spread out: no few lines in float32 remove most of it."
    else:
        cause = "No line was found: the error stays with all lines in float32 that can be."
    if nodes:
        cause += f" This one has the largest share, {percent(culprit.share or 0)}."
        cause += f" {mechanisms.seen(facts, principal(nodes))}"
    return Candidate(
        "ruinous-rounding",
        "warning" if is_ruined else "note",
        f"{harm[0].upper()}{harm[1:]}. {cause}",
        "accuracy() shares the error out, and repair() searches for the calls to keep in float32.",
        [principal(nodes)] if nodes else [],
    )


def _harm(culprit: Culprit) -> str:
    run = culprit.before
    if not run.sound:
        return f"the run {'fails' if run.failure else 'gives inf or NaN'} where float32 does not"
    if run.worst is None:  # A release with other thresholds has saved it.
        return "the results are far from float32's"
    return verdict.described(verdict.most_telling(run, culprit.after))
