"""The ops whose results jump, so that the least rounding of an operand can change them wholly."""

from __future__ import annotations

from ..model.dtypes import HALVES, is_float
from ..model.graph import Node
from ..model.recording import Recording

CHOICES = frozenset(
    """
    topk argmax argmin sort max min kthvalue median multinomial bernoulli bucketize searchsorted
    max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d
    """.split()
)
COMPARISONS = frozenset("gt ge lt le".split())
STEPS = frozenset("round floor ceil trunc sign sgn".split())
# Their second operand tells on which side of its kink each element of forward was.
KINKS = frozenset("threshold_backward leaky_relu_backward hardtanh_backward hardswish_backward".split())


def decisions_in(recording: Recording) -> list[Node]:
    """The ops of a run whose outcome rounding could tip, and those whose error is the CPU's alone."""
    return [node for node in recording.stages["eager"].nodes if can_flip(node) or is_half_sum_of_cpu(recording, node)]


def is_half_sum_of_cpu(recording: Recording, node: Node) -> bool:
    """The CPU's layer norm sums the gradients of its weight and bias in half precision, and CUDA's in float32."""
    is_norm = node.op == "aten.native_layer_norm_backward.default"
    return is_norm and recording.settings.rules == "cpu" and node.inputs[0].dtype in HALVES


def can_flip(node: Node) -> bool:
    computed = [value for value in node.inputs if is_float(value.dtype) and value.producer]
    if node.kind == "cast":
        return bool(computed and node.outputs) and node.outputs[0].dtype.startswith(("int", "uint"))
    return bool(computed) and any(node.short_op in names for names in (CHOICES, COMPARISONS, STEPS, KINKS))
