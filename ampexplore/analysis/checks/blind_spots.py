"""The parts of a step that ran where no op is recorded. No check has seen them, so the verdict is incomplete."""

from __future__ import annotations

from collections.abc import Iterator

from ...model.dtypes import HALVES
from ...model.graph import Node
from ...model.recording import Recording
from ..words import count, listing

# These run the user's own code as a graph. Other opaque nodes are kernels, which their results speak for.
_CONTROL_FLOW = frozenset(f"higher_order.{name}" for name in "cond while_loop scan associative_scan map_impl".split())


def sentences(recording: Recording) -> Iterator[str]:
    """One for each such part."""
    if recording.unrecorded_ops:
        yield f"The last {count(recording.unrecorded_ops, 'op')}: the recording was full."
    if recording.uses_threads:
        yield "The work that the code hands to another thread: its ops are neither recorded nor run in float32."
    if recording.graph_replays:
        yield "The kernels in CUDA graphs, and the tensors that they write: a replay calls no ops."
    nodes = recording.stages["eager"].nodes if "eager" in recording.stages else []
    if names := [node.call.name for node in nodes if node.op in _CONTROL_FLOW and _may_compute_in_half(node)]:
        yield f"The code that {listing(names)} runs: its ops are neither recorded nor run in float32."


def _may_compute_in_half(node: Node) -> bool:
    return bool(node.autocast) or any(value.dtype in HALVES for value in (*node.inputs, *node.outputs))
