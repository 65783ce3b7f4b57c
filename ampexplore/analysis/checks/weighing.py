"""Weighs leads against each other and against the runs of `diagnose`, so that one cause is one finding."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ...model.finding import SEVERITIES, Finding, Trial
from ...model.graph import Site, position
from ..words import listing, percent
from . import (
    bisection,
    compiler,
    errors,
    functions,
    nonfinite,
    positions,
    rounding,
    state,
    step,
    sums,
    underflow,
    waste,
)
from .facts import HARMLESS_ERROR, Facts, Lead

# A lead can be the consequence only of one that comes before it here.
FAMILIES = (functions, state, step, nonfinite, underflow, positions, sums, rounding, errors, compiler, waste)


def is_healthy(run: Trial, dtype: str) -> bool:
    harmless = HARMLESS_ERROR[dtype]
    return run.sound and (run.output_error or 0) < harmless and (run.grad_error or 0) < 5 * harmless


def cures(before: Trial, after: Trial, dtype: str) -> bool:
    """Whether a run with a fix is sound, and if the run without it was too, much closer to float32."""
    if not after.sound:
        return False
    if not before.sound:
        return (after.output_error or 0) < 0.25
    pairs = ((before.output_error, after.output_error, 1), (before.grad_error, after.grad_error, 5))
    return any(
        old and new is not None and old > 2 * slack * HARMLESS_ERROR[dtype] and new < old / 3
        for old, new, slack in pairs
    )


def weighed(facts: Facts) -> list[Lead]:
    kept: list[Lead] = []
    cause_of: dict[str, Lead] = {}
    found = _merged(facts, (lead for family in FAMILIES for lead in family.check(facts)))
    functions.prefer_cast_inputs(facts, found)
    # These say that something broke and not why, so any other lead may be their cause.
    for lead in sorted(found, key=lambda lead: lead.check in bisection.UNEXPLAINED or lead.check in errors.CHECKS):
        _judge(facts, lead)
        is_exception = lead.check in errors.CHECKS
        symptom = facts.failure_id if is_exception else lead.nodes[0].id if lead.nodes else ""
        cause = cause_of.get(symptom) if lead.severity != "note" else None
        if cause and cause.check != lead.check:
            _absorb(facts, cause, lead, is_exception)
        else:
            kept.append(cause := lead)
        if cause.severity != "note" or cause.if_harmed:
            cause_of |= {node_id: cause for node_id in lead.covers if node_id not in cause_of}
    return sorted(kept, key=lambda lead: _rank(facts, lead))


def _merged(facts: Facts, found: Iterable[Lead]) -> list[Lead]:
    """One fault on one line is one lead, however many layers and steps run that line."""
    same: dict[object, list[Lead]] = {}
    for lead in found:
        place = None if lead.check == "loss-scale-overflow" else _site(lead)
        same.setdefault((lead.check, lead.severity == "note", place), []).append(lead)
    for group in same.values():
        group.sort(key=lambda lead: SEVERITIES.index(lead.severity))
    for first, *rest in same.values():
        modules = [lead.nodes[0].call.module for lead in rest if lead.nodes]
        if (
            first.nodes
            and first.severity != "note"
            and (others := [m for m in modules if m and m != first.nodes[0].call.module])
        ):
            first.message += f" The same happens in {listing(others)}."
        first.nodes = list(dict.fromkeys(node for lead in (first, *rest) for node in lead.nodes))
        for lead in rest:
            first.covers |= lead.covers
            first.weight += lead.weight
            if first.remedy and lead.remedy:
                first.remedy.nodes += lead.remedy.nodes
    return [group[0] for group in same.values()]


def _judge(facts: Facts, lead: Lead) -> None:
    """Let the comparison with float32 settle what the ops alone leave open."""
    diagnosis, dtype = facts.diagnosis, facts.settings.dtype
    mixed, float32 = diagnosis.mixed, diagnosis.float32
    if not (mixed and float32):
        return
    if (trial := _trial(facts, lead)) and cures(mixed, trial, dtype):
        lead.severity = lead.if_harmed or lead.severity
        if mixed.failure:
            lead.covers.add(facts.failure_id)
    elif lead.if_unharmed and mixed.output_error is not None and is_healthy(mixed, dtype):
        lead.severity = lead.if_unharmed
    if mixed.failure and diagnosis.compiled and not diagnosis.compiled.failure and _stops(facts, lead):
        lead.message += " Compiled, the code runs through, which hides the fault."
    is_born_here = lead.check in nonfinite.CHECKS and lead.check != "nonfinite-input" and lead.severity == "error"
    if is_born_here and not (mixed.sound or mixed.failure or float32.failure):
        if (mixed.finite_outputs, mixed.finite_gradients) == (float32.finite_outputs, float32.finite_gradients):
            lead.message += " The float32 run has inf or NaN too, so more precision alone will not mend it."
        elif lead.check == "nonfinite":
            lead.message += " The float32 run is finite: rounding earlier on has brought the operand there."


def _trial(facts: Facts, lead: Lead) -> Trial | None:
    return facts.diagnosis.trials.get(lead.nodes[0].id) if lead.nodes and lead.remedy else None


def _absorb(facts: Facts, cause: Lead, consequence: Lead, is_exception: bool) -> None:
    cause.severity = min(cause.severity, consequence.severity, key=SEVERITIES.index)
    if is_exception and facts.failure:
        said, place = errors.quoted(facts.failure), facts.place(facts.failure.site)
        if said not in cause.message and cause.check not in (
            "function-backward-autocast",
            "scaler-half-parameters",
            "scaler-order",
        ):
            cause.message += f" The run then stops{place and ' at '}{place} with {said}."
    elif not cause.absorbed and consequence.check not in rounding.CHECKS:
        cause.message += (
            f" So {consequence.message[0].lower()}{consequence.message[1:]}"
            if consequence.message.startswith("The ")
            else f" {consequence.message}"
        )
    cause.absorbed = True
    cause.nodes = list(dict.fromkeys([*cause.nodes, *consequence.nodes]))


def _rank(facts: Facts, lead: Lead) -> tuple[float, ...]:
    """Among errors, what stopped the run comes first; among notes, what may hide a fault, then by bytes."""
    severity, start = SEVERITIES.index(lead.severity), position(lead.nodes[0]) if lead.nodes else len(facts.nodes)
    if lead.severity == "note":
        return severity, -lead.weight, start
    return severity, not _stops(facts, lead), lead.check in compiler.CHECKS, start


def _stops(facts: Facts, lead: Lead) -> bool:
    return lead.check in errors.CHECKS or facts.failure_id in lead.covers


def _site(lead: Lead) -> Site | None:
    return lead.site or (lead.nodes[0].call.site if lead.nodes else None)


def as_finding(facts: Facts, lead: Lead) -> Finding:
    site, call = _site(lead), lead.nodes[0].call if lead.nodes else None
    user_site = call.user_site if call and (call.site == site or (site and "-packages" in site.file)) else None
    return Finding(
        lead.check,
        lead.severity,
        re.sub(r"^(the|an?) ", lambda article: article[0].capitalize(), lead.message),
        lead.fix,
        file=site.file if site else None,
        line=site.line if site else None,
        module=call.module if call else "",
        phase=lead.phase or (call.phase if call else "forward"),
        nodes=tuple(node.id for node in lead.nodes),
        user_file=user_site.file if user_site else None,
        user_line=user_site.line if user_site else None,
        confirmed=lead.confirmed or _confirmation(facts, lead),
    )


def _confirmation(facts: Facts, lead: Lead) -> str:
    mixed, culprit, trial = facts.diagnosis.mixed, facts.diagnosis.culprit, _trial(facts, lead)
    if not (mixed and lead.nodes) or lead.severity == "note":
        return ""
    if trial and lead.remedy and cures(mixed, trial, facts.settings.dtype):
        change = lead.remedy.described(facts)
    elif culprit and culprit.after and culprit.nodes and culprit.nodes[0] in {node.id for node in lead.nodes}:
        lines = listing([facts.place(facts.by_id[node_id].call.site) for node_id in culprit.nodes])
        change, mixed, trial = f"{lines} in float32", culprit.before, culprit.after
    else:
        return ""
    if mixed.failure:
        return f"With {change}, the code runs through."
    if not mixed.sound:
        return f"With {change}, all outputs and gradients are finite."
    in_outputs = (trial.output_error or 0) * 3 < (mixed.output_error or 0) > HARMLESS_ERROR[facts.settings.dtype]
    before, after = (run.output_error if in_outputs else run.grad_error for run in (mixed, trial))
    what = "output" if in_outputs else "gradients"
    return f"With {change}, the error of the {what} falls from {percent(before or 0)} to {percent(after or 0)}."
