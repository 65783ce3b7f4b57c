"""What to say of the place where an inf or NaN was born."""

from __future__ import annotations

import math

from ...model.dtypes import FLOAT16_MAX, largest
from ...model.graph import GRADIENT_STORE, Node, Value, is_collective, position
from ...model.op_names import CARRY_MASKS, FILLS, SHIFTS
from ..casts import label
from ..words import figure, listing
from . import errors, singular, undefined
from .facts import MATRIX_OPS, Candidate, CandidateFix, Facts, base, floats, in_float32, is_half
from .peaks import peak_of
from .rounding import was_upcast
from .scaling import edits_of_gradients

# These can be given a constant that ends up in their result.
_TAKE_CONSTANTS = FILLS | SHIFTS | {"mul"}


def is_mask(value: Value) -> bool:
    """A tensor from outside whose finite elements are all the same, as a mask's zeros are."""
    return value.role != "parameter" and value.low == value.high and value.low is not None


def constant_of(facts: Facts, node: Node) -> tuple[Node, float] | None:
    """The constant, and the node that was given it, if that is what a node's result cannot hold."""
    if node.id in facts.gradients:
        return None
    limit = largest(node.outputs[0].dtype) * 0.99
    operands = [value for value in floats(node.inputs) if (value.max_abs or 0) >= limit]

    def carries(other: Node) -> bool:
        return other.kind != "op" or base(other) in CARRY_MASKS

    for other in (node, *facts.upstream(operands, carries)):
        if base(other) in _TAKE_CONSTANTS:
            for constant in facts.scalars(other).values():
                result = other.outputs[0]
                is_as_given = other is node or math.isclose(result.max_abs or 0, abs(constant), rel_tol=0.01)
                if abs(constant) >= limit and is_as_given and not _scales_data(other, constant):
                    return other, constant
    for value in operands:
        origin = facts.recording.origin(value)
        maker = facts.maker(origin)
        from_outside = maker is None or base(maker) == "lift_fresh"
        masks = origin.low is not None and origin.low < -limit and origin.high == 0
        if from_outside and origin.low is not None and (masks or (origin.shape == () and not origin.name)):
            return None if _scales_data(node, origin.low) else (node, origin.low)
    return None


def _scales_data(node: Node, constant: float) -> bool:
    """Whether a constant multiplies data, and not a mask: zeros and ones, or counts that are made negative."""
    for value in node.inputs if base(node) == "mul" else ():
        low, high, size = value.low or 0, value.high or 0, value.max_abs or 0
        has_fractions = low % 1 or high % 1 or (value.typical or 0) % 1
        if has_fractions or low < 0 < high or 1 < size < constant:
            return True
    return False


def constant(facts: Facts, node: Node, spoiled: Node | None = None) -> Candidate:
    given, value = constant_of(facts, node) or (node, math.inf)
    dtype = node.outputs[0].dtype
    origin = f" from {facts.at(given)}" if given.call.site != node.call.site else ""
    why = f"{dtype} ends at {figure(largest(dtype))}."
    if abs(value) <= largest(dtype):
        why = f"it leaves no room in {dtype} for what is added to it."
    if spoiled and spoiled is not node:
        in_a_row = ", in a row that is all masked" if "softmax" in base(spoiled) and value < 0 else ""
        why += f" {facts.at(spoiled)} then makes NaN of it{in_a_row}."
    return Candidate(
        "constant-out-of-range",
        "error",
        f"The constant {figure(value)}{origin} becomes {'-inf' if value < 0 else 'inf'} in {facts.name(node)}: {why}",
        f"Use a constant that leaves room, such as `torch.finfo(torch.{dtype}).{'min' if value < 0 else 'max'} / 2`, "
        "and apply it once.",
        list(dict.fromkeys([given, node] if node.reason == "autocast" else [node, given])),
    )


