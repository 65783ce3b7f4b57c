"""Gives every change of dtype its reason, as a word and as a sentence."""

from __future__ import annotations

from collections.abc import Iterable

from ..model.dtypes import bits, is_float
from ..model.graph import Node, NodeKind, Reason, Stage, Value, position
from ..model.op_names import CAST_CALLS
from ..model.recording import Recording
from .compute import ran_in
from .gradients import Gradients

LIST_TITLES = {
    "lower_precision": "lower-precision list",
    "float32": "float32 list",
    "float32_set_dtype": "float32 list",
    "float32_append_dtype": "float32 list",
    "promote": "promote-to-widest list",
    "banned": "list of banned ops",
}
_EXPLICIT_CALLS = CAST_CALLS | frozenset(
    "double long int short char byte bool cfloat cdouble copy_ setitem "
    "_to_copy convert_element_type tensor as_tensor asarray view new_tensor".split()
)
_SETS_DTYPE = ("float32_set_dtype", "float32_append_dtype")
_WRITES = ("setitem", "copy_", "copy")


def explain(stage: Stage, recording: Recording) -> None:
    """The tracers have marked the casts that only they can tell apart; this does the rest."""
    gradients = Gradients(recording, stage)
    for node in stage.nodes:
        if node.kind == "placeholder" or not node.outputs or _is_uneventful(node):
            continue
        if node.reason and not changes_dtype(node) and node.kind == "cast":
            node.reason = None
        elif node.reason is None and changes_dtype(node):
            node.reason = _reason(node)
        sentences = [_sentence(node, recording, gradients)] if node.reason else []
        for cast_id in node.reused:
            cast = recording.by_id[cast_id]
            sentences.append(
                f"Autocast reuses its cached {cast.outputs[0].dtype} cast of "
                f"{label(cast.inputs[0], recording)} ({cast_id})."
            )
        node.why = " ".join(sentences) or None


def _is_uneventful(node: Node) -> bool:
    """A quick answer for most nodes: one dtype throughout."""
    if node.reason or node.reused or len(node.outputs) > 1:
        return False
    dtype = node.outputs[0].dtype
    for value in node.inputs:  # noqa: SIM110
        if value.dtype != dtype:
            return False
    return True


def operands(node: Node) -> list[Value]:
    """The inputs that the result is computed from, leaving out indices and masks."""
    if node.kind == "cast":
        return node.inputs[-1:] if node.short_op in _WRITES else node.inputs[:1]
    numbers = [value for value in node.inputs if value.dtype != "bool"] or node.inputs
    return numbers if node.promotes else [value for value in numbers if is_float(value.dtype)] or numbers


def changes_dtype(node: Node) -> bool:
    before = {value.dtype for value in operands(node)}
    if not before or not node.outputs or node.kind == "group":
        return False
    after = {value.dtype for value in node.outputs if is_float(value.dtype)} or {node.outputs[0].dtype}
    return before != after or len(before) > 1


def label(value: Value, recording: Recording, through: tuple[NodeKind, ...] = ("view", "cast")) -> str:
    """A value as the user would point to it."""
    origin = recording.origin(value, through)
    if origin.name:
        return origin.name
    if origin.producer is None:
        return "a tensor made outside the capture"
    maker = recording.by_id[origin.producer]
    if maker.kind == "placeholder" and maker.forward_id:
        return label(recording.by_id[maker.forward_id].outputs[0], recording, through)
    call = maker.call
    return f"the result of {call.name}" + (f" at {recording.place(call.site)}" if call.site else "")


def listed_name(node: Node) -> str:
    """The op on autocast's lists that a node is a part of: "linear", "mylib.scale"."""
    parts = (node.listed or node.op).split(".")
    return parts[1] if parts[0] == "aten" else ".".join(parts[:2])


def listed_clause(node: Node, rules: str) -> str:
    """As "linear is on CUDA autocast's lower-precision list"."""
    name, title = listed_name(node), LIST_TITLES.get(node.policy or "")
    return f"{name} is on {rules.upper()} autocast's {title}" if title else f"{name} has its own autocast rule"


def is_forced(node: Node) -> bool:
    """Whether one of autocast's lists gives an op its dtype, whichever its operands have."""
    if node.kind != "op" or node.call.names_dtype:
        return False
    title = LIST_TITLES.get(node.policy or "", "")
    wanted = {"lower-precision list": node.autocast, "float32 list": "float32"}.get(title)
    return wanted is not None and wanted == ran_in(node)


def why_wide(product: Node, recording: Recording) -> str:
    """Why a matrix product ran in 32 bits or more, as a sentence that begins in lower case."""
    forward = recording.by_id.get(product.forward_id or "")
    if forward and forward.kind == "op" and ran_in(forward) == ran_in(product):
        product = forward  # A built-in derivative has the dtype of its forward op. A custom one has its own.
    rules, dtype = recording.settings.rules, ran_in(product)
    if product.autocast is None:
        return _why_without_autocast(product, recording)
    if dtype != "float32":
        return f"autocast leaves {dtype} as it is."
    if other := other_devices_region(product, recording):
        return f"autocast is on for {other} there, and its operands are on {product.device}."
    if product.autocast == "float32":
        return "the autocast region there has dtype=torch.float32."
    if product.policy == "lower_precision":
        return f"{listed_name(product)} is given {product.autocast}, but its unfused path converts that to float32."
    if product.listed:
        return f"{listed_clause(product, rules)}."
    if product.short_op.endswith("_") or product.op.endswith(".out"):
        return "autocast passes over calls that work in place or have out=."
    return f"{product.short_op} is on none of {rules.upper()} autocast's lists, so it keeps its operands' dtype."


