"""The merged report over the ranks of a job, as sentences."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import groupby

from ..analysis import checks
from ..analysis.ranks import Merged, RankOrigin
from ..model.graph import Node, is_collective
from . import findings, wording
from .display import wrapped


def summary(merged: Merged) -> str:
    first = next(iter(merged.recordings.values()))
    lines = [
        f"{first.title}, {ranks_named(merged.recordings)} of {first.world_size}: {wording.settings_line(first)}",
        "",
    ]
    lines += map(wrapped, verdict(merged))
    for finding, ranks in merged.findings:
        if finding.severity != "note":
            head, *rest = findings.finding_lines(merged.recordings[ranks[0]], finding)
            lines += ["", f"{ranks_named(ranks)}: {head}", *rest]
    reasons = [f"On rank {rank}: {why}" for rank, one in merged.recordings.items() for why in checks.incomplete(one)]
    lines += ["", wrapped(f"{findings.verdict((finding for finding, _ in merged.findings), reasons[:1])}.")]
    exchanges = Counter(_collective(node) for node in first.stages["eager"].nodes if is_collective(node.op))
    if exchanges:
        lines += [
            "",
            f"Collectives on rank {first.rank}:",
            *(f"  {name} x{count}" for name, count in exchanges.items()),
        ]
    return "\n".join(lines)


def verdict(merged: Merged) -> list[str]:
    """Where the first non-finite value arose, and who merely received it."""
    said = []
    arisen = [origin for origin in merged.origins if not origin.inherited]
    if arisen:
        first, *others = arisen
        said.append(f"The first non-finite value arose on rank {first.rank}, {_place(merged, first)}.")
        later = defaultdict(list)
        for origin in others:
            later[_place(merged, origin)].append(origin.rank)
        said += [f"Others arose on {ranks_named(ranks)}, {place}." for place, ranks in later.items()]
    if spoilt := [origin.rank for origin in merged.origins if origin.inherited]:
        said.append(f"The weights on {ranks_named(spoilt)} held inf or NaN before this step. Record an earlier one.")
    receivers = defaultdict(list)
    for rank, node in merged.received.items():
        if all(origin.rank != rank for origin in merged.origins):
            receivers[_collective(node)].append(rank)
    said += [
        f"{ranks_named(ranks).capitalize()} only received inf or NaN, through {op}." for op, ranks in receivers.items()
    ]
    if receivers and not merged.origins:
        said.append(
            "It may have arisen on a rank whose file is missing."
            if merged.missing
            else "No rank sent one, so the reduction itself overflowed: reduce in float32."
        )
    if not said:
        said.append(f"No non-finite value did harm on {ranks_named(merged.recordings)}.")
    if merged.missing:
        said.append(f"There is no file for {ranks_named(merged.missing)}.")
    if len(titles := dict.fromkeys(recording.title for recording in merged.recordings.values())) > 1:
        said.append(f"These files may not be of the same step: {'; '.join(titles)}.")
    return said


def ranks_named(ranks: Iterable[int]) -> str:
    """ "rank 1", or "ranks 0, 2-7"."""
    ordered = sorted(ranks)
    spans = []
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in pairs)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"rank{'s' if len(ordered) > 1 else ''} {', '.join(spans)}"


def _collective(node: Node) -> str:
    name = node.op.split(".")[1].strip("_").removesuffix("_base")
    return f"{name} ({node.inputs[0].dtype})" if node.inputs else name


def _place(merged: Merged, origin: RankOrigin) -> str:
    node, call = origin.node, origin.node.call
    where = merged.recordings[origin.rank].place(call.site)
    parts = [f"in {call.name} ({node.op}, {call.phase})", where and f"at {where}", call.module and f"in {call.module}"]
    return " ".join(filter(None, parts))