def overflow(facts: Facts, node: Node) -> Candidate:
    result = next((value for value in node.outputs if value.nonfinite), node.outputs[0])
    peak = peak_of(facts, node)
    limit, name = largest(result.dtype), facts.name(node)
    if result.dtype.startswith("float8"):
        size = f" of up to {figure(peak)}" if peak else ""
        message = f"{name} puts values{size} in {result.dtype}, which cannot hold them."
        return Candidate("overflow", "error", message, "Scale them into the format's range first.", [node])
    if not is_half(node) or result.dtype == "bfloat16" or not undefined.is_overflow(facts, node):
        return undefined.explained(facts, node) or undefined.unexplained(facts, node)
    size = f"reaches {figure(peak)}" if peak and peak > limit else "overflows"
    lost = f"{result.nonfinite:,} of {result.numel:,} values become" if (result.numel or 1) > 1 else "it becomes"
    outcome = f"float16 ends at {figure(FLOAT16_MAX)}: {lost} inf."
    if node.id in facts.gradients:
        return _gradient_overflow(facts, node, peak, f"The gradient {size} in {name}", outcome)
    subject = f"The result of {name}"
    if node.kind == "cast":
        source = label(node.inputs[-1], facts.recording).replace("the result", "The result", 1)
        subject = f"{source}, which {'autocast' if node.reason == 'autocast' else name} casts down,"
    if errors.has_half_weights(facts, node):
        fix = f"{errors.STORE_IN_FLOAT32} Or use bfloat16, which has float32's range."
    elif base(node) in ("bmm", "baddbmm") or node.call.name == "matmul":
        fix = f"{errors.WITHOUT_AUTOCAST} If the product is scaled down afterwards, scale an operand instead."
    elif base(node) in MATRIX_OPS or node.reason == "autocast":
        fix = f"{errors.WITHOUT_AUTOCAST} Or use bfloat16, which has float32's range."
    elif node.kind == "cast":
        fix = "Keep this value in float32 until it has been scaled down, or use bfloat16, which has float32's range."
    else:
        fix = errors.widening_advice(facts, "before this op, and stay there until the value is small again")
    message = f"{subject} {size}, and {outcome}"
    if node.listed and was_upcast(facts, node):
        message += f" Its operands were converted to float32, but autocast runs {name} in float16 all the same."
    covers = {other.id for other in facts.same_call(node)}
    return Candidate("overflow", "error", message, fix, [node], covers=covers, to_try=in_float32([node]))


def add_hidden(facts: Facts, candidate: Candidate, later: list[Node]) -> None:
    peaks, first = facts.diagnosis.peaks, candidate.nodes[0]
    # What merely passes a large value on overflows for the same reason.
    alike = [node for node in later if base(node) == base(first) or base(node) in MATRIX_OPS]
    if named := [f"{node.call.module or facts.at(node)} ({figure(peaks[node.id])})" for node in alike]:
        candidate.message += f" The float32 run shows that {listing(named)} would overflow too."
    candidate.nodes += alike
    if candidate.to_try:
        candidate.to_try.nodes += tuple(node.id for node in later)


def _edit_that_hides(facts: Facts, overflow: Node) -> Node | None:
    """The first edit after an overflow that leaves no inf or NaN in a gradient which had some."""
    later = (node for node in edits_of_gradients(facts) if position(node) > position(overflow))
    return next((node for node in later if node.inputs[0].nonfinite and not node.outputs[0].nonfinite), None)


