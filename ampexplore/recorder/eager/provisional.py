"""Takes nodes out of a finished stage. Whether a kernel wrote a tensor unseen is known only from its numbers."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import replace
from typing import Any

from ...model.graph import Node, Stage, Value, position
from ...model.recording import Recording


def drop(unchanged: list[Node], stage: Stage, recording: Recording) -> dict[str, str | None]:
    """Each of these nodes has one input and one output, which have turned out equal. Gives the new ids by the old."""
    gone = sorted(map(position, unchanged))
    earlier: dict[Value, Value] = {}
    for node in unchanged:
        earlier[node.outputs[0]] = earlier.get(node.inputs[0], node.inputs[0])

    def moved(at: int) -> int:
        return at - bisect_left(gone, at)

    ids: dict[Any, Any] = {node.id: f"e{moved(position(node))}" for node in stage.nodes} | {None: None}
    ids |= {node.id: ids[earlier[node.outputs[0]].producer] for node in unchanged}
    dropped = set(unchanged)
    stage.nodes[:] = [node for node in stage.nodes if node not in dropped]
    for node in stage.nodes:
        node.id, node.forward_id = ids[node.id], ids[node.forward_id]
        node.inputs[:] = [earlier.get(value, value) for value in node.inputs]
        node.after, node.reused = (tuple(filter(None, map(ids.get, old))) for old in (node.after, node.reused))
    for value in {value for node in stage.nodes for value in (*node.inputs, *node.outputs)}:
        value.producer = ids[value.producer]
    stage.kept = [replace(kept, node_id=ids[kept.node_id]) for kept in stage.kept]
    if stage.failure:
        stage.failure.node_id = ids[stage.failure.node_id]
    recording.scaler_steps = [replace(step, first_node=moved(step.first_node)) for step in recording.scaler_steps]
    recording.fused_dropout = tuple(ids[node_id] for node_id in recording.fused_dropout)
    evidence = recording.evidence
    dropped_ids = {node.id for node in unchanged}
    for name in ("scalars", "specials", "whole", "zero_divisors", "ties", "float8_losses"):
        setattr(evidence, name, {ids[i]: fact for i, fact in getattr(evidence, name).items() if i not in dropped_ids})
    evidence.outputs = [replace(one, node_id=ids[one.node_id]) for one in evidence.outputs if ids[one.node_id]]
    if evidence.lost_updates:
        evidence.lost_updates = [replace(one, node_id=ids[one.node_id]) for one in evidence.lost_updates]
    evidence.functions = [replace(call, first_node=moved(call.first_node)) for call in evidence.functions]
    evidence.events = [replace(event, position=moved(event.position)) for event in evidence.events]
    evidence.stale_casts = [
        replace(one, node_id=ids[one.node_id], cast_id=ids[one.cast_id], write_id=ids[one.write_id])
        for one in evidence.stale_casts
    ]
    for region in evidence.regions:
        region.first_node, region.end_node = moved(region.first_node), region.end_node and moved(region.end_node)
    return ids
