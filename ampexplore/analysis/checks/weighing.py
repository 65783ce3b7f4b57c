"""Weighs candidates against each other and against the runs of `diagnose`, so that one cause is one finding.

1. Each family of checks gives its candidates, and those of one check on one line are merged. `rounding.py` leaves
   out what the search for a line has found if another finding's patch has mended the run.
2. The runs of a diagnosis, if there are any, settle each candidate's severity.
3. A candidate whose symptom an earlier one `covers` is a consequence, and is absorbed by that cause.
4. The rest are ranked. `reporting.py` then makes a finding of each.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from types import ModuleType

from ...model.finding import SEVERITIES, Severity, Trial
from ...model.graph import position
from .. import verdict
from ..words import as_consequence, listing
from . import (
    built,
    choices,
    compiler,
    errors,
    float8,
    functions,
    headroom,
    nonfinite,
    positions,
    rounding,
    scaling,
    state,
    step,
    sums,
    underflow,
    updates,
    waste,
)
from .facts import UNEXPLAINED, Candidate, Facts

# A candidate can be the consequence only of one that comes before it here.
FAMILIES = (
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
    errors,
    compiler,
    headroom,
    waste,
)
# Further runs have found the line of these. Another check may know more about it.
_FOUND_BY_RUNS = ("ruinous-rounding", "gradient-ignores-scale")


def weighed(facts: Facts) -> list[Candidate]:
    """The candidates that are causes, the gravest first."""
    found = _merged([candidate for family in FAMILIES for candidate in _found_by(family, facts)])
    functions.prefer_cast_inputs(facts, found)
    built.blame_conversions(facts, found)
    found.sort(key=_names_no_cause)  # Last, since any other candidate may be the cause of these.

    causes = _Causes(facts)
    for candidate in found:
        _judge_by_runs(facts, candidate)
        causes.add(candidate)
    return sorted(causes.kept, key=lambda candidate: _rank(facts, candidate))


def _found_by(family: ModuleType, facts: Facts) -> list[Candidate]:
    """The candidates of one family. If its check raises, the verdict is incomplete, and the other families go on."""
    found: list[Candidate] = []
    try:
        found.extend(family.check(facts))
    except Exception as error:
        facts.note_failed_checks(family.CHECKS, error)
    return found


def _is_exception(candidate: Candidate) -> bool:
    return candidate.check in errors.CHECKS


def _names_no_cause(candidate: Candidate) -> bool:
    """Whether it says that something broke, and not why."""
    return candidate.check in UNEXPLAINED or _is_exception(candidate)


def _stops_the_run(facts: Facts, candidate: Candidate) -> bool:
    return _is_exception(candidate) or facts.failure_id in candidate.covers


def _graver(one: Severity, other: Severity) -> Severity:
    return min(one, other, key=SEVERITIES.index)


def _milder(one: Severity, other: Severity) -> Severity:
    return max(one, other, key=SEVERITIES.index)


# --- 1. Merging ---


def _merged(found: list[Candidate]) -> list[Candidate]:
    """One candidate for each fault on each line, however many layers and steps run that line."""
    groups: dict[Hashable, list[Candidate]] = defaultdict(list)
    for candidate in found:
        # A loss scale that is too large is one fault, wherever it overflows.
        line = None if candidate.check == "loss-scale-overflow" else candidate.blamed
        groups[candidate.check, candidate.severity == "note", line].append(candidate)
    return [_as_one(group) for group in groups.values()]


def _as_one(group: list[Candidate]) -> Candidate:
    """The gravest of a group, with the nodes of all."""
    first, *rest = sorted(group, key=lambda candidate: SEVERITIES.index(candidate.severity))
    if first.nodes and first.severity != "note":
        modules = [other.nodes[0].call.module for other in rest if other.nodes]
        elsewhere = [module for module in modules if module and module != first.nodes[0].call.module]
        if elsewhere:
            first.message += f" The same happens in {listing(elsewhere)}."
    first.nodes = list(dict.fromkeys(node for candidate in (first, *rest) for node in candidate.nodes))
    for other in rest:
        first.covers |= other.covers
        first.weight += other.weight
        if first.to_try and other.to_try:
            first.to_try.nodes += other.to_try.nodes
    return first


# --- 2. What the runs of a diagnosis show ---


def _judge_by_runs(facts: Facts, candidate: Candidate) -> None:
    """Let the comparison with float32 settle what the ops alone leave open."""
    mixed, float32 = facts.diagnosis.mixed, facts.diagnosis.float32
    if mixed and float32:
        _settle_severity(facts, candidate, mixed)
        for remark in _remarks(facts, candidate, mixed, float32):
            candidate.message += f" {remark}"


def _settle_severity(facts: Facts, candidate: Candidate, mixed: Trial) -> None:
    """Raise it if the candidate's fix has helped, and lower it if the run took no harm."""
    trial = facts.trial_of(candidate)
    if trial and verdict.helps(mixed, trial):
        if candidate.if_harmed:
            harm = verdict.severity(_harm_of(candidate, mixed))
            harm_up_to_ceiling = _milder(harm, candidate.if_harmed)
            candidate.severity = _graver(candidate.severity, harm_up_to_ceiling)
        if mixed.failure:  # The exception went with the fix, so it is a consequence.
            candidate.covers.add(facts.failure_id)
        return
    is_unharmed = mixed.output_error is not None and verdict.severity(mixed) == "note"
    if is_unharmed and candidate.if_unharmed:
        candidate.severity = candidate.if_unharmed


