"""TF32 rounds as float16 does, so a finding about lost digits must name it, and float32 alone is no fix."""

from __future__ import annotations

from dataclasses import replace

from ...model.op_names import TF32_SETTINGS
from ...model.recording import Recording
from .facts import Candidate

_OF_LOST_DIGITS = ("ruinous-rounding", "positions-in-half", "upcast-undone")
_SWITCHES = {"matmul": "cuda.matmul", "conv": "cudnn", "rnn": "cudnn"}


def named_in(candidate: Candidate, recording: Recording) -> Candidate:
    """The candidate, reworded if it blames a matrix op for which TF32 is on."""
    if candidate.check not in _OF_LOST_DIGITS or not candidate.nodes or not recording.tf32:
        return candidate
    call = candidate.nodes[0].call
    nodes = (node for node in recording.stages["eager"].nodes if node.call is call)
    node = next((node for node in nodes if TF32_SETTINGS.get(node.short_op) in recording.tf32), None)
    if node is None:
        return candidate
    switch = f"torch.backends.{_SWITCHES[TF32_SETTINGS[node.short_op]]}.allow_tf32 = False"
    if node.math_mode != "tf32":
        return replace(candidate, fix=f"{candidate.fix} TF32 would round as much as float16, so set `{switch}` too.")
    return replace(candidate, fix=f"Turn TF32 off, at least around this line, with `{switch}`.")
