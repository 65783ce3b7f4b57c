"""Division by zero, log(0), sqrt(-x) and their kin: finds the rounding that put the operand there."""

from __future__ import annotations

from collections.abc import Iterator

from ...model.dtypes import FLOAT16_TINY, HALVES, rounded, spacing
from ...model.graph import Node, Value
from ..words import figure
from .errors import widening_advice
from .facts import MATRIX_OPS, Candidate, CandidateFix, Facts, base, floats, in_float32, is_half
from .undefined import gives

_AT_ZERO = frozenset("div reciprocal rsqrt sqrt log log2 log10 pow addcdiv xlogy remainder fmod".split())
_AT_ONE = frozenset("log1p acos asin atanh acosh logit logit_backward erfinv".split())
_GUARDS = frozenset(
    "add sub rsub mul clamp clamp_min clamp_max maximum minimum hardtanh logit full full_like new_full fill".split()
)
_REDUCTIONS = frozenset(
    "sum mean prod cumprod var std linalg_vector_norm _softmax amax max index gather where cat".split()
)
_SATURATING = frozenset("sigmoid tanh _softmax exp erf".split())
_SUBTRACTING = frozenset("sub rsub neg".split())


def is_singular(facts: Facts, node: Node) -> bool:
    """Whether an op made inf or NaN at an edge of its domain, as opposed to by the size of its result."""
    name = base(node)
    if name == "pow":
        return facts.scalars(node).get("exponent", 0.5) < 1
    if node.short_op == "div_" and len(node.inputs) == 2 and is_half(node) and (low := node.inputs[1].low) is not None:
        return low <= 0
    return name in _AT_ZERO or name in _AT_ONE


def is_steep(facts: Facts, node: Node) -> bool:
    """Whether an op's derivative has a pole."""
    return bool(node.inputs) and is_singular(facts, node) and (base(node) != "div" or len(node.inputs) == 2)


def float32_path(facts: Facts, node: Node) -> CandidateFix:
    """The op in float32, with the elementwise ops that lead to it."""
    return in_float32(n for n in _path(facts, node) if n.call.phase != "backward" and base(n) not in MATRIX_OPS)


def _path(facts: Facts, node: Node) -> list[Node]:
    return [node, *facts.upstream(_operands(node), _passes_on, most=24)]


def explain(facts: Facts, node: Node) -> Candidate | None:
    """None if no half-precision value lies close behind the operand."""
    path = _path(facts, node)
    halves = [other for other in path if is_half(other) and other.kind != "view"]
    if not halves:
        return None
    event = f"{facts.at(node)} then gives {gives(facts, node)}"
    for candidate in (*_lost_constants(facts, path, event), *_coarse_operands(facts, path, halves, event)):
        candidate.nodes = list(dict.fromkeys([*candidate.nodes, node]))
        candidate.covers, candidate.to_try = {other.id for other in path}, float32_path(facts, node)
        return candidate
    return None


def unexplained(facts: Facts, node: Node) -> Candidate:
    operand = next(iter(_operands(node)), None)
    span = ""
    if operand and operand.low is not None and operand.high is not None:
        span = f", which runs from {figure(operand.low)} to {figure(operand.high)}"
    return Candidate(
        "nonfinite",
        "error",
        f"{facts.name(node)} gives {gives(facts, node)} at the edge of its domain, for a finite operand{span}.",
        "Keep the operand away from that edge, with an eps or a clamp.",
        [node],
    )


def idle_guards(facts: Facts) -> Iterator[Candidate]:
    """An eps that is zero, where this batch happens not to need it."""
    for node_id, scalars in facts.evidence.scalars.items():
        node = facts.by_id[node_id]
        eps = next((value for value in scalars.values() if 0 < value <= FLOAT16_TINY / 2), None)
        if eps and base(node) in ("add", "clamp", "clamp_min") and node.outputs and node.outputs[0].dtype == "float16":
            readers = facts.downstream(node, lambda other: other.kind != "op")
            if guarded := next((other for other in readers if base(other) in _AT_ZERO), None):
                message = (
                    f"The eps of {figure(eps)} in {node.call.name} is 0 in float16. No zero reached "
                    f"{guarded.call.name} this time."
                )
                yield Candidate("eps-lost", "note", message, _eps_fix(facts, node), [node, guarded])


def _operands(node: Node) -> list[Value]:
    numbers = floats(node.inputs)
    if base(node) in ("div", "addcdiv", "xlogy", "remainder", "fmod", "logit_backward"):
        return numbers[-len(node.outputs) :]
    return numbers


def _passes_on(node: Node) -> bool:
    return (
        node.kind != "op"
        or node.promotes
        or node.short_op.startswith("_foreach")
        or base(node) in _REDUCTIONS | _GUARDS
    )


def _constants(facts: Facts, node: Node) -> Iterator[float]:
    yield from (value for name, value in facts.scalars(node).items() if name != "alpha")
    for value in node.inputs:
        if value.shape == () and value.dtype not in HALVES and value.low and len(node.inputs) > 1:
            yield value.low


def _lost_constants(facts: Facts, path: list[Node], event: str) -> Iterator[Candidate]:
    near_one = base(path[0]) in _AT_ONE
    for node in path:
        if is_half(node) and (loss := _loss(facts, node, near_one)):
            message = f"{loss} in {node.outputs[0].dtype}, so it guards nothing: {event}."
            yield Candidate("eps-lost", "error", message, _eps_fix(facts, node), [node])
        near_one = near_one or base(node) in _SUBTRACTING


