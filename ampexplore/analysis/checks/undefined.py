"""An op that makes inf or NaN of finite operands, where nothing shows that its result was too large."""

from __future__ import annotations

from ...model.dtypes import largest
from ...model.graph import Node, Value
from ..words import figure, listing
from .facts import Candidate, Facts, base, floats, in_float32, is_half
from .peaks import peak_of

# The beginnings of the names of ops that can be infinite for small operands, beside those in `singular`.
_WITH_POLES = ("lgamma", "digamma", "polygamma", "special_", "_ctc_loss", "_cudnn_ctc_loss", "_linalg_slogdet")


def is_overflow(facts: Facts, node: Node) -> bool:
    """Whether the size of its result has made an op non-finite. That gives inf, and never NaN by itself."""
    if (peak_of(facts, node) or 0) > largest("float16"):
        return True
    if node.id in facts.gradients and facts.scale_at(node) > 1:
        return True  # A fused kernel goes on computing with a scaled gradient that has overflowed within it.
    return facts.evidence.specials.get(node.id) != "nan" and not base(node).startswith(_WITH_POLES)


def gives(facts: Facts, node: Node) -> str:
    return {"nan": "NaN", "+inf": "inf", "-inf": "-inf"}.get(facts.evidence.specials.get(node.id, ""), "inf or NaN")


def explained(facts: Facts, node: Node) -> Candidate | None:
    """Where the recorded operands have no finite result in any dtype."""
    if not (node.inputs and (cause := _cause(facts, node))):
        return None
    message = f"{facts.name(node)} gives {gives(facts, node)} in any dtype, because {cause[0]}."
    return Candidate("nonfinite", "error", message, cause[1], [node])


def unexplained(facts: Facts, node: Node) -> Candidate:
    """Only what was measured: the op, and the ranges of its operands."""
    dtype = next((value for value in node.outputs if value.nonfinite), node.outputs[0]).dtype
    message = f"{facts.name(node)} makes {gives(facts, node)} of finite operands, in {dtype}."
    if spans := [_span(value) for value in floats(node.inputs) if value.low is not None]:
        message += f" They are {listing(spans, 6)}."
    if node.kind == "opaque":
        message += " Its kernel cannot be seen."
    fix = "Check that the function is defined for these operands, and that its result is within the dtype's range."
    may_be_precision = is_half(node) and (dtype == "float16" or node.id in facts.evidence.peaks)
    return Candidate(
        "nonfinite", "error", message, fix, [node], to_try=in_float32([node]) if may_be_precision else None
    )


def _span(value: Value) -> str:
    low, high = figure(value.low or 0), figure(value.high or 0)
    span = low if low == high else f"{low} to {high}"
    return f"{span} in {value.name}" if value.name else span


def _cause(facts: Facts, node: Node) -> tuple[str, str] | None:
    """The end of a sentence, and the advice."""
    name, operand, result = base(node), node.inputs[0], node.outputs[0]
    is_nan = gives(facts, node) == "NaN"
    if operand.numel == 0:
        return "its operand has no elements", "Skip the empty case, or divide a sum by a count of at least 1."
    if name in ("var", "std", "var_mean", "std_mean") and operand.numel and operand.numel == result.numel:
        return "it is taken over a single element", "Skip or drop such a batch, or pass `correction=0` and add an eps."
    if name.startswith("nll_loss") and name.endswith("forward") and node.outputs[-1].max_abs == 0:
        advice = "Skip a batch with no target, or sum the loss and divide by a count of at least 1."
        return "it is a mean over no target: all are ignored, or have a weight of 0", advice
    if name.endswith("ctc_loss") and not is_nan:
        advice = "Drop such samples or pass `zero_infinity=True`. Each repeated label needs one more frame."
        return "a target cannot be aligned within its input's length", advice
    if name == "pow" and is_nan and facts.scalars(node).get("exponent", 0) % 1 and (operand.low or 0) < 0:
        advice = "Clamp the base at 0, or take the power of its magnitude."
        return f"it takes a fractional power of values as low as {figure(operand.low or 0)}", advice
    if name in ("lgamma", "digamma") and operand.low == 0:
        return "its operand holds 0, which is a pole", "Keep the operand above 0."
    argument = node.inputs[-1]
    if name in ("log", "log2", "log10", "xlogy", "sqrt", "rsqrt") and (argument.high or 0) < 0:
        advice = "Check what is passed here: no eps or clamp makes sense of it."
        if node.call.name == "kl_div":
            advice = "Pass probabilities as the target, or `log_target=True` if it holds their logarithms."
        return f"all of its operand is negative, from {_span(argument)}", advice
    return None
