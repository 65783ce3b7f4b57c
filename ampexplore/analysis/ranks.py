"""Reads the recordings of one step on several ranks together, to tell where inf or NaN arose."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from ..model.finding import SEVERITIES, Finding
from ..model.graph import WEIGHT_ROLES, Node, is_collective, position
from ..model.recording import Recording
from . import checks


class RankOrigin(NamedTuple):
    """The op on one rank that an error's inf or NaN starts from.

    - `inherited`: it was in the weights before the step began, and so may have come from any rank.
    - `exchanges`: how many collectives the rank had been through. It is the only clock that ranks share.
    """

    rank: int
    node: Node
    finding: Finding
    inherited: bool
    exchanges: int


@dataclass(slots=True)
class Merged:
    """`origins` has the earliest first. `received` gives, by rank, the collective that first brought inf or NaN.

    `findings` are each listed once, with the ranks that have them. Those that only tell of receiving are left out.
    """

    recordings: dict[int, Recording]
    missing: list[int]
    origins: list[RankOrigin] = field(default_factory=list)
    received: dict[int, Node] = field(default_factory=dict)
    findings: list[tuple[Finding, list[int]]] = field(default_factory=list)

    @property
    def rank_to_look_at(self) -> int:
        return self.findings[0][1][0] if self.findings else min(self.recordings)


def merge(recordings: list[Recording]) -> Merged:
    sizes = sorted({recording.world_size for recording in recordings})
    if len(sizes) > 1:
        raise ValueError(f"These files are from different jobs, with {' and '.join(map(str, sizes))} ranks.")
    rank, copies = Counter(recording.rank for recording in recordings).most_common(1)[0]
    if copies > 1:
        raise ValueError(f"{copies} of these files are from rank {rank}. Give one file, or one for each rank of a job.")
    by_rank = {recording.rank: recording for recording in sorted(recordings, key=lambda recording: recording.rank)}
    merged = Merged(by_rank, [rank for rank in range(sizes[0]) if rank not in by_rank])
    own: list[tuple[int, Finding]] = []
    echoes: list[tuple[int, Finding]] = []
    for rank, recording in by_rank.items():
        if arrivals := _arrivals(recording):
            merged.received[rank] = recording.by_id[arrivals[0]]
        origins = []
        for finding in checks.findings(recording):
            is_echo = finding.check == "nonfinite-from-other-rank"
            (echoes if is_echo else own).append((rank, finding))
            if finding.severity == "error" and not is_echo and (node := _nonfinite_cause(finding, recording)):
                origins.append(_origin(rank, node, finding, recording))
        merged.origins += sorted(origins, key=_time)[:1]
    merged.origins.sort(key=_time)
    if merged.origins:
        merged.received.pop(merged.origins[0].rank, None)
    elif not any(finding.severity == "error" for _, finding in echoes):
        merged.received.clear()  # A mask on its way, or a scaler that is finding its scale.
    merged.findings = _grouped(own if merged.origins else own + echoes, merged.origins)
    return merged


def _arrivals(recording: Recording) -> list[str]:
    """The ids of the collectives that were given only finite values here, and gave back others."""
    found = {}
    for node in recording.stages["eager"].nodes:
        for value in (*node.inputs, *node.outputs):
            if value.nonfinite and value.producer and value.producer not in found:
                maker = recording.by_id[value.producer]
                found[maker.id] = is_collective(maker.op) and not any(sent.nonfinite for sent in maker.inputs)
    return [node_id for node_id, is_arrival in found.items() if is_arrival]


def _nonfinite_cause(finding: Finding, recording: Recording) -> Node | None:
    """The first of a finding's nodes to hold inf or NaN. Its cause may be finite, as a zero is."""
    nodes = (recording.by_id[node_id] for node_id in finding.nodes if node_id in recording.by_id)
    return next((node for node in nodes if any(value.nonfinite for value in node.outputs)), None)


def _origin(rank: int, node: Node, finding: Finding, recording: Recording) -> RankOrigin:
    nodes = recording.stages["eager"].nodes
    sources = (recording.origin(value) for value in node.inputs if value.nonfinite)
    inherited = any(source.role in WEIGHT_ROLES and not source.producer for source in sources)
    return RankOrigin(rank, node, finding, inherited, sum(is_collective(n.op) for n in nodes[: nodes.index(node)]))


def _time(origin: RankOrigin) -> tuple[int, ...]:
    return origin.inherited, origin.exchanges, position(origin.node), origin.rank


def _grouped(found: list[tuple[int, Finding]], origins: list[RankOrigin]) -> list[tuple[Finding, list[int]]]:
    def order(pair: tuple[int, Finding]) -> tuple[int, ...]:
        place = next((index for index, origin in enumerate(origins) if origin.finding is pair[1]), len(origins))
        # When one rank crashes, the others fail for want of it.
        return place, SEVERITIES.index(pair[1].severity), pair[1].check == "unrelated-exception"

    groups: dict[object, tuple[Finding, list[int]]] = {}
    for rank, finding in sorted(found, key=order):
        # Machines may keep the same code in different folders.
        file = (finding.file or "").replace("\\", "/").rpartition("/")[2]
        key = (finding.check, finding.severity, file, finding.line, finding.phase)
        _, ranks = groups.setdefault(key, (finding, []))
        if rank in ranks:
            _, ranks = groups.setdefault((key, finding.nodes), (finding, []))
        ranks.append(rank)
    return list(groups.values())
