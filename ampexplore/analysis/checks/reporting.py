"""Turns a weighed candidate into a finding, with the fix that has been run if there is one."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from ...model.finding import Finding, Trial
from ...model.graph import Site
from .. import verdict
from ..words import capitalized
from . import confirmation, settings, tf32
from .facts import Candidate, CandidateFix, Facts


class _Advice(NamedTuple):
    """The `fix` to give, and what a run with it has `confirmed`, if one has."""

    fix: str
    confirmed: str


def as_finding(facts: Facts, candidate: Candidate) -> Finding:
    advice = _advice(facts, candidate)
    candidate = tf32.named_in(replace(candidate, fix=advice.fix, confirmed=advice.confirmed), facts.recording)
    finding = Finding(
        candidate.check,
        candidate.severity,
        capitalized(candidate.message),
        candidate.fix,
        phase=candidate.phase or "forward",
        nodes=tuple(node.id for node in candidate.nodes),
        confirmed=candidate.confirmed,
    )
    if site := candidate.blamed:
        finding.file, finding.line = site
    if candidate.nodes:
        call = candidate.nodes[0].call
        finding.module = call.module
        finding.phase = candidate.phase or call.phase
    if user_site := _user_site(candidate):
        finding.user_file, finding.user_line = user_site
    if patch := facts.diagnosis.patches.get(candidate.key):
        finding.patch = patch.diff
    return finding


def _user_site(candidate: Candidate) -> Site | None:
    """The user's line that led to the blamed one, if that is in a library."""
    if not candidate.nodes:
        return None
    call, site = candidate.nodes[0].call, candidate.blamed
    is_in_library = site is not None and "-packages" in site.file
    return call.user_site if call.site == site or is_in_library else None


def _advice(facts: Facts, candidate: Candidate) -> _Advice:
    """The best fix that has been run: a patch, a setting, or a change in a rerun. Failing those, the check's own."""
    diagnosis = facts.diagnosis
    mixed = diagnosis.mixed
    if mixed and (patch := diagnosis.patches.get(candidate.key)):
        return _Advice(patch.advice, confirmation.of_patch(patch, mixed))
    if mixed and (cure := diagnosis.cures.get(candidate.key)):
        return _Advice(settings.advice(facts, cure.setting), confirmation.of_cure(cure, mixed))
    if any(candidate.key in patch.also_mends for patch in diagnosis.patches.values()):
        return _Advice("The patch for the other finding mends this one too.", "With that patch, this finding is gone.")
    if mixed is None or candidate.confirmed or not candidate.nodes or candidate.severity == "note":
        return _Advice(candidate.fix, candidate.confirmed)

    trial, to_try, culprit = facts.trial_of(candidate), candidate.to_try, diagnosis.culprit
    if trial and to_try and verdict.helps(mixed, trial):
        return _change_that_helped(facts, candidate, to_try, mixed, trial)
    if culprit and culprit.after and culprit.nodes and facts.by_id[culprit.nodes[0]] in candidate.nodes:
        # The search has found this candidate's line, and has run it in float32.
        found = CandidateFix("float32", culprit.nodes)
        return _change_that_helped(facts, candidate, found, culprit.before, culprit.after)
    if trial and to_try:
        return _Advice(f"A run with {to_try.described(facts)} was not enough by itself. {candidate.fix}", "")
    return _Advice(candidate.fix, "")


def _change_that_helped(
    facts: Facts, candidate: Candidate, tried: CandidateFix, before: Trial, after: Trial
) -> _Advice:
    """Where lines were run in float32, the fix says just that, in place of the check's own advice."""
    change = tried.described(facts)
    confirmed = confirmation.of_change(change, before, after)
    if tried.kind != "float32":
        return _Advice(candidate.fix, confirmed)
    sites = {facts.by_id[node_id].call.site for node_id in tried.nodes}
    lines = change if len(sites) > 1 else "this line in float32"
    fix = f"Keep {lines}, with autocast off and any weights that are used there. `repair()` gives code for that."
    return _Advice(fix, confirmed)
