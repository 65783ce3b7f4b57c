"""The dtype in which an op ran, and the op that stands for the work of a call."""

from __future__ import annotations

from collections.abc import Container

from ..model.dtypes import bits, is_float
from ..model.graph import GRADIENT_STORE, Call, Node, Value
from ..model.op_names import ADDING_PRODUCTS, MATRIX_KERNELS
from ..model.recording import Recording


def ran_in(node: Node) -> str | None:
    """The dtype of a node's floating operands after autocast and promotion; for a cast, its target.

    Statistics, indices and accumulators are left aside. An op with no floating operand has its result's dtype.
    """
    result = node.outputs[0].dtype if node.outputs else None
    operands = _floating_operands(node)
    if node.kind in ("cast", "view", "group", "placeholder") or not operands:
        return result or next((value.dtype for value in node.inputs), None)
    if result and is_float(result) and _converts_its_operands(node):
        return result
    if node.promotes:
        return _promoted(operands)
    # Torch's kernels take their data first, and weights, statistics and scales after it.
    return operands[-1 if node.short_op in ADDING_PRODUCTS else 0].dtype


def read_values(node: Node) -> list[Value]:
    """The inputs whose elements the result depends on."""
    name = node.short_op.removeprefix("_foreach_").rstrip("_")
    if name.endswith("_like") or name.startswith("new_") or name == "zero":
        return []
    if node.op.endswith("out") and node.outputs and not name.endswith("dropout"):
        return node.inputs[: -len(node.outputs)]
    return node.inputs[1:] if name in ("copy", "fill") else node.inputs


def _floating_operands(node: Node) -> list[Value]:
    return [value for value in read_values(node) if is_float(value.dtype)]


def _converts_its_operands(node: Node) -> bool:
    """Whether the op works in its result's dtype, as `sum(dtype=...)` does. A product's `out_dtype` does not."""
    if node.reason == "autocast":
        return True
    return node.reason == "explicit" and not is_product(node)


def _promoted(operands: list[Value]) -> str:
    """Torch's rule, in which an operand with no dimensions widens no other."""
    deciding = {value.dtype for value in operands if value.shape} or {value.dtype for value in operands}
    widest = max(sorted(deciding), key=bits)
    return "float32" if bits(widest) == 16 and len(deciding) > 1 else widest


def is_product(node: Node) -> bool:
    """Whether it is a matrix product, a convolution or attention."""
    return bool(node.flops) or node.short_op in MATRIX_KERNELS


def is_float_work(node: Node) -> bool:
    """Whether it computes with floating-point tensors. Casts, allocations and the storing of gradients do not."""
    return node.kind in ("op", "opaque") and node.call.name != GRADIENT_STORE and bool(_floating_operands(node))


def elements(node: Node) -> int:
    return (node.outputs[0].numel or 0) if node.outputs else 0


def main_op(nodes: list[Node], preferred: Container[Node] = ()) -> Node:
    """The node that does most of a call's work: its largest product, or else the op with the largest result."""

    def weight(node: Node) -> tuple[int, ...]:
        return (
            node.error is not None,
            node.kind != "view",
            node.call.name != GRADIENT_STORE,
            node.kind != "cast",
            is_float_work(node),
            is_product(node),
            node.flops or 0,
            node in preferred,
            0 if node.kind in ("view", "cast") else elements(node),
        )

    return max(reversed(nodes), key=weight) if len(nodes) > 1 else nodes[0]


def forward_call(recording: Recording, node: Node) -> Call | None:
    """The call that a built-in derivative belongs to. The engine takes several steps for one `linear`."""
    forward = recording.by_id.get(node.forward_id or "")
    if forward and node.call.phase == "backward" and node.call.site == forward.call.site and not node.call.group:
        return forward.call
    return None