def _harm_of(candidate: Candidate, run: Trial) -> Trial:
    """A run, with only the deviations that count against a candidate.

    Some gradients are faint under any loss scale. That harms only if it is grave, or shows in all of them together.
    """
    if candidate.check not in underflow.CHECKS:
        return run
    counted = [found for found in run.off if found.is_grave or found.kind not in ("gradient", "change")]
    return replace(run, deviations=counted)


def _remarks(facts: Facts, candidate: Candidate, mixed: Trial, float32: Trial) -> list[str]:
    """Sentences on what the runs add to a candidate."""
    remarks = []
    is_error = candidate.severity == "error"
    # An overflow that reaches no result as inf has `if_harmed`. Its message does not yet say what it has spoilt.
    is_hidden_overflow = candidate.check == "overflow" and candidate.if_harmed == "error"
    if is_hidden_overflow and is_error and mixed.worst and mixed.worst.kind == "change":
        remarks.append(f"So {verdict.described(mixed.worst)}.")

    compiled = facts.diagnosis.compiled
    if mixed.failure and compiled and not compiled.failure and _stops_the_run(facts, candidate):
        remarks.append("Compiled, the code runs through, which hides the fault.")

    makes_nonfinite = is_error and candidate.check in nonfinite.CHECKS and candidate.check != "nonfinite-input"
    both_ran_through = not (mixed.failure or float32.failure)
    if makes_nonfinite and both_ran_through and not mixed.sound:
        is_alike = mixed.finite_outputs == float32.finite_outputs and mixed.finite_gradients == float32.finite_gradients
        if is_alike and not facts.diagnosis.has_partial_reference:
            remarks.append("The float32 run has inf or NaN too, so more precision alone will not mend it.")
        elif not is_alike and candidate.check == "nonfinite":
            why = "" if candidate.to_try else ": rounding earlier on has brought the operand there"
            remarks.append(f"The float32 run is finite{why}.")
    return remarks


# --- 3. Causes and their consequences ---


class _Causes:
    """Takes candidates one by one. `kept` are those that no earlier one explains."""

    def __init__(self, facts: Facts) -> None:
        self.kept: list[Candidate] = []
        self._facts = facts
        self._cause_at: dict[str, Candidate] = {}  # By the id of a node, the first candidate that covers it.

    def add(self, candidate: Candidate) -> None:
        cause = self._covering(candidate)
        if cause is None and (cause := self._alarm_on_same_line(candidate)):
            cause.severity = _graver(cause.severity, candidate.severity)
        elif cause and cause.check != candidate.check:
            self._absorb(cause, candidate)
        else:
            cause = candidate
            self.kept.append(candidate)
        can_explain = cause.severity != "note" or cause.if_harmed
        if can_explain:
            for node_id in candidate.covers:
                self._cause_at.setdefault(node_id, cause)

    def _covering(self, candidate: Candidate) -> Candidate | None:
        """The cause of a candidate's symptom, which is the exception or its first node. A note has none."""
        if candidate.severity == "note":
            return None
        if _is_exception(candidate):
            return self._cause_at.get(self._facts.failure_id)
        return self._cause_at.get(candidate.nodes[0].id) if candidate.nodes else None

    def _alarm_on_same_line(self, candidate: Candidate) -> Candidate | None:
        """If further runs have found this candidate, an error or a warning that a check has given for its very line."""
        if candidate.check not in _FOUND_BY_RUNS or candidate.blamed is None:
            return None
        alarms = (other for other in self.kept if other.severity != "note")
        return next((other for other in alarms if other.blamed == candidate.blamed), None)

    def _absorb(self, cause: Candidate, consequence: Candidate) -> None:
        """Give a cause the severity and the nodes of a consequence. Its message tells of the first, and of a crash."""
        failure = self._facts.failure
        if failure and _is_exception(consequence):
            if not cause.tells_of_failure:
                place = self._facts.place(failure.site)
                where = f" at {place}" if place else ""
                cause.message += f" The run then stops{where} with {errors.quoted(failure)}."
        elif not cause.absorbed and consequence.check not in rounding.CHECKS:
            cause.message += f" {as_consequence(consequence.message)}"
        cause.absorbed = True
        cause.severity = _graver(cause.severity, consequence.severity)
        cause.nodes = list(dict.fromkeys([*cause.nodes, *consequence.nodes]))


# --- 4. Ranking ---


def _rank(facts: Facts, candidate: Candidate) -> tuple[float, ...]:
    """A key that sorts by severity, and last by the order of the run.

    Among errors and warnings, what stopped the run comes first, and the compiler's faults last. Notes go by weight.
    """
    severity = SEVERITIES.index(candidate.severity)
    start = position(candidate.nodes[0]) if candidate.nodes else len(facts.nodes)
    if candidate.severity == "note":
        return severity, -candidate.weight, start
    return severity, not _stops_the_run(facts, candidate), candidate.check in compiler.CHECKS, start