def _gradient_overflow(facts: Facts, node: Node, peak: float | None, subject: str, outcome: str) -> Candidate:
    scale = facts.scale_at(node)
    enough = 2.0 ** math.floor(math.log2(scale * FLOAT16_MAX / max(peak or 0, FLOAT16_MAX * 1.5)))
    message = f"{subject}, and {outcome}"
    step = facts.scaler_step(node)
    if step and step.skipped is False and (hiding := _edit_that_hides(facts, node)):
        message += f" Then {facts.at(hiding)} makes them finite, so the GradScaler takes the step and keeps its scale."
        fix = "Remove that edit, or make it after the scaler's `unscale_`."
        return Candidate("overflow", "error", message, fix, [hiding, node])
    if scale > 1 and enough >= 1:
        return Candidate(
            "loss-scale-overflow",
            "note",
            f"{subject} under a loss scale of {figure(scale)}, beyond float16. A GradScaler skips such a step and "
            "lowers its scale, as it does in the first steps of healthy training.",
            f"If the scale is fixed, lower it{f' to {figure(enough)} or less' if peak else ''}.",
            [node],
        )
    if facts.recording.made_up_loss:
        return Candidate(
            "overflow", "note", f"{message} The loss is made up, so yours may not do this.", "Pass loss=.", [node]
        )
    if (forward := facts.by_id.get(node.forward_id or "")) and singular.is_steep(facts, forward):
        fix = errors.widening_advice(facts, f"before the operand of {forward.call.name} is computed")
        return Candidate("overflow", "error", message, fix, [node], to_try=singular.float32_path(facts, forward))
    if _is_a_result(facts, node):
        message += " This is a derivative that the code goes on to compute with, so no loss scale acts on it."
        fix = "Compute the layers that it is taken through in float32, or scale its seed down and the result up again."
        return Candidate("overflow", "error", message, fix, [node], to_try=in_float32([forward]) if forward else None)
    return Candidate(
        "overflow",
        "error",
        message,
        "Make the gradient smaller: normalise the targets, average the loss instead of summing it, or multiply it by "
        f"{f'{figure(enough)} or less' if peak else 'a small factor'}. Or use bfloat16, which has float32's range.",
        [node],
        to_try=CandidateFix("loss_scale", scale=enough / 16),
    )


def _is_a_result(facts: Facts, gradient: Node) -> bool:
    """Whether forward reads a gradient before any is stored, as it does those of `torch.autograd.grad`."""
    reached = {gradient.id}
    for node in facts.nodes[position(gradient) + 1 :]:
        if reached.intersection(node.reads):
            if node.call.name == GRADIENT_STORE:
                return False
            if node.call.phase == "forward":
                return True
            reached.add(node.id)
    return False


def bad_input(facts: Facts, node: Node) -> Candidate:
    value = next(value for value in node.inputs if value.nonfinite)
    what = f"{value.role} {value.name}".strip() or "A tensor from before this run"
    is_watched = facts.recording.trend is not None
    hint = f" A conversion to float16 makes inf of anything above {figure(FLOAT16_MAX)}."
    return Candidate(
        "nonfinite-input",
        "error",
        f"{what[0].upper()}{what[1:]} already holds {value.nonfinite:,} inf or NaN when {facts.name(node)} reads "
        f"it.{hint if value.dtype == 'float16' else ''}",
        "Look where it was made." + " For weights, ax.watch finds the step that spoiled them." * (not is_watched),
        [node],
    )


def delivering_collective(facts: Facts, node: Node) -> Node | None:
    """The collective that a node's inf or NaN came through. Its own result may have been measured too early."""

    def only_passes_on(other: Node) -> bool:
        return other.kind == "view" or ".wait_tensor." in other.op

    if is_collective(node.op):
        return node
    values = node.inputs if only_passes_on(node) else [value for value in node.inputs if value.nonfinite]
    return next((other for other in facts.upstream(values, only_passes_on) if is_collective(other.op)), None)


def received(facts: Facts, collective: Node) -> Candidate:
    step = facts.scaler_step(collective)
    is_skipped = step and step.skipped is not False and collective.call.phase != "forward"
    return Candidate(
        "nonfinite-from-other-rank",
        "note" if is_skipped else "error",
        f"This rank gives {collective.short_op} finite values and gets inf or NaN back. Another rank has sent it, "
        "or the reduction has overflowed.",
        "Record the same step on every rank, and give all their files to `ampexplore show`.",
        [collective],
    )


def spoiled_mask(facts: Facts, mask: Node, node: Node) -> Candidate:
    source = f" from {facts.at(mask)}" if mask is not node else ""
    because, fix = "", "Select with torch.where, since inf * 0 and inf - inf are NaN."
    if "softmax" in base(node) or "attention" in base(node):
        because, fix = (
            ", because a whole row is masked",
            f"Mask with a finite number, such as `torch.finfo(torch.{node.outputs[0].dtype}).min`.",
        )
    message = f"{facts.name(node)} makes NaN of the infinity{source}{because}."
    return Candidate("nonfinite", "error", message, fix, list(dict.fromkeys([node, mask])))
