"""Findings, from a recording alone. Each family of checks gives candidates, which are then weighed."""

from __future__ import annotations

from dataclasses import replace
from weakref import WeakKeyDictionary

from ...model.evidence import Evidence
from ...model.finding import Finding
from ...model.recording import Recording
from ..words import listing
from .errors import import_hint
from .facts import Candidate, Facts
from .peaks import peak_of
from .weighing import FAMILIES, as_finding, cures, is_healthy, weighed

__all__ = ["CHECKS", "candidates", "cures", "findings", "has_overflow", "import_hint", "is_healthy", "unchecked"]

CHECKS = tuple(name for family in FAMILIES for name in family.CHECKS)
# Front ends ask again and again. An entry goes when its recording's evidence does.
_known: WeakKeyDictionary[Evidence, tuple[object, list[Finding]]] = WeakKeyDictionary()


def findings(recording: Recording) -> list[Finding]:
    """What is wrong, gravest first."""
    if "eager" not in recording.stages:
        return []
    basis, found = _known.get(recording.evidence, (None, []))
    if basis != (now := (tuple(recording.stages), recording.diagnosis)):
        facts = Facts(recording)
        found = [as_finding(facts, candidate) for candidate in weighed(facts)]
        _known[recording.evidence] = now, found
    return [replace(finding) for finding in found]


def candidates(recording: Recording) -> list[Candidate]:
    """The same, with the fixes that `diagnose` can try."""
    return weighed(Facts(recording))


def has_overflow(recording: Recording) -> bool:
    """Whether some result is known to have been too large for float16."""
    facts = Facts(recording)
    return any(peak_of(facts, facts.by_id[node_id]) for node_id in recording.evidence.specials)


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
    if opaque := [node.call.name for node in stage.nodes if node.kind == "opaque"]:
        said.append(f"The inside of {listing(opaque)}, which cannot be seen.")
    if recording.graph_replays:
        said.append("The kernels in CUDA graphs, and the tensors that they write: a replay calls no ops.")
    if recording.fused_dropout and recording.diagnosis:
        said.append("Accuracy with dropout in attention and RNNs: it was off in both runs of each comparison.")
    if settings.imitated:
        said.append(f"{settings.rules.upper()}'s own kernels: its cast lists were imitated on the CPU.")
    if recording.diagnosis:
        said += recording.diagnosis.unchecked
    elif settings.recorded:
        said.append("Accuracy against float32, and the compiler: a recorded block cannot run again.")
    elif not settings.fake:
        said.append("Accuracy against float32, and the compiler: diagnose() runs the code again for these.")
    return said
