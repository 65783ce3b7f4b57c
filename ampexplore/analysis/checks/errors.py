"""The exception that ended the run, and whether precision is to blame for it."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ...errors import says_out_of_memory
from ...model.dtypes import HALVES, largest
from ...model.graph import Failure, Node
from ...model.op_names import ASSERTING
from ..casts import listed_name
from ..words import figure, listing
from .dtype_sources import dtype_source, operands
from .facts import MATRIX_OPS, Candidate, Facts, base, floats, in_float32, in_place

CHECKS = tuple(
    """
    dtype-mismatch in-place-or-out half-outside-autocast float64-operand banned-op no-half-kernel
    precision-exception unrelated-exception observed-only missing-import device-side-assert anomaly-mode-with-scaler
    """.split()
)

STORE_IN_FLOAT32 = "Store this layer's weights in float32, and run it on a float32 input, with autocast off."
WITHOUT_AUTOCAST = "Run it on float32 operands, within a `torch.autocast` region that has `enabled=False`."

_INDEXING = ("embedding", "index", "gather", "scatter", "take", "put", "nll_loss")
# Torch tells why it has raised only in its message, so these patterns read that.
_FORMATS = r"\bHalf|BFloat16|\bFloat|\bDouble|float(16|32|64)|\b(fp|bf)(16|32)\b|\b(half|low)[ -]precision"
_OF_DTYPES = re.compile(rf"dtype|scalar ?type|same type|input type|parameter type|data ?type|{_FORMATS}", re.I)
_OF_INTEGERS = re.compile(r"\b(long|int|int32|int64|integer|integral|bool|boolean|byte)(tensor)?\b", re.I)
_TENSOR_WITH_SHAPE = re.compile(r"\[[\w.]+ \[[\d, ]*\]\]")
_CONSTANT_OVERFLOWS = re.compile(r"cannot be converted to type .*(Half|BFloat16).* without overflow")
_NO_KERNEL = re.compile(r"not implemented|unsupported|not support|primitive descriptor|unable to find an engine", re.I)


def import_hint(message: str) -> str | None:
    """The import that a NameError's message calls for, if the name is one of mixed precision's."""
    if re.search(r"name 'custom_[fb]wd' is not defined", message):
        return (
            "from torch.amp import custom_bwd, custom_fwd\n"
            '# Both need a device: @custom_fwd(device_type="cuda"), @custom_bwd(device_type="cuda")'
        )
    return None


def is_of_dtypes(failure: Failure) -> bool:
    return bool(_OF_DTYPES.search(failure.message) or _NO_KERNEL.search(failure.message))


def names_a_dtype(failure: Failure) -> bool:
    message = _TENSOR_WITH_SHAPE.sub("", failure.message)  # That only says which tensor is meant.
    return bool(re.search(_FORMATS, message, re.I)) and not _OF_INTEGERS.search(message)


def is_at_same_place(one: Failure, other: Failure) -> bool:
    return is_same_failure(one, other) or (one.kind, one.site, one.phase) == (other.kind, other.site, other.phase)


def is_same_failure(one: Failure, other: Failure) -> bool:
    """The messages may quote values, which differ between precisions. One about dtypes must be the very same."""
    if (one.kind, one.phase == "backward") != (other.kind, other.phase == "backward"):
        return False
    if names_a_dtype(one) or names_a_dtype(other):
        return one.message == other.message
    return one.site == other.site or one.message == other.message


def is_out_of_memory(failure: Failure | None) -> bool:
    return failure is not None and says_out_of_memory(failure.kind, failure.message)


def quoted(failure: Failure) -> str:
    first = next((line.strip() for line in failure.message.splitlines() if line.strip()), "")
    return f"{failure.kind}: {first if len(first) < 200 else first[:197] + '...'}".rstrip(": .")


def check(facts: Facts) -> Iterator[Candidate]:
    failure, node = facts.failure, facts.failed
    if failure is None:
        return
    if is_device_assert(facts):
        yield _device_assert(facts, failure)
        return
    candidate = (node and _refused(facts, failure, node)) or _unexplained(facts, failure, node)
    candidate.site, candidate.phase = failure.site, failure.phase
    yield candidate


def is_device_assert(facts: Facts) -> bool:
    return facts.evidence.device_lost or bool(facts.failure and "device-side assert" in facts.failure.message)


def asserting(facts: Facts) -> list[Node]:
    """After a device-side assert, the ops whose kernels check their operands. The error may have come ops later."""
    return [node for node in facts.nodes if base(node) in ASSERTING] if is_device_assert(facts) else []


def _device_assert(facts: Facts, failure: Failure) -> Candidate:
    """The device does not say which kernel it was, but the ranges that reached the host may."""
    suspects = asserting(facts)
    fix = 'Restart the process. On CPU tensors with rules="cuda", the same check raises at its own line.'
    for node in suspects:
        if fault := _bad_operand(facts, node):
            message = f"{facts.name(node)} got {fault}, and the device stopped. {quoted(failure)}."
            return Candidate("device-side-assert", "error", message, fix, [node])
    # An op whose result has reached the host had passed its checks.
    open_ones = [node for node in suspects if all(value.nonfinite is None for value in node.outputs)] or suspects
    message = f"{quoted(failure)}. A device reports a failed kernel late, and does not say which it was."
    if suspects:
        message += f" It may have been that of {listing([facts.at(node) for node in reversed(open_ones)])}."
    nodes = open_ones[::-1] or list(filter(None, [facts.failed]))
    return Candidate("device-side-assert", "error", message, fix, nodes, None if nodes else failure.site)


def _bad_operand(facts: Facts, node: Node) -> str | None:
    """The operand that a kernel must have refused, in words, if the recorded ranges show one."""
    if base(node) in ("multinomial", "binary_cross_entropy"):
        return "inf or NaN" if any(value.nonfinite for value in node.inputs) else None
    if not base(node).startswith(_INDEXING) or not node.inputs:
        return None
    indices = next((value for value in node.inputs[1:] if value.dtype in ("int64", "int32")), None)
    if indices and indices.high is not None and indices.high >= _indexed_size(node):
        return f"the index {indices.high:,.0f} for a tensor of shape {node.inputs[0].shape}"
    return None


def _indexed_size(node: Node) -> int:
    """The size of the dimension that an op indexes. Where that is not known, the largest, so as to be certain."""
    sizes = [size for size in node.inputs[0].shape if isinstance(size, int)]
    if base(node) == "embedding":
        sizes = sizes[:1]
    elif base(node) == "nll_loss_forward":
        sizes = sizes[-1:]
    return max(sizes, default=1)


def is_ban(message: str | None) -> bool:
    return "unsafe to autocast" in (message or "")


def _refused(facts: Facts, failure: Failure, node: Node) -> Candidate | None:
    """The candidate for an op that has refused its operands because of their dtypes. None if it had another reason."""
    nodes = [node, *filter(None, map(facts.maker, floats(node.inputs)))]
    if is_ban(failure.message):
        return _banned(facts, node, nodes)
    if _CONSTANT_OVERFLOWS.search(failure.message):
        return _constant_out_of_range(facts, failure, node, nodes)

    lacks_kernel = bool(_NO_KERNEL.search(failure.message))
    if _OF_INTEGERS.search(failure.message) and not lacks_kernel:
        return None
    dtypes = list(dict.fromkeys(value.dtype for value in floats(node.inputs)))
    is_mixed = len(dtypes) > 1 and node.kind not in ("group", "opaque")
    objects_to_the_mix = _OF_DTYPES.search(failure.message) and ("float64" in dtypes or not lacks_kernel)
    if is_mixed and objects_to_the_mix:
        check, message, fix = _mismatch(facts, node, dtypes)
        return Candidate(check, "error", message, fix, nodes)

    half = next((dtype for dtype in dtypes if dtype in HALVES), None)
    float32 = facts.diagnosis.float32
    fails_in_float32_too = float32 is not None and float32.failure == failure
    if half and is_of_dtypes(failure) and not fails_in_float32_too:
        return _no_kernel(facts, failure, node, half, nodes)
    return None


def _banned(facts: Facts, node: Node, nodes: list[Node]) -> Candidate:
    return Candidate(
        "banned-op",
        "error",
        f"{facts.settings.rules.upper()} autocast refuses {node.call.name}: its gradient does not fit in half "
        "precision where a probability is near 0 or 1.",
        "If the probabilities come from a sigmoid, drop it, and use `binary_cross_entropy_with_logits`. If not, "
        "compute the loss in float32, with autocast off.",
        nodes,
    )


def _constant_out_of_range(facts: Facts, failure: Failure, node: Node, nodes: list[Node]) -> Candidate:
    dtype = "bfloat16" if "BFloat16" in failure.message else "float16"
    constant = facts.scalars(node).get("value")
    given = figure(constant) if constant else "a constant"
    message = f"{node.call.name} was given {given}, which {dtype} cannot hold: "
    message += f"its range ends at {figure(largest(dtype))}."
    if any(value.dtype in HALVES for value in node.inputs):
        message += f" The tensor is {operands(facts, node)}."
    end = "max" if constant and constant > 0 else "min"
    fix = f"Take the constant from the tensor's own format, as `torch.finfo(torch.{dtype}).{end}` does."
    return Candidate("constant-out-of-range", "error", message, fix, nodes)


def _mismatch(facts: Facts, node: Node, dtypes: list[str]) -> tuple[str, str, str]:
    """The check, the message and the fix."""
    name, got = facts.name(node), operands(facts, node)
    if "float64" in dtypes:
        message = f"{name} got {got}. Autocast never casts float64, which is NumPy's default."
        return "float64-operand", message, "Convert the float64 operand to float32 where it is made."
    if set(HALVES) <= set(dtypes):
        return (
            "dtype-mismatch",
            f"{name} got {got}, and cannot mix the two half-precision formats.",
            "Use one format throughout: give autocast the dtype that the weights and inputs are stored in, or "
            "convert one operand to the dtype of the other.",
        )
    if is_torchs_derivative(node):
        return "dtype-mismatch", *_in_a_derivative(facts, node, dtypes)
    if node.autocast is None and node.call.phase != "backward":
        message = f"{name} runs with autocast off and got {got}."
        if has_region := facts.uses_autocast and any(other.listed for other in facts.nodes):
            message += " Leaving a region, or turning it off, converts nothing."
        return "half-outside-autocast", message, _one_dtype(facts, node, has_region)
    has_out = node.op.endswith("out") or "out=" in facts.recording.code(node.call.site).replace(" ", "")
    if node.autocast and (has_out or (in_place(node) and base(node) in MATRIX_OPS)):
        return (
            "in-place-or-out",
            f"{name} got {got}. Autocast skips {'calls with out=' if has_out else 'in-place ops'}.",
            f"Call the plain form of {base(node)}, which autocast covers, and assign its result.",
        )
    why = "Backward runs with autocast off"
    if node.listed:
        why = f"Autocast does not cast all the operands of {listed_name(node)}"
    elif node.autocast:
        why = f"Autocast does not cover {base(node)}, and it does not promote"
    fix = "Convert one operand to the other's dtype."
    if in_place(node) or base(node).startswith(("index_", "scatter", "masked_scatter", "put")):
        fix = f"Convert the source to the destination's dtype, {node.inputs[0].dtype}."
    return "dtype-mismatch", f"{name} got {got}. {why}.", fix


def is_torchs_derivative(node: Node) -> bool:
    return node.call.phase == "backward" and not node.call.group and "Backward" in node.call.name


def _in_a_derivative(facts: Facts, node: Node, dtypes: list[str]) -> tuple[str, str]:
    """The message and the fix. The user has no say in these operands, but for those of the forward call."""
    message = f"{facts.name(node)} got {listing(dtypes)}, and refuses that."
    forward = facts.by_id.get(node.forward_id or "")
    if forward is None or len({value.dtype for value in floats(forward.inputs)}) < 2:
        return message, ""
    return f"{message} Its forward had taken {operands(facts, forward)}.", "Give this call operands of one dtype."


def _one_dtype(facts: Facts, node: Node, has_region: bool) -> str:
    """A weight decides the dtype of a call that runs with autocast off."""
    origins = [facts.recording.origin(value) for value in floats(node.inputs)]
    weight = next((value for value in origins if value.role == "parameter"), None)
    if weight:
        fix = f"Convert the other operand to {weight.dtype}, which {weight.name or 'the weight'} is stored in"
    else:
        fix = "Convert one operand to the other's dtype"
    return f"{fix}, or move this call into the region." if has_region else f"{fix}."


def _no_kernel(facts: Facts, failure: Failure, node: Node, half: str, nodes: list[Node]) -> Candidate:
    source = dtype_source(facts, next(value for value in node.inputs if value.dtype == half))
    name, settings = facts.name(node), facts.settings
    caveat = f" This is the CPU's kernel: {settings.rules.upper()}'s may accept it." if settings.imitated else ""
    if node.call.name in ("numpy", "array"):
        fix, caveat = "NumPy has no bfloat16, so call `.float()` on the tensor first.", ""
    elif has_half_weights(facts, node):
        fix = STORE_IN_FLOAT32
    else:
        fix = WITHOUT_AUTOCAST if node.listed else "Convert its operand to float32 first."
    return Candidate(
        "no-half-kernel",
        "error",
        f"{name} does not take {half}, and its operand is {half} ({source}). {quoted(failure)}.{caveat}",
        fix,
        nodes,
        to_try=in_float32([node]),
    )


def has_half_weights(facts: Facts, node: Node) -> bool:
    """Whether a node's call is that of a layer which refuses a float32 input."""
    return any(_needs_half(facts, other) for other in facts.same_call(node))


