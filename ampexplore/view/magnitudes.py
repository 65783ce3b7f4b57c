"""How large a call's values are, against the limits of their formats."""

from __future__ import annotations

from collections import Counter

from ..analysis import words
from ..model.dtypes import FORMATS, bits, is_float, short
from ..model.graph import Node, Stage, Value
from ..model.recording import Recording


def _results(recording: Recording, nodes: list[Node]) -> list[Value]:
    """What was computed and measured. A cast weight is no result, nor a mask filled with its format's minimum."""
    return [
        value
        for node in nodes
        if node.kind != "view" and not (node.kind == "cast" and _is_weight(recording, node))
        for value in node.outputs
        if value.max_abs and value.dtype in FORMATS and value.low != -FORMATS[value.dtype].largest
    ]


def _is_weight(recording: Recording, cast: Node) -> bool:
    return bool(cast.inputs) and recording.origin(cast.inputs[0]).role == "parameter"


def spans(recording: Recording, nodes: list[Node]) -> dict[str, tuple[float, float]]:
    """For each dtype among a call's results, their least median magnitude and their largest magnitude."""
    found: dict[str, tuple[float, float]] = {}
    for value in _results(recording, nodes):
        largest = value.max_abs or 0.0
        median = value.typical or largest
        low, high = found.get(value.dtype, (median, largest))
        found[value.dtype] = (min(low, median), max(high, largest))
    return found


def makes_nonfinite(node: Node) -> bool:
    return any(value.nonfinite for value in node.outputs) and not any(value.nonfinite for value in node.inputs)


def measured_format(stage: Stage) -> str | None:
    """The format whose limits the chart shows: the most used of the narrow ones. None without real values."""
    used = Counter(v.dtype for n in stage.nodes for v in n.outputs if v.low is not None and v.dtype in FORMATS)
    return min(used, key=lambda dtype: (bits(dtype) > 16, -used[dtype]), default=None)


def headline(recording: Recording, stage: Stage) -> str:
    """The plainest fact about the ranges. Whether it does harm is for the findings to say."""
    dtype = measured_format(stage)
    results = [value for value in _results(recording, stage.nodes) if value.dtype == dtype]
    if dtype is None or not results:
        return ""
    if spoiled := _spoiling_node(recording, stage):
        module = f" in {spoiled.call.module}" if spoiled.call.module else ""
        return f"inf or NaN starts at {spoiled.call.name}{module}"
    limits = FORMATS[dtype]
    gradients = [value for value in results if recording.by_id[value.producer or ""].call.phase == "backward"]
    sunk = sum(value.typical is not None and value.typical < limits.normal for value in gradients)
    if sunk > len(gradients) / 4 and not recording.made_up_loss:
        return f"{sunk:,} of {len(gradients):,} gradients lie mostly below {short(dtype)}'s normal range"
    peak = max(value.max_abs or 0.0 for value in results)
    return f"Finite {short(dtype)} values reach {words.figure(peak)}; the limit is {words.figure(limits.largest)}"


def _spoiling_node(recording: Recording, stage: Stage) -> Node | None:
    """Where the inf or NaN of the first result that holds one at the end of its pass came from."""
    lasts = {node.call.phase: node for node in stage.nodes if any(is_float(value.dtype) for value in node.outputs)}
    node = next((last for last in lasts.values() if any(value.nonfinite for value in last.outputs)), None)
    while node and not makes_nonfinite(node):
        source = next(value for value in node.inputs if value.nonfinite)
        node = recording.by_id.get(source.producer or "")
    return node
