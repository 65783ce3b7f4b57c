"""How the rounding of a line that the search has found does its harm, where the recorded values show that.

The search proves the line, and not the reason. A reason is given only if it is large enough to account for the error.
"""

from __future__ import annotations

from collections.abc import Iterator

from ...model.accuracy import CallSite
from ...model.dtypes import FORMATS, HALVES, bits, spacing
from ...model.finding import Culprit
from ...model.graph import Node, Value, position
from ...model.op_names import SCATTERED_SUMS, TO_WHOLE_NUMBERS
from ...model.thresholds import THRESHOLDS
from .. import verdict
from ..words import figure
from .facts import MATRIX_OPS, Facts, base, floats, is_half, makes_choice

_RUNNING_SUMS = SCATTERED_SUMS | {"index_put", "_index_put_impl"}  # The backward of indexing asks these to add.
_LEAST_SHARE = 0.05  # Of the error, which one rounding must account for. The others on its way add to it.
_CANCELS, _LARGE_EXPONENT, _FEW_NUMBERS = 8, 30, 16


def measured(facts: Facts, culprit: Culprit, first: Node, nodes: list[Node]) -> str | None:
    """A sentence on the first op, among the culprit's `nodes` and just after them, that shows such a reason."""
    before = culprit.before
    result = verdict.most_telling(before, culprit.after) if before.sound and before.worst else None
    least = _LEAST_SHARE * min(result.error, 1.0) if result else 0.0
    later = facts.downstream(first, lambda node: base(node) not in MATRIX_OPS and bool(floats(node.outputs)), most=16)
    path = sorted({*nodes[:40], *later}, key=position)
    if result and result.kind in ("gradient", "gradients"):
        path = [node for node in facts.nodes if node.forward_id in culprit.nodes and base(node) in _RUNNING_SUMS] + path
    path = [node for node in path if floats(node.inputs) and node.outputs]
    narrow = [value for node in nodes if node.math_mode == "tf32" or is_half(node) for value in floats(node.outputs)]
    rounded = max((value.max_abs or 0 for value in narrow), default=0.0)
    reasons = (reason for node in path for reason in _magnified(facts, node, least, rounded))
    coarse = (reason for node in path if node in nodes for reason in _too_coarse(facts, node))
    lost = (reason for node in path if node in nodes for reason in _out_of_range(facts, node))
    return next(lost, None) or next(reasons, None) or next(coarse, None)


def _out_of_range(facts: Facts, node: Node) -> Iterator[str]:
    result, operands = node.outputs[0], floats(node.inputs)
    if result.dtype != "float16" or any(value.nonfinite for value in operands):
        return
    if facts.evidence.specials.get(node.id) == "+inf":
        yield f"{facts.at(node)} gives inf in {result.nonfinite:,} of its float16 results."
    elif 2 * (result.flushed or 0) > (result.numel or 0):
        yield f"{facts.at(node)} makes zeros of {result.flushed:,} values that are too small for float16."


def seen(facts: Facts, node: Node) -> str:
    """What is known of an op, with no word on why it matters."""
    kernels = (other for other in facts.nodes[position(node) :] if other.kind == "opaque")
    node = next((other for other in kernels if CallSite.of(other.call) == CallSite.of(node.call)), node)
    narrow = [value for value in (*node.outputs, *node.inputs) if value.dtype in FORMATS and bits(value.dtype) <= 16]
    if not narrow:
        return f"{facts.at(node)} rounds to {'TF32' if node.math_mode == 'tf32' else 'float32'}."
    if node.kind in ("opaque", "group"):
        got, gives = _sizes(floats(node.inputs)), _sizes(floats(node.outputs))
        return f"{facts.at(node)} gets {got}, and gives {gives}. The inside of its kernel cannot be seen."
    return f"{facts.at(node)} works on {_sizes(narrow[:1])}."


def _sizes(values: list[Value]) -> str:
    largest = max(values, key=lambda value: value.max_abs or 0, default=None)
    if largest is None or largest.max_abs is None:
        return f"{largest.dtype} values" if largest else "no floating-point tensor"
    return f"{largest.dtype} values of up to {figure(largest.max_abs)}" if largest.max_abs else f"{largest.dtype} zeros"


def _magnified(facts: Facts, node: Node, least: float, rounded: float) -> Iterator[str]:
    """By an op that makes much of a small error.

    `least` is the error that it must account for, and `rounded` the largest value that the culprit has rounded.
    """
    operands, result, name = floats(node.inputs), node.outputs[0], base(node)
    roundoff, largest = THRESHOLDS[facts.format].roundoff, operands[0].max_abs or 0
    size = min(value.typical or 0 for value in operands)
    if name in ("sub", "add") and len(operands) == 2:
        left = result.typical or 0
        if left * _CANCELS < size and min(size, rounded) * roundoff >= least * left and _CANCELS * rounded > size:
            yield f"{facts.at(node)} takes the difference of values near {figure(size)}, whose leading digits cancel."
    elif makes_choice(node) and node.id in facts.evidence.ties and facts.evidence.ties[node.id].tied:
        yield f"{facts.at(node)} chooses among values that are too close to tell apart."
    elif name in ("_softmax", "_log_softmax", "exp"):
        exponent = operands[0].high or 0  # The least ones give zero, however they are rounded.
        if (exponent if name == "exp" else abs(exponent)) > max(_LARGE_EXPONENT, least / roundoff):
            yield f"{facts.at(node)} gets values of up to {figure(exponent)}, and magnifies their rounding."
    elif name in TO_WHOLE_NUMBERS and is_half(node) and spacing(largest, result.dtype) >= 1:
        yield f"{facts.at(node)} gets {_apart(largest, result.dtype)}, so it cannot tell whole numbers apart."
    elif name in _RUNNING_SUMS and is_half(node) and _loses_terms(result, operands[-1]):
        yield f"{facts.at(node)} adds its terms one by one, into {_apart(result.max_abs, result.dtype)}."


def _loses_terms(total: Value, terms: Value) -> bool:
    return bool(terms.typical) and _FEW_NUMBERS * spacing(total.max_abs or 0, total.dtype) > (terms.typical or 0)


def _too_coarse(facts: Facts, node: Node) -> Iterator[str]:
    """All the elements of a result lie on a few numbers of its format."""
    result = node.outputs[0]
    if node.kind not in ("op", "cast") or result.dtype not in HALVES or result.low is None or result.high is None:
        return
    gap = spacing(max(result.low, -result.high, 0.0) or result.max_abs or 0, result.dtype)
    if 0 < result.high - result.low < _FEW_NUMBERS * gap:
        span = f"values between {figure(result.low)} and {figure(result.high)}"
        yield f"{facts.at(node)} gives {span}, where {result.dtype} numbers are {figure(gap)} apart."


def _apart(size: float | None, dtype: str) -> str:
    return f"values of up to {figure(size or 0)}, where {dtype} numbers are {figure(spacing(size or 0, dtype))} apart"