def _needs_half(facts: Facts, node: Node) -> bool:
    if node.kind != "op" or node.promotes:
        return False
    return any(
        value.role == "parameter" and value.dtype in HALVES for value in map(facts.recording.origin, node.inputs)
    )


def widening_advice(facts: Facts, when: str) -> str:
    """Without autocast, nothing converts a float32 value back for the layers that follow."""
    advice = f"Convert to float32 {when}."
    if any(node.autocast is None and node.call.phase == "forward" and _needs_half(facts, node) for node in facts.nodes):
        advice += " Convert back before the next layer with half-precision weights."
    return advice


def rules_hint(facts: Facts, device: str) -> str:
    hint = f' If the code is meant for {device}, capture it with rules="{device}".'
    return hint if facts.settings.rules == "cpu" else ""


def is_of_anomaly_mode(failure: Failure | None) -> bool:
    return failure is not None and bool(re.search(r"Function '.*' returned nan values in its", failure.message))


def _anomaly(facts: Facts, failure: Failure, nodes: list[Node]) -> Candidate:
    """The NaN itself has its own finding, unless it comes of a scaler's trial of a scale."""
    message = f"Anomaly detection stops the run at a NaN in backward. {quoted(failure)}."
    first = next(
        (node for node in facts.nodes if facts.evidence.specials.get(node.id) and node.id in facts.gradients), None
    )
    is_scaled = any(event.kind == "scale" for event in facts.evidence.events)
    if not (first and is_scaled and first.outputs[0].dtype == "float16"):
        return Candidate("precision-exception", "error", message, "", nodes)
    message += (
        f" The scaled gradient first leaves float16's range in {facts.at(first)}. A GradScaler finds its scale by such "
        "overflows, and skips the step."
    )
    fix = "Turn anomaly detection off, or give it `check_nan=False`."
    return Candidate("anomaly-mode-with-scaler", "error", message, fix, [*nodes, first])