def _eps_fix(facts: Facts, node: Node) -> str:
    if node.call.phase == "optimizer":
        return "Keep the parameters in float32, and with them the optimizer's state. Autocast makes the half copies."
    if node.kind == "cast":
        return "Keep the value in float32 until after the op that the bound protects."
    return widening_advice(facts, "before this line, and stay there for the op that is guarded")


def _loss(facts: Facts, node: Node, near_one: bool) -> str | None:
    """How a half-precision op loses its eps or its bound."""
    result = node.outputs[0]
    if node.kind == "cast":
        maker = facts.maker(source := node.inputs[-1])
        if source.low is None or source.high is None or not maker or base(maker) not in _GUARDS:
            return None
        if source.high < 1 == result.high and near_one:
            return f"The bound of {_exactly(source.high)} rounds to 1 when {facts.name(node)} puts it"
        if source.low > 0 == result.low:
            return f"The floor of {figure(source.low)} rounds to 0 when {facts.name(node)} puts it"
        return None
    for constant in _constants(facts, node) if base(node) in _GUARDS else ():
        if not 0 < abs(constant) < 2:
            continue
        stored = rounded(constant, result.dtype)
        if stored == 0 and base(node) != "mul":
            return f"The eps of {figure(constant)} in {node.call.name} is 0"
        if abs(stored) == 1 != abs(constant):
            return f"The bound of {_exactly(constant)} in {node.call.name} is exactly {stored:.0f}"
        beside = 1.0 if base(node) == "logit" else result.max_abs or 0
        if near_one and base(node) in ("add", "sub", "logit") and abs(constant) <= spacing(beside, result.dtype) / 2:
            return f"The eps of {figure(constant)} in {node.call.name} is lost beside {figure(beside)}"
    return None


def _exactly(value: float) -> str:
    """As "1 - 1e-06"."""
    whole = round(value)
    return f"{whole} {'+' if value > whole else '-'} {abs(value - whole):.1g}"


def _coarse_operands(facts: Facts, path: list[Node], halves: list[Node], event: str) -> Iterator[Candidate]:
    node, check = path[0], "rounded-to-singularity"
    upcast = widening_advice(facts, "before this value is computed, not after")
    for other in halves:
        result, name = other.outputs[0], base(other)
        if other is node or result.low is None or other.call.phase == "backward":
            continue
        if name in _SATURATING and (result.low == 0 or result.max_abs == 1):
            end = "0" if result.low == 0 and not _near_one(path) else "1"
            fused = _fused_log(name, is_complement=_near_one(path))
            fix = f"Use the fused form, {fused}." if fused and "log" in base(node) else upcast
            message = f"{facts.at(other)} rounds to exactly {end} in {result.dtype}, and {event}."
            yield Candidate(check, "error", message, fix, [node, other])
        if name in ("sub", "add") and len(floats(other.inputs)) == 2 and result.low <= 0 and not _near_one(path[:1]):
            size = min(value.max_abs or 0 for value in floats(other.inputs))
            is_sum_of_positives = name == "add" and all((value.low or 0) >= 0 for value in other.inputs)
            if size and not is_sum_of_positives and -result.low <= 8 * spacing(size, result.dtype):
                message = (
                    f"{other.call.name} takes the difference of {result.dtype} values as large as {figure(size)}, "
                    f"which are {figure(spacing(size, result.dtype))} apart there, and gets {figure(result.low)}: "
                    f"{event}."
                )
                fix = (
                    "Compute the terms in float32, with autocast off for any product, or use a form that does not "
                    "cancel."
                )
                yield Candidate("cancellation", "error", message, fix, [other])
        if result.dtype == "float16" and result.low == 0 and (other.outputs[0].flushed or _underflows(other)):
            message = (
                f"{facts.at(other)} falls below {figure(FLOAT16_TINY)}, the least float16, and becomes 0: {event}."
            )
            yield Candidate("underflow", "error", message, upcast, [other])
    operand = next(iter(_operands(node)), None)
    if operand and operand.max_abs and _near_one(path[:1]) and 1 <= operand.max_abs <= 1.05:
        source = next((other for other in halves if other is not node), node)
        message = (
            f"Rounding to {source.outputs[0].dtype} in {facts.at(source)} takes a value to {operand.max_abs:.5g}: "
            f"{event}."
        )
        yield Candidate(
            check,
            "error",
            message,
            "Convert it to float32, and then clamp it to just within -1 and 1.",
            [node, source],
        )


def _fused_log(saturating: str, is_complement: bool) -> str | None:
    if saturating == "sigmoid":
        return f"`logsigmoid` of the {'negated ' if is_complement else ''}operand of the sigmoid"
    return "`log_softmax`" if saturating == "_softmax" and not is_complement else None


def _near_one(path: list[Node]) -> bool:
    return base(path[0]) in _AT_ONE or any(base(node) == "rsub" for node in path)


def _underflows(node: Node) -> bool:
    operands = floats(node.inputs)
    if base(node) in ("prod", "cumprod"):
        return all((value.low or 0) > 0 for value in operands)
    if base(node) in ("mul", "pow") and operands and all(value.typical for value in operands):
        first, last = operands[0].typical or 0, operands[-1].typical or 0
        return first * last < 16 * FLOAT16_TINY
    return False
