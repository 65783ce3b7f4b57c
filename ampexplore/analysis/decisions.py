"""The ops whose results jump, so that the least rounding of an operand can change them wholly."""

from __future__ import annotations

from ..model.dtypes import HALVES, is_float
from ..model.graph import Node
from ..model.op_names import CHOICES, COMPARISONS, HALF_SUMS_OF_CPU, KINKS, STEPS
from ..model.recording import Recording


def decisions_in(recording: Recording) -> list[Node]:
    """The ops of a run whose outcome rounding could tip, and those whose error is the CPU's alone."""
    return [node for node in recording.stages["eager"].nodes if can_flip(node) or is_half_sum_of_cpu(recording, node)]


def is_half_sum_of_cpu(recording: Recording, node: Node) -> bool:
    """Whether a kernel of the CPU has summed in half precision, where CUDA's would have summed in float32."""
    return node.short_op in HALF_SUMS_OF_CPU and recording.settings.rules == "cpu" and node.inputs[0].dtype in HALVES


def can_flip(node: Node) -> bool:
    computed = [value for value in node.inputs if is_float(value.dtype) and value.producer]
    if node.kind == "cast":
        return bool(computed and node.outputs) and node.outputs[0].dtype.startswith(("int", "uint"))
    return bool(computed) and any(node.short_op in names for names in (CHOICES, COMPARISONS, STEPS, KINKS))