def _unexplained(facts: Facts, failure: Failure, node: Node | None) -> Candidate:
    """The candidate for an exception that no op's dtypes explain. The runs of a diagnosis may still tell its kind."""
    nodes = [node] if node else []
    if hint := import_hint(failure.message):
        return Candidate("missing-import", "error", f"{quoted(failure)}.", f"Import it:\n{hint}", nodes)
    if is_out_of_memory(failure):
        message = f"{quoted(failure)}. Memory ran out here, so the rest of the step was not seen."
        fix = "Free some memory, or capture a smaller batch."
        return Candidate("unrelated-exception", "error", message, fix, nodes)
    if is_of_anomaly_mode(failure):
        return _anomaly(facts, failure, nodes)

    mixed, float32 = facts.diagnosis.mixed, facts.diagnosis.float32
    passes_unobserved = mixed is not None and mixed.failure is None
    passes_in_float32 = float32 is not None and float32.failure is None
    if passes_unobserved and not names_a_dtype(failure):
        message = (
            f"{quoted(failure)}. Run again unobserved, the code passes: it depends on a torch mode, or on its own "
            "state."
        )
        fix = "The capture ends here. Capture the parts around this line."
        return Candidate("observed-only", "warning", message, fix, nodes)
    if passes_in_float32 or names_a_dtype(failure):
        return _of_precision(facts, failure, node, passes_in_float32)
    return Candidate(
        "unrelated-exception", "error", f"{quoted(failure)}. {_what_float32_shows(facts, failure)}", "", nodes
    )


