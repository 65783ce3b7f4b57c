"""Weighs candidates against each other and against the runs of `diagnose`, so that one cause is one finding."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from types import ModuleType

from ...model.finding import SEVERITIES, Finding, Trial
from ...model.graph import position
from .. import verdict
from ..words import listing
from . import (
    built,
    choices,
    compiler,
    confirmation,
    errors,
    float8,
    functions,
    headroom,
    nonfinite,
    positions,
    rounding,
    scaling,
    settings,
    state,
    step,
    sums,
    tf32,
    underflow,
    updates,
    waste,
)
from .facts import UNEXPLAINED, Candidate, CandidateFix, Facts

# A candidate can be the consequence only of one that comes before it here.
FAMILIES = (
    *(
        built,
        functions,
        state,
        step,
        scaling,
        float8,
        nonfinite,
        underflow,
        positions,
        updates,
        sums,
        choices,
        rounding,
    ),
    *(errors, compiler, headroom, waste),
)


_FOUND_BY_RUNS = ("ruinous-rounding", "gradient-ignores-scale")  # Another check may know more about their line.


def weighed(facts: Facts) -> list[Candidate]:
    kept: list[Candidate] = []
    cause_of: dict[str, Candidate] = {}
    found = _merged(facts, (candidate for family in FAMILIES for candidate in _found_by(family, facts)))
    functions.prefer_cast_inputs(facts, found)
    built.blame_conversions(facts, found)
    # These say that something broke and not why, so any other candidate may be their cause.
    for candidate in sorted(
        found, key=lambda candidate: candidate.check in UNEXPLAINED or candidate.check in errors.CHECKS
    ):
        _judge(facts, candidate)
        is_exception = candidate.check in errors.CHECKS
        symptom = facts.failure_id if is_exception else candidate.nodes[0].id if candidate.nodes else ""
        cause = cause_of.get(symptom) if candidate.severity != "note" else None
        if candidate.check in _FOUND_BY_RUNS and not cause and (cause := _explanation_of(candidate, kept)):
            cause.severity = min(cause.severity, candidate.severity, key=SEVERITIES.index)
        elif cause and cause.check != candidate.check:
            _absorb(facts, cause, candidate, is_exception)
        else:
            kept.append(cause := candidate)
        if cause.severity != "note" or cause.if_harmed:
            cause_of |= {node_id: cause for node_id in candidate.covers if node_id not in cause_of}
    return sorted(kept, key=lambda candidate: _rank(facts, candidate))


def _found_by(family: ModuleType, facts: Facts) -> list[Candidate]:
    """A check that raises must not cost the findings of the others. It leaves the verdict incomplete."""
    found: list[Candidate] = []
    try:
        found.extend(family.check(facts))
    except Exception as error:
        facts.note_failed_checks(family.CHECKS, error)
    return found


def _explanation_of(culprit: Candidate, others: list[Candidate]) -> Candidate | None:
    """An alarm of a check on the very line that further runs have found."""
    alarms = (other for other in others if other.severity != "note" and other.blamed)
    return next((other for other in alarms if other.blamed == culprit.blamed), None)


def _merged(facts: Facts, found: Iterable[Candidate]) -> list[Candidate]:
    """One fault on one line is one candidate, however many layers and steps run that line."""
    same: dict[object, list[Candidate]] = {}
    for candidate in found:
        place = None if candidate.check == "loss-scale-overflow" else candidate.blamed
        same.setdefault((candidate.check, candidate.severity == "note", place), []).append(candidate)
    for group in same.values():
        group.sort(key=lambda candidate: SEVERITIES.index(candidate.severity))
    for first, *rest in same.values():
        modules = [candidate.nodes[0].call.module for candidate in rest if candidate.nodes]
        if (
            first.nodes
            and first.severity != "note"
            and (others := [m for m in modules if m and m != first.nodes[0].call.module])
        ):
            first.message += f" The same happens in {listing(others)}."
        first.nodes = list(dict.fromkeys(node for candidate in (first, *rest) for node in candidate.nodes))
        for candidate in rest:
            first.covers |= candidate.covers
            first.weight += candidate.weight
            if first.to_try and candidate.to_try:
                first.to_try.nodes += candidate.to_try.nodes
    return [group[0] for group in same.values()]


def _judge(facts: Facts, candidate: Candidate) -> None:
    """Let the comparison with float32 settle what the ops alone leave open."""
    diagnosis = facts.diagnosis
    mixed, float32 = diagnosis.mixed, diagnosis.float32
    if not (mixed and float32):
        return
    if (trial := _trial(facts, candidate)) and verdict.helps(mixed, trial):
        if candidate.if_harmed:
            harmed = max(candidate.if_harmed, verdict.severity(_harm_of(candidate, mixed)), key=SEVERITIES.index)
            candidate.severity = min(candidate.severity, harmed, key=SEVERITIES.index)
        if mixed.failure:
            candidate.covers.add(facts.failure_id)
    elif candidate.if_unharmed and mixed.output_error is not None and verdict.severity(mixed) == "note":
        candidate.severity = candidate.if_unharmed
    is_hidden_overflow = candidate.check == "overflow" and candidate.if_harmed == candidate.severity == "error"
    if is_hidden_overflow and mixed.worst and mixed.worst.kind == "change":
        candidate.message += f" So {verdict.described(mixed.worst)}."
    if mixed.failure and diagnosis.compiled and not diagnosis.compiled.failure and _stops(facts, candidate):
        candidate.message += " Compiled, the code runs through, which hides the fault."
    is_born_here = (
        candidate.check in nonfinite.CHECKS and candidate.check != "nonfinite-input" and candidate.severity == "error"
    )
    if is_born_here and not (mixed.sound or mixed.failure or float32.failure):
        is_alike = (mixed.finite_outputs, mixed.finite_gradients) == (float32.finite_outputs, float32.finite_gradients)
        if is_alike and not diagnosis.has_partial_reference:
            candidate.message += " The float32 run has inf or NaN too, so more precision alone will not mend it."
        elif not is_alike and candidate.check == "nonfinite":
            why = "" if candidate.to_try else ": rounding earlier on has brought the operand there"
            candidate.message += f" The float32 run is finite{why}."


def _harm_of(candidate: Candidate, run: Trial) -> Trial:
    """Some gradients are faint under any loss scale. That harms only if it is grave, or shows in all of them."""
    if candidate.check not in underflow.CHECKS:
        return run
    counted = [found for found in run.off if found.is_grave or found.kind not in ("gradient", "change")]
    return replace(run, deviations=counted)


def _trial(facts: Facts, candidate: Candidate) -> Trial | None:
    if patch := facts.diagnosis.patches.get(candidate.key):
        return patch.trial
    return facts.diagnosis.trials.get(candidate.nodes[0].id) if candidate.nodes and candidate.to_try else None


def _absorb(facts: Facts, cause: Candidate, consequence: Candidate, is_exception: bool) -> None:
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


def _rank(facts: Facts, candidate: Candidate) -> tuple[float, ...]:
    """Among errors, what stopped the run comes first; among notes, what may hide a fault, then by bytes."""
    severity, start = (
        SEVERITIES.index(candidate.severity),
        position(candidate.nodes[0]) if candidate.nodes else len(facts.nodes),
    )
    if candidate.severity == "note":
        return severity, -candidate.weight, start
    return severity, not _stops(facts, candidate), candidate.check in compiler.CHECKS, start


def _stops(facts: Facts, candidate: Candidate) -> bool:
    return candidate.check in errors.CHECKS or facts.failure_id in candidate.covers


def as_finding(facts: Facts, candidate: Candidate) -> Finding:
    fix, confirmed = _fix(facts, candidate)
    candidate = tf32.named_in(replace(candidate, fix=fix, confirmed=confirmed), facts.recording)
    site, call = candidate.blamed, candidate.nodes[0].call if candidate.nodes else None
    user_site = call.user_site if call and (call.site == site or (site and "-packages" in site.file)) else None
    return Finding(
        candidate.check,
        candidate.severity,
        re.sub(r"^(the|an?) ", lambda article: article[0].capitalize(), candidate.message),
        candidate.fix,
        file=site.file if site else None,
        line=site.line if site else None,
        module=call.module if call else "",
        phase=candidate.phase or (call.phase if call else "forward"),
        nodes=tuple(node.id for node in candidate.nodes),
        user_file=user_site.file if user_site else None,
        user_line=user_site.line if user_site else None,
        confirmed=candidate.confirmed,
        patch=patch.diff if (patch := facts.diagnosis.patches.get(candidate.key)) else None,
    )


def _fix(facts: Facts, candidate: Candidate) -> tuple[str, str]:
    """The fix, and what a run with it showed. Where something was run, the fix says just that."""
    diagnosis, to_try = facts.diagnosis, candidate.to_try
    mixed, culprit, trial = diagnosis.mixed, diagnosis.culprit, _trial(facts, candidate)
    if mixed and (patch := diagnosis.patches.get(candidate.key)):
        return patch.advice, confirmation.of_patch(patch, mixed)
    if mixed and (cure := diagnosis.cures.get(candidate.key)):
        return settings.advice(facts, cure.setting), confirmation.of_cure(cure, mixed)
    if any(candidate.key in patch.also_mends for patch in diagnosis.patches.values()):
        return "The patch for the other finding mends this one too.", "With that patch, this finding is gone."
    if candidate.confirmed or not (mixed and candidate.nodes) or candidate.severity == "note":
        return candidate.fix, candidate.confirmed
    if not (trial and to_try and verdict.helps(mixed, trial)):
        if not (culprit and culprit.after and culprit.nodes and facts.by_id[culprit.nodes[0]] in candidate.nodes):
            tried = f"A run with {to_try.described(facts)} was not enough by itself. " if trial and to_try else ""
            return f"{tried}{candidate.fix}", ""
        to_try, mixed, trial = CandidateFix("float32", culprit.nodes), culprit.before, culprit.after
    change, fix = to_try.described(facts), candidate.fix
    if to_try.kind == "float32":
        lines = change if len({facts.by_id[node].call.site for node in to_try.nodes}) > 1 else "this line in float32"
        fix = f"Keep {lines}, with autocast off and any weights that are used there. `repair()` gives code for that."
    return fix, confirmation.of_change(change, mixed, trial)
