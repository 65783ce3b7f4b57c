"""Findings, from a recording alone. Each family of checks gives candidates, which are then weighed."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ...model.evidence import Evidence
from ...model.finding import SEVERITIES, Finding
from ...model.recording import Recording
from ..coarseness import limits_of_reference
from ..words import count, listing
from . import blind_spots
from .errors import import_hint
from .facts import Candidate, Facts
from .peaks import peak_of
from .reporting import as_finding
from .weighing import FAMILIES, weighed

__all__ = [
    "CHECKS",
    "candidates",
    "checked",
    "findings",
    "has_overflow",
    "import_hint",
    "incomplete",
    "unchecked",
]

CHECKS = tuple(name for family in FAMILIES for name in family.CHECKS)


class _Checked(NamedTuple):
    """What the checks gave while the recording had this `basis`, and sentences on those that raised."""

    basis: object
    findings: list[Finding]
    failures: list[str]


# Front ends ask again and again. An entry goes when its recording's evidence does.
_known: WeakKeyDictionary[Evidence, _Checked] = WeakKeyDictionary()


def findings(recording: Recording) -> list[Finding]:
    """What is wrong, gravest first."""
    found = [*recording.op_findings, *_checked(recording).findings]
    return [replace(finding) for finding in sorted(found, key=lambda finding: SEVERITIES.index(finding.severity))]


def _checked(recording: Recording) -> _Checked:
    basis = tuple(recording.stages), recording.diagnosis
    if "eager" not in recording.stages:
        return _Checked(basis, [], [])
    if recording.evidence not in _known or _known[recording.evidence].basis != basis:
        facts = Facts(recording)
        found = [as_finding(facts, candidate) for candidate in weighed(facts)]
        _known[recording.evidence] = _Checked(basis, found, facts.failed_checks)
    return _known[recording.evidence]


def candidates(recording: Recording) -> list[Candidate]:
    """The same, with the fixes that `diagnose` can try."""
    return weighed(Facts(recording))


def has_overflow(recording: Recording) -> bool:
    """Whether some result is known to have been too large for float16."""
    facts = Facts(recording)
    return any(peak_of(facts, facts.by_id[node_id]) for node_id in recording.evidence.specials)


def checked(recording: Recording) -> list[str]:
    """Sentences on what was measured."""
    stage, evidence = recording.stages["eager"], recording.evidence
    phases = [name for name in ("forward", "backward", "optimizer") if any(n.call.phase == name for n in stage.nodes)]
    what = "dtypes" if recording.settings.fake else "dtypes and ranges"
    said = [f"The {what} of {count(len(stage.nodes), 'op')}, in {listing(phases)}."] if phases else []
    if evidence.lost_updates is not None and "optimizer" in phases:
        said.append("Whether each update to a stored half-precision tensor arrives, on a sample of its elements.")
    return said + (recording.diagnosis.checked if recording.diagnosis else [])


def incomplete(recording: Recording) -> list[str]:
    """Sentences on the parts of the step that were not seen, and on the measurements that could not be made."""
    failed_runs = recording.diagnosis.incomplete if recording.diagnosis else []
    return [*blind_spots.sentences(recording), *failed_runs, *_checked(recording).failures]


def unchecked(recording: Recording) -> list[str]:
    """Sentences on what the findings do not cover."""
    settings, stage, said = recording.settings, recording.stages["eager"], []
    if settings.fake:
        said.append("Overflow, underflow, lost digits and missing kernels: nothing was computed (fake=True).")
    if stage.failure:
        said.append("Whatever would have run after the exception.")
    elif not any(node.call.phase == "backward" for node in stage.nodes):
        said.append("Backward: it did not run.")
    elif recording.made_up_loss and settings.dtype == "float16" and not settings.fake:
        said.append("Overflow and underflow of gradients: the loss is made up. Pass loss=.")
    if (
        not (stage.failure or settings.fake)
        and settings.mode == "train"
        and not any(node.call.phase == "optimizer" for node in stage.nodes)
    ):
        said.append("The optimizer's step: none ran.")
    if opaque := [node.call.name for node in stage.nodes if node.kind == "opaque"]:
        said.append(f"The inside of {listing(opaque)}, which cannot be seen.")
    if recording.fused_dropout and recording.diagnosis:
        said.append("Accuracy with dropout in attention and RNNs: it was off in both runs of each comparison.")
    if settings.imitated:
        said.append(f"{settings.rules.upper()}'s own kernels: its cast lists were imitated on the CPU.")
    said += incomplete(recording)
    if recording.diagnosis:
        said += [*recording.diagnosis.unchecked, *limits_of_reference(recording)]
    elif recording.accuracy or recording.plan:
        said.append("Whether the measured error is a fault, and the compiler: diagnose() judges these.")
    elif settings.recorded and not recording.has_replay:
        said.append("Accuracy against float32: a recorded block cannot run again without replay=True, or --diagnose.")
    elif not settings.fake:
        said.append("Accuracy against float32, and the compiler: diagnose() runs the code again for these.")
    return said