def _of_precision(facts: Facts, failure: Failure, node: Node | None, passes_in_float32: bool) -> Candidate:
    """Tells of the operands of the op that raised, or else of the last result before the exception."""
    evidence = "In float32 the code runs through." if passes_in_float32 else "The code refuses a dtype."
    message = f"{quoted(failure)}. {evidence}"
    computed = (other for other in reversed(facts.nodes) if floats(other.outputs) and other.kind != "view")
    if node and floats(node.inputs):
        message += f" {node.call.name} got {operands(facts, node)}."
    elif last := next(computed, None):
        node, result = last, floats(last.outputs)[0]
        message += f" The last result before it was {result.dtype} ({dtype_source(facts, result)})."
    fix = "Give this code the dtype that it asks for." if names_a_dtype(failure) else ""
    return Candidate("precision-exception", "error", message, fix, [node] if node else [])


def _what_float32_shows(facts: Facts, failure: Failure) -> str:
    """A sentence on whether the float32 run rules precision out."""
    diagnosis = facts.diagnosis
    in_float32 = diagnosis.float32.failure if diagnosis.float32 else None
    if in_float32 is None:
        return "Nothing points to precision as its cause."
    in_rerun = diagnosis.mixed.failure if diagnosis.mixed else None
    if not is_same_failure(in_float32, in_rerun or failure):
        return f"The float32 run stops with another error, {quoted(in_float32)}, so precision is not ruled out."
    if diagnosis.has_partial_reference:
        return "The float32 run fails too, but a part of it stayed in half precision, so precision is not ruled out."
    return "The code fails in float32 too: this has nothing to do with precision."
