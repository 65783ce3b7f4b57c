"""Finds a patch for each of the gravest findings, and runs it before it is offered."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import partial

from ...analysis import checks
from ...analysis.checks import bisection, compiler
from ...analysis.checks.facts import Candidate, Facts, in_place
from ...model.finding import Diagnosis, SourcePatch, Trial
from ...model.recording import Recording
from .. import stages
from ..precision.examination import Examination, compare_compiled
from ..precision.judge import trial_of
from ..replay.widening import AllInFloat32
from . import choice
from .source import Proposal
from .workspace import Workspace

_MOST_FINDINGS = 2
_MOST_EDITS = 4  # For each finding.


def add_patches(examination: Examination) -> None:
    """Code that has no error and no warning is not run again."""
    diagnosis, runs = examination.diagnosis, examination.runs
    if diagnosis.mixed is None:
        return
    diagnosed = replace(runs.recording, diagnosis=diagnosis)
    candidates = checks.candidates(diagnosed)
    alarms = [found for found in candidates if found.severity != "note"]
    wanted = [(found, found.blamed) for found in alarms[:_MOST_FINDINGS] if found.blamed and choice.has_edits(found)]
    if not wanted:
        return
    runs.announce("reading the blamed lines")
    workspace, facts = Workspace(runs.program, runs.recording, (site.file for _, site in wanted)), Facts(diagnosed)
    for found, site in wanted:
        if site.file in workspace.editors:
            proposals = choice.proposals(workspace.editors, facts, found, site)
            judge = partial(_judged, examination, facts, candidates, found)
            if passed := workspace.first_that_passes(proposals, judge, _MOST_EDITS):
                change, trial = passed
                diagnosis.patches[found.key] = SourcePatch(change.diff, change.proposal.advice, trial, change.folder)


def _judged(
    examination: Examination, facts: Facts, before: list[Candidate], found: Candidate, proposal: Proposal
) -> Trial | None:
    """An edit passes if the code then agrees with float32, and a new recording lacks the finding and has no new one."""
    runs, reference = examination.runs, examination.reference
    run = runs.run(f"trying a patch for {found.check}")
    if run.exception:
        return None
    if proposal.reorders or (reference.exception and proposal.converts_only):
        reference = runs.run("running the patch in float32", runs.plan(default=AllInFloat32()))
    if reference.exception or not (reference.outputs or reference.gradients):
        return None
    if run.outputs.keys() != reference.outputs.keys() or run.gradients.keys() != reference.gradients.keys():
        return None
    trial = trial_of(run, reference, examination.floors)
    if not bisection.agrees(facts, trial):
        return None
    if not (proposal.converts_only or proposal.reorders):  # Another formula or constant must hold in float32 too.
        wide = runs.run("running the patch in float32", runs.plan(default=AllInFloat32()))
        if not bisection.agrees(facts, trial_of(wide, reference, examination.floors)):
            return None
    runs.announce("checking the patched code")
    again = Recording("", facts.settings, "", uses_compile=facts.recording.uses_compile)
    program, _ = stages.add_eager(examination.program.variant(), again)
    again.diagnosis = Diagnosis(trial, trial_of(reference, reference, {}))
    if found.check in compiler.CHECKS:
        compare_compiled(program, again, run, again.diagnosis, runs.announce)
    # A conversion makes a copy, so a write can go to another tensor than before, and no output need show that.
    was, now = _written(facts), _written(Facts(again))
    keeps_writes = was <= now if facts.failure or proposal.reorders else was == now
    return trial if keeps_writes and _is_gone(found, before, checks.candidates(again)) else None


def _is_gone(found: Candidate, before: list[Candidate], after: list[Candidate]) -> bool:
    old, new = (Counter(other.check for other in each if other.severity != "note") for each in (before, after))
    old[found.check] -= 1
    was, now = (sum(other.check == found.check for other in each) for each in (before, after))
    return now < was and not new - old


def _written(facts: Facts) -> set[str]:
    return {state.name for node_id, state in facts.states.items() if in_place(facts.by_id[node_id])}