def _why_without_autocast(product: Node, recording: Recording) -> str:
    function = product.call.group
    uses = [use for use in recording.evidence.functions if use.name == function]
    if uses and all(use.autocast and use.forward.decorator for use in uses):
        decorator = uses[0].forward.decorator
        if decorator and decorator.cast_inputs == ran_in(product) and decorator.device == recording.settings.rules:
            return f"{function} has custom_fwd(cast_inputs=torch.{decorator.cast_inputs}), which turns autocast off."
    if product.call.phase == "backward":
        place = f"{function}.backward" if function else "backward"
        return f"its operands are {ran_in(product)}, and autocast is off in {place}."
    return "autocast is off there."


def other_devices_region(node: Node, recording: Recording) -> str | None:
    """The device that autocast is on for at an eager node, if it is not on for that of the node's tensors."""
    if node.listed or not node.autocast or not node.device:
        return None
    settings, at = recording.settings, position(node)
    enabled = {}
    for region in recording.evidence.regions:
        if region.first_node <= at and (region.end_node is None or at < region.end_node):
            enabled[region.device] = region.enabled
    if settings.autocast or not any(enabled.values()):  # The capture's own region, or one that was open before it.
        enabled.setdefault(settings.rules, True)
    device = node.device.partition(":")[0]
    if enabled.get(device) or (device == settings.device and enabled.get(settings.rules)):
        return None
    return next((other for other, is_on in enabled.items() if is_on), None)


def autocast_state(node: Node) -> str:
    return f"under {node.autocast} autocast" if node.autocast else "with autocast off"


def _reason(node: Node) -> Reason:
    call = node.call
    if node.kind == "opaque":
        return "internal"
    if call.names_dtype or (call.name in _EXPLICIT_CALLS and node.kind in ("cast", "view")):
        return "explicit"
    if node.policy in _SETS_DTYPE and node.outputs[0].dtype == "float32":
        return "autocast"
    if node.promotes and node.outputs[0].dtype != "bool":
        return "promotion"
    return "internal"


def _sentence(node: Node, recording: Recording, gradients: Gradients) -> str:
    sources, result = operands(node), node.outputs[0].dtype
    before, after = _dtypes(sources), _dtypes(node.outputs)
    what = label(sources[0], recording) if sources else "its result"
    if node.reason == "autocast":
        effect = f"{what} is cast from {before} to" if node.kind == "cast" else f"it takes {before} and runs in"
        return f"{listed_clause(node, recording.settings.rules)}, so {effect} {result}."
    if node.reason == "explicit":
        if node.call.name in _WRITES:
            return f"The code writes {before} values into a {result} tensor."
        return f"The code asks for {result}: {node.call.name} converts {what} from {before}."
    if node.reason == "custom_fwd":
        return f"custom_fwd(cast_inputs=torch.{result}) casts {what} from {before} to {result}."
    if node.reason == "fsdp":
        before = _dtypes(value for value in sources if value.dtype != result)
        return f"FSDP casts {before} to {result}, as its MixedPrecisionPolicy asks. This is not autocast."
    if node.reason == "autograd":
        owner = _owner(node, recording, gradients)
        return f"Autograd casts the gradient for {owner} from {before} to {result}, the dtype of that tensor."
    if node.reason == "promotion":
        return _promotion_sentence(node, sources, recording)
    if node.kind == "cast":
        return f"{node.call.name} converts {before} to {after} as a part of its own work."
    if node.kind == "opaque":
        return f"{node.call.name} takes {before} and returns {after}; its kernel cannot be seen."
    if "norm" in node.short_op and result == ran_in(node):
        other = _dtypes(value for value in (*sources, *node.outputs) if is_float(value.dtype) and value.dtype != result)
        return f"{node.short_op} runs in {result}, the dtype of its input, and has its statistics in {other}."
    return f"{node.short_op} itself takes {before} and returns {after}."


def _owner(cast: Node, recording: Recording, gradients: Gradients) -> str:
    if owner := gradients.owner(cast, cast.outputs[0]):
        return label(owner, recording, through=("view",))
    forward = recording.by_id.get(cast.forward_id or "")
    if forward and forward.kind == "cast" and forward.inputs and forward.inputs[-1].dtype == cast.outputs[0].dtype:
        return label(forward.inputs[-1], recording, through=("view",))
    return f"a {cast.outputs[0].dtype} operand" + (f" of {forward.call.name}" if forward else "")


def _dtypes(values: Iterable[Value]) -> str:
    return " and ".join(dict.fromkeys(value.dtype for value in values))


def _promotion_sentence(node: Node, sources: list[Value], recording: Recording) -> str:
    result, name = node.outputs[0].dtype, node.short_op
    others = [value for value in sources if value.dtype != result]
    listing = _dtypes(others)
    wider = [value for value in others if is_float(value.dtype) and bits(value.dtype) > bits(result)]
    decider = next((value for value in sources if value.dtype == result), None)
    if decider is None:
        cause = "neither holds the other" if any(is_float(v.dtype) for v in others) else "it needs a wider type"
        return f"Type promotion: {name} takes {listing} and returns {result}, as {cause}."
    if wider and (name.endswith("_") or node.call.name.endswith("_")):
        return f"Type promotion: {name} works in place, so the result stays {result} beside {listing}."
    if wider and all(value.shape == () for value in wider):
        return f"Type promotion: a {listing} operand with no dimensions does not widen {result}."
    position = next(i for i, value in enumerate(node.inputs, 1) if value is decider)
    return (
        f"Type promotion: operand {position} ({label(decider, recording)}) is {result}, "
        f"so {name} promotes {listing} to {result}."
    )
