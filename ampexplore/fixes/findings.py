"""Finds a patch for each of the gravest findings, and runs it before it is offered."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from ..analysis import checks
from ..analysis.checks.facts import MATRIX_OPS, Candidate, Facts, base, is_half
from ..analysis.search import prune_once
from ..analysis.words import count
from ..diagnose.examination import Examination
from ..model.finding import SourcePatch, Trial
from ..model.graph import Node, Site
from ..model.margin import FixMargin
from . import choice, settings
from .margin import margin_of
from .source import Proposal
from .swap import CannotRun
from .trials import Passed, PatchTrials, alarms_among
from .workspace import SourceChange, Workspace

_MOST_FINDINGS = 2
_MOST_EDITS = (6, 3, 3)  # To try for a finding, and for each further fault that its patch must mend too.


def add_patches(examination: Examination) -> None:
    """Add a patch for each of the gravest findings to the diagnosis, or a setting if the first has no patch.

    Code that has no error and no warning is not run again.
    """
    diagnosis = examination.diagnosis
    if diagnosis.mixed is None:
        return
    diagnosed = replace(examination.reruns.recording, diagnosis=diagnosis)
    facts, candidates = Facts(diagnosed), checks.candidates(diagnosed)
    _add_edits(examination, facts, candidates)
    for found in alarms_among(candidates)[:1]:
        if found.key not in diagnosis.patches:
            settings.add_cure(examination, facts, found)


def _add_edits(examination: Examination, facts: Facts, candidates: list[Candidate]) -> None:
    diagnosis, reruns, alarms = examination.diagnosis, examination.reruns, alarms_among(candidates)
    wanted = [(found, found.blamed) for found in alarms[:_MOST_FINDINGS] if found.blamed and choice.has_edits(found)]
    if not wanted:
        return
    reruns.announce("reading the blamed lines")
    files = [file for found, site in wanted for file in choice.files_for(facts, found, site)]
    workspace = Workspace(reruns.program, reruns.recording, files)
    for found, site in wanted:
        goes_on = found is alarms[0] and found.severity == "error"
        search = _PatchSearch(PatchTrials(examination, facts, candidates, found), goes_on)
        if mended := search.mended(_EditedFinding(workspace, facts, found, site)):
            patch = diagnosis.patches[found.key] = search.patch_of(mended)
            left = {other.check for other in mended.passed.alarms}
            patch.also_mends = [other.key for other in alarms if other is not found and other.check not in left]
            if not left:
                return


class _EditedFinding(NamedTuple):
    """A finding in the code as it stands with the `earlier` edits in place."""

    workspace: Workspace
    facts: Facts
    found: Candidate
    site: Site
    earlier: tuple[Proposal, ...] = ()


class _Mended(NamedTuple):
    """A change that has passed, with all the edits that it is made of."""

    change: SourceChange
    edits: tuple[Proposal, ...]
    passed: Passed
    margin: FixMargin | None = None

    @property
    def merit(self) -> tuple[bool, float, int, float]:
        """Greater for the better patch. Lasting counts most, then accuracy, then room."""
        margin = self.margin or FixMargin()
        lasts = margin.bears_jitter is not False and margin.steps_held == margin.steps_tried
        return lasts, -self.passed.excess, margin.steps_held, margin.factor


class _PatchSearch:
    """For the patch of one finding. If it `goes_on`, the patch may mend other faults, such as a crash has hidden."""

    def __init__(self, trials: PatchTrials, goes_on: bool) -> None:
        self._trials, self._goes_on, self._reruns = trials, goes_on, trials.examination.reruns

    def mended(self, fault: _EditedFinding) -> _Mended | None:
        """The first edit that leaves no result off and has enough of a margin, or else the best that passes."""
        if fault.site.file not in fault.workspace.editors:
            return None
        proposals = list(choice.proposals(fault.workspace.editors, fault.facts, fault.found, fault.site))
        best = None
        for mended in self._passing(fault, proposals):
            if not any(map(choice.depends_on_values, (fault.found, self._trials.found))):
                return mended
            with fault.workspace.edited(mended.change):
                margin = margin_of(self._reruns, self._trials.on_other_inputs)
            measured = mended._replace(margin=margin)
            if best is None or measured.merit > best.merit:
                best = measured
            if margin.is_enough and mended.passed.excess <= 1:
                break
        return best or self._with_a_further_fault(fault, proposals)

    def patch_of(self, mended: _Mended) -> SourcePatch:
        advice = self._advice(mended.edits, mended.passed.facts)
        return SourcePatch(mended.change.diff, advice, mended.passed.trial, mended.change.folder, mended.margin)

    def _passing(self, fault: _EditedFinding, proposals: list[Proposal]) -> Iterator[_Mended]:
        """The changes that pass. Each comes trimmed first, and then whole, which may have more of a margin."""
        for change in fault.workspace.changes(proposals, _MOST_EDITS[len(fault.earlier)]):
            edits = (*fault.earlier, change.proposal)
            if passed := self._tried(fault.workspace, change, edits):
                whole = _Mended(change, edits, passed)
                if (least := self._trimmed(fault.workspace, whole)) is not whole:
                    yield least
                yield whole

    def _trimmed(self, workspace: Workspace, whole: _Mended) -> _Mended:
        """Leave out the hunks that a patch does as well without, the earliest first."""
        if not all(edit.converts_only for edit in whole.edits):
            return whole
        hunks = workspace.optional_hunks(whole.change)
        passing = [whole]

        def suffices(kept: list[tuple[str, int]]) -> bool:
            smaller = workspace.without(whole.change, [hunk for hunk in hunks if hunk not in kept])
            passed = self._tried(workspace, smaller, whole.edits, whole.passed.trial) if smaller else None
            if smaller and passed:
                passing.append(_Mended(smaller, whole.edits, passed))
            return passed is not None

        prune_once(hunks[::-1], suffices)
        return passing[-1]

    def _tried(
        self, workspace: Workspace, change: SourceChange, edits: tuple[Proposal, ...], rival: Trial | None = None
    ) -> Passed | None:
        with suppress(CannotRun), workspace.edited(change):
            return self._trials.passed(edits, rival)
        return None

    def _with_a_further_fault(self, fault: _EditedFinding, proposals: list[Proposal]) -> _Mended | None:
        """Go on from the first edit that removes its own fault and leaves another."""
        workspace = fault.workspace
        if not self._goes_on or len(fault.earlier) + 1 == len(_MOST_EDITS):
            return None
        for change in workspace.changes((proposal for proposal in proposals if not proposal.reorders), 2):
            with suppress(CannotRun), workspace.edited(change):
                self._reruns.announce("looking for a further fault")
                again = self._trials.recorded()[1]
                alarms = alarms_among(checks.candidates(again))
                alike = (found.blamed for found in alarms if found.blamed and found.check == fault.found.check)
                if not alarms or any(workspace.before_the_edit(site) in (None, fault.site) for site in alike):
                    continue
                found, facts = alarms[0], Facts(again)
                if not (found.blamed and choice.has_edits(found)):
                    return None
                inner = Workspace(self._reruns.program, again, choice.files_for(facts, found, found.blamed), workspace)
                return self.mended(_EditedFinding(inner, facts, found, found.blamed, (*fault.earlier, change.proposal)))
        return None

    def _advice(self, edits: tuple[Proposal, ...], after: Facts) -> str:
        facts, said = self._trials.facts, [edits[0].advice]
        if len(edits) > 1:
            said.append(f"The patch also mends {count(len(edits) - 1, 'further fault')}.")
        # One statement can call a whole model, and then float32 costs more than the diff shows.
        before, blamed = _half_products(facts.nodes), _half_products(self._trials.found.nodes)
        if not facts.failure and (moved := before - _half_products(after.nodes)) > max(blamed, len(edits)):
            said.append(f"That moves {moved:,} of {before:,} matrix products to float32; `repair()` may move fewer.")
        return " ".join(said)


def _half_products(nodes: list[Node]) -> int:
    written = (node for node in nodes if node.call.phase in ("forward", "optimizer"))
    return sum(base(node) in MATRIX_OPS and is_half(node) for node in written)
