"""Sentences that every front end shares."""

from __future__ import annotations

from collections import Counter

from ..analysis.casts import autocast_state, label, operands
from ..analysis.words import count, size
from ..model.dtypes import is_float
from ..model.graph import Node, Stage, Value, principal
from ..model.recording import Recording, Settings

MATH_MODES = {
    "tf32": "TF32 is on, so this float32 op may round its operands to 10 bits of mantissa, as many as float16 has.",
    "fp16_accumulation": "allow_fp16_accumulation is on, so this op may keep its sums in float16 instead of float32.",
}


def settings_line(recording: Recording) -> str:
    settings = recording.settings
    rules = f"{settings.rules.upper()} rules" + (" (imitated)" if settings.imitated else "")
    autocast = f"{settings.dtype} autocast" if settings.autocast else "own autocast only"
    return f"{autocast}, {rules}, {settings.mode}"


def changes_precision(node: Node) -> bool:
    """A change between floating-point formats, as opposed to one into or out of an index or a mask."""
    if not node.reason:
        return False
    before = {value.dtype for value in operands(node) if is_float(value.dtype)}
    after = {value.dtype for value in node.outputs if is_float(value.dtype)}
    return bool(before and after and len(before | after) > 1)


def nonfinite_results(stage: Stage) -> list[Node]:
    """The calls that returned inf or NaN. What a call holds only inside, as attention its mask, does not count."""
    ends = (node for _, nodes in stage.calls() for node in dict.fromkeys((principal(nodes), nodes[-1])))
    return [node for node in ends if any(value.nonfinite for value in node.outputs)]


def reasons_line(nodes: list[Node]) -> str:
    reasons = Counter(node.reason for node in nodes if changes_precision(node))
    return ", ".join(f"{number:,} {reason}" for reason, number in reasons.most_common())


def failure_headline(recording: Recording, stage: Stage) -> str:
    failure = stage.failure
    assert failure
    place = f" at {recording.place(failure.site)}" if failure.site else ""
    if stage.name != "eager":
        return f"This stage failed: {failure.kind}{place}"
    node = recording.by_id.get(failure.node_id or "")
    module = f" in {node.call.module}" if node and node.call.module else ""
    return f"{failure.kind} in {failure.phase}{place}{module}"


def operand_name(recording: Recording, node: Node, value: Value) -> str:
    """What an operand is to the op that reads it: "gradient", "saved w", "the result of tanh at model.py:9"."""
    if node.call.phase != "backward":
        return label(value, recording)
    origin = recording.origin(value)
    maker = recording.by_id.get(origin.producer or "")
    if origin.role == "gradient" or (maker and maker.call.phase == "backward" and origin.role != "saved"):
        return "gradient"
    return f"saved tensor {origin.name}".strip()


def failing_operands(recording: Recording, node: Node) -> str:
    """As "mm got float16 (gradient) and float32 (saved tensor w), with autocast off"."""
    parts = [f"{value.dtype} ({operand_name(recording, node, value)})" for value in node.inputs[:6]]
    return f"{node.short_op} got {' and '.join(parts) or 'no tensor'}, {autocast_state(node)}."


def saved_name(recording: Recording, placeholder: Node) -> str:
    forward = recording.by_id[placeholder.forward_id or ""]
    return recording.origin(forward.outputs[0]).name or forward.name


def bytes_by_dtype(sizes: Counter[str]) -> str:
    return ", ".join(f"{size(nbytes)} of {dtype}" for dtype, nbytes in sizes.most_common())


def saved_line(stage: Stage) -> str:
    saved = [node.outputs[0] for node in stage.saved()]
    totals: Counter[str] = Counter()
    for value in saved:
        totals[value.dtype] += value.nbytes or 0
    return f"{count(len(saved), 'tensor')} saved for backward: {bytes_by_dtype(totals)}" if saved else ""


def remarks(recording: Recording, stage: Stage) -> list[str]:
    """All that a reader of this stage must be told, the error first."""
    said = []
    if stage.failure:
        said.append(f"{failure_headline(recording, stage)}: {stage.failure.message}")
    said += stage.notes
    said += [f"Graph break at {recording.place(item.site)}: {item.reason}" for item in stage.breaks]
    return said + recording.notes


def rules_notes(settings: Settings) -> list[str]:
    if settings.imitated:
        return [
            f"{settings.rules.upper()}'s cast lists were imitated on the CPU. Ops outside the lists ran the "
            "CPU's kernels, which may differ from the device's, above all in attention, norms and RNNs."
        ]
    if settings.rules == "cpu":
        return ["These are the CPU's cast lists, which differ from a GPU's. rules='cuda' imitates CUDA's."]
    return []
