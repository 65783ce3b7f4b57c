"""How large a result would have been, had float16 not overflowed."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import product

from ...model.graph import Node
from .facts import Facts, base

# These have their greatest magnitude at an end of their operand's range.
_FORMULAS: dict[str, Callable[..., float]] = {
    "add": lambda a, b, alpha=1.0: a + alpha * b,
    "sub": lambda a, b, alpha=1.0: a - alpha * b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "pow": lambda a, b: abs(a) ** b,
    "exp": math.exp,
    "expm1": math.expm1,
    "cosh": math.cosh,
    "sinh": math.sinh,
}


def peak_of(facts: Facts, node: Node) -> float | None:
    """Its greatest magnitude: from the run that `diagnose` aims at it, or where the operands' ranges settle it."""
    if node.kind == "cast":
        return node.inputs[-1].max_abs
    return facts.evidence.peaks.get(node.id) or _from_ranges(facts, node)


def is_too_large(facts: Facts, node: Node) -> bool:
    """Whether a float16 op that has a pole went non-finite by the size of its result, away from that pole."""
    if node.id in facts.evidence.peaks or facts.evidence.zero_divisors.get(node.id) == 0:
        return True
    by_number = base(node) == "div" and node.outputs[0].dtype == "float16" and facts.scalars(node).get("other")
    return bool(by_number)


def _from_ranges(facts: Facts, node: Node) -> float | None:
    formula, numbers = _FORMULAS.get(base(node)), dict(facts.scalars(node))
    if formula is None or len(node.outputs) != 1 or node.outputs[0].dtype != "float16" or "self" in numbers:
        return None
    ends = {value: {value.low, value.high} for value in node.inputs}
    varying = [value for value, both in ends.items() if len(both) > 1]
    is_known = all(value.nonfinite == 0 and value.low is not None for value in ends)
    has_pole = base(node) in ("div", "pow") and (node.inputs[-1] in varying[:1] and len(node.inputs) > 1)
    if not is_known or len(varying) > 1 or has_pole or numbers.get("exponent", 1) < 1:
        return None
    alpha = {"alpha": numbers.pop("alpha")} if "alpha" in numbers else {}
    try:
        corners = [dict(zip(ends, corner, strict=True)) for corner in product(*ends.values())]
        peak = max(abs(formula(*(at[v] for v in node.inputs), *numbers.values(), **alpha)) for at in corners)
    except (ArithmeticError, TypeError):  # Beyond a Python float, or another overload of the op.
        return None
    return peak if math.isfinite(peak) else None
