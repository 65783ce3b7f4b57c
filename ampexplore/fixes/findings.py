"""Finds a patch for each of the gravest findings, and runs it before it is offered."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from ..analysis import checks
from ..analysis.checks import bisection, compiler
from ..analysis.checks.facts import MATRIX_OPS, Candidate, Facts, base, in_place, is_half
from ..analysis.words import count
from ..diagnose.examination import Examination, compare_compiled
from ..diagnose.judge import trial_of
from ..model.finding import Diagnosis, SourcePatch, Trial
from ..model.graph import Node, Site
from ..model.recording import Recording
from ..recorder import stages
from ..rerun.widening import AllInFloat32
from ..runtime.program.program import Program
from . import choice
from .source import Proposal
from .workspace import Workspace

_MOST_FINDINGS = 2
_MOST_EDITS = (4, 3, 3)  # To try for a finding, and for each further fault that its patch must mend too.


def add_patches(examination: Examination) -> None:
    """Code that has no error and no warning is not run again."""
    diagnosis, runs = examination.diagnosis, examination.runs
    if diagnosis.mixed is None:
        return
    diagnosed = replace(runs.recording, diagnosis=diagnosis)
    candidates = checks.candidates(diagnosed)
    alarms = _alarms(candidates)
    wanted = [(found, found.blamed) for found in alarms[:_MOST_FINDINGS] if found.blamed and choice.has_edits(found)]
    if not wanted:
        return
    runs.announce("reading the blamed lines")
    workspace, facts = Workspace(runs.program, runs.recording, (site.file for _, site in wanted)), Facts(diagnosed)
    for found, site in wanted:
        goes_on = found is alarms[0] and found.severity == "error"
        if patch := _Search(examination, facts, candidates, found, goes_on).patch(
            _Fault(workspace, facts, found, site)
        ):
            diagnosis.patches[found.key] = patch


class _Fault(NamedTuple):
    """A finding in the code as it stands with the `earlier` edits in place."""

    workspace: Workspace
    facts: Facts
    found: Candidate
    site: Site
    earlier: tuple[Proposal, ...] = ()


class _Passed(NamedTuple):
    trial: Trial
    facts: Facts


class _Followed(NamedTuple):
    """An edit has removed its fault and left another. `patch` mends both, if there is one."""

    patch: SourcePatch | None


@dataclass(slots=True)
class _Search:
    """For a patch of `found`. `goes_on`: the patch may mend other faults too, such as those that a crash has hidden."""

    examination: Examination
    facts: Facts
    candidates: list[Candidate]
    found: Candidate
    goes_on: bool

    def patch(self, fault: _Fault) -> SourcePatch | None:
        workspace, depth = fault.workspace, len(fault.earlier)
        if fault.site.file not in workspace.editors:
            return None
        proposals = list(choice.proposals(workspace.editors, fault.facts, fault.found, fault.site))
        if passed := workspace.first_that_passes(proposals, partial(self._judged, fault), _MOST_EDITS[depth]):
            change, (trial, after) = passed
            return SourcePatch(
                change.diff, self._advice([*fault.earlier, change.proposal], after), trial, change.folder
            )
        if not self.goes_on or depth + 1 == len(_MOST_EDITS):
            return None
        in_order = [proposal for proposal in proposals if not proposal.reorders]
        followed = workspace.first_that_passes(in_order, partial(self._followed, fault), 2)
        return followed[1].patch if followed else None

    def _followed(self, fault: _Fault, proposal: Proposal) -> _Followed | None:
        runs, workspace = self.examination.runs, fault.workspace
        runs.announce("looking for a further fault")
        again = self._recorded()[1]
        alarms = _alarms(checks.candidates(again))
        alike = (found.blamed for found in alarms if found.blamed and found.check == fault.found.check)
        if not alarms or any(workspace.before_the_edit(site) in (None, fault.site) for site in alike):
            return None
        found = alarms[0]
        if not (found.blamed and choice.has_edits(found)):
            return _Followed(None)
        inner = Workspace(runs.program, again, [found.blamed.file], within=workspace)
        return _Followed(self.patch(_Fault(inner, Facts(again), found, found.blamed, (*fault.earlier, proposal))))

    def _judged(self, fault: _Fault, proposal: Proposal) -> _Passed | None:
        """Edits pass if the code then agrees with float32, and a new recording lacks the finding and has no new one."""
        runs, reference, floors = self.examination.runs, self.examination.reference, self.examination.floors
        converts_only = all(edit.converts_only for edit in (*fault.earlier, proposal))
        if proposal.reorders and fault.earlier:
            return None
        run = runs.run(f"trying a patch for {self.found.check}")
        if run.exception:
            return None
        if proposal.reorders or (reference.exception and converts_only):
            reference = runs.run("running the patch in float32", runs.plan(default=AllInFloat32()))
        if reference.exception or not (reference.outputs or reference.gradients):
            return None
        if run.outputs.keys() != reference.outputs.keys() or run.gradients.keys() != reference.gradients.keys():
            return None
        trial = trial_of(run, reference, floors)
        if any(other.check == "update-rounds-away" for other in _alarms(self.candidates) if other is not self.found):
            trial.lost_changes = {}  # That has a finding of its own, and no edit of this line mends it.
        if not bisection.agrees(self.facts, trial):
            return None
        if not (converts_only or proposal.reorders):  # Another formula or constant must hold in float32 too.
            wide = runs.run("running the patch in float32", runs.plan(default=AllInFloat32()))
            if not bisection.agrees(self.facts, trial_of(wide, reference, floors)):
                return None
        runs.announce("checking the patched code")
        program, again = self._recorded()
        again.diagnosis = Diagnosis(trial, trial_of(reference, reference))
        if self.found.check in compiler.CHECKS:
            compare_compiled(program, again, run, again.diagnosis, runs.announce)
        # A conversion makes a copy, so a write can go to another tensor than before, and no output need show that.
        was, now = _written(self.facts), _written(after := Facts(again))
        was_cut_short = self.facts.failure or any(step.skipped for step in self.facts.recording.scaler_steps)
        keeps_writes = was <= now if was_cut_short or proposal.reorders else was == now
        return _Passed(trial, after) if keeps_writes and self._is_gone(checks.candidates(again)) else None

    def _recorded(self) -> tuple[Program, Recording]:
        again = Recording("", self.facts.settings, "", uses_compile=self.facts.recording.uses_compile)
        return stages.add_eager(self.examination.program.variant(), again)[0], again

    def _is_gone(self, after: list[Candidate]) -> bool:
        check, before = self.found.check, self.candidates
        old, new = (Counter(other.check for other in _alarms(each)) for each in (before, after))
        old[check] -= 1
        was, now = (sum(other.check == check for other in each) for each in (before, after))
        return now < was and not new - old

    def _advice(self, edits: list[Proposal], after: Facts) -> str:
        said = [edits[0].advice]
        if len(edits) > 1:
            said.append(f"The patch also mends {count(len(edits) - 1, 'further fault')}.")
        # One statement can call a whole model, and then float32 costs more than the diff shows.
        before, blamed = _half_products(self.facts.nodes), _half_products(self.found.nodes)
        if not self.facts.failure and (moved := before - _half_products(after.nodes)) > max(blamed, len(edits)):
            said.append(f"That moves {moved:,} of {before:,} matrix products to float32; `repair()` may move fewer.")
        return " ".join(said)


def _alarms(candidates: list[Candidate]) -> list[Candidate]:
    return [found for found in candidates if found.severity != "note"]


def _half_products(nodes: list[Node]) -> int:
    return sum(node.call.phase == "forward" and base(node) in MATRIX_OPS and is_half(node) for node in nodes)


def _written(facts: Facts) -> set[str]:
    return {state.name for node_id, state in facts.states.items() if in_place(facts.by_id[node_id])}
