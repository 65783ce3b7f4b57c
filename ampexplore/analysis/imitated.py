"""Marks the ops whose kernels on the real device may differ from the CPU's."""

from __future__ import annotations

import math
from dataclasses import replace

from ..model.dtypes import HALVES
from ..model.graph import Node, SavedTensor, Stage
from ..model.op_names import FUSED_LAYERS, SCATTERED_SUMS, TF32_SETTINGS
from ..model.recording import Recording

_ATTENTION = "scaled_dot_product_attention"
_RNNS = frozenset("lstm gru rnn_tanh rnn_relu mkldnn_rnn_layer".split())
_CELLS = frozenset(["lstm_cell", "gru_cell"])
_ONLY_ON_CPU = frozenset("igamma igammac angle histc".split())


def mark(stage: Stage, recording: Recording) -> None:
    """Called once for each stage, before its casts are explained."""
    settings = recording.settings
    if stage.name != "eager":
        _copy_math_modes(stage, recording)
    if not settings.imitated:
        return
    for node in stage.nodes:
        if node.kind not in ("placeholder", "view") and (sentence := _difference(node, recording)):
            node.may_differ = sentence.format(device=settings.rules.upper())
    culprit = recording.by_id.get(stage.failure.node_id or "") if stage.failure else None
    if culprit and culprit.may_differ:
        stage.notes.append(f"The op that raised may not do so on the real device. {culprit.may_differ}")
    if settings.rules == "cuda":
        _keep_as_cuda_does(stage, recording)


def _copy_math_modes(stage: Stage, recording: Recording) -> None:
    """Only the eager stage sees the settings. A matrix op of another stage has them from its twin."""
    for node in stage.nodes:
        if node.short_op in TF32_SETTINGS and (twin := recording.by_id.get(node.eager_id or "")) and twin.math_mode:
            is_alike = node.inputs and node.inputs[0].dtype == twin.inputs[0].dtype
            node.math_mode = twin.math_mode if is_alike else None


def _difference(node: Node, recording: Recording) -> str | None:
    op, forward = node.short_op, recording.by_id.get(node.forward_id or "", node)
    whole, is_cuda = _whole_op(forward), recording.settings.rules == "cuda"
    takes_half = bool(node.inputs) and node.inputs[0].dtype in HALVES
    if node.kind == "cast" and node.reason == "autocast" and whole not in _RNNS:
        if is_cuda and whole in ("softmax", "log_softmax") and node.inputs[0].dtype == "float16":
            return "{device}'s kernel reads float16 and writes float32 itself, with no separate cast."
        return None
    if op.startswith("_scaled_dot_product") or op == _ATTENTION:
        return "{device} chooses among its own fused attention kernels. The result has the same dtype."
    if whole == _ATTENTION and is_cuda and forward.listed:
        return "No fused kernel that is enabled takes this call on an A100, so it is unfused. Other GPUs may fuse it."
    if whole == _ATTENTION:
        return "This is the CPU's way to attention. {device} usually runs one fused kernel, with none of these steps."
    if whole in _RNNS and is_cuda:
        return "cuDNN runs a whole RNN as one kernel, which autocast gives float16 even in a bfloat16 region."
    if whole in _RNNS | _CELLS:
        return "{device} has fused kernels for RNNs, which round less often."
    if op in FUSED_LAYERS:
        return "{device} has its own conditions and kernels for this fast path."
    if takes_half and any(f"{kind}_norm" in op for kind in ("batch", "layer", "group", "instance", "rms")):
        return "{device} may keep the statistics in another dtype, and may refuse weights of another dtype."
    if is_cuda and op in ("bernoulli_", "native_dropout", "dropout") and whole in ("dropout", "native_dropout"):
        return "{device} drops other elements, in one fused op that saves a bool mask."
    if takes_half and op.rstrip("_") in SCATTERED_SUMS:
        return "{device} may add in another order, which changes half-precision sums from run to run."
    if takes_half and is_cuda and op.rstrip("_") in _ONLY_ON_CPU:
        return "{device} has no half-precision kernel for this op, and would raise."
    if takes_half and "fft" in op:
        return "{device} has float16 FFTs for sizes that are powers of two, and none in bfloat16."
    if node.kind in ("group", "opaque") and not node.op.endswith((".forward", ".backward")) and _is_custom(node):
        return "This custom op may have another kernel for {device}."
    return None


def _whole_op(node: Node) -> str:
    """The listed op that a node is a part of, or else the user's call."""
    return node.listed.split(".")[1] if node.listed else node.call.name


def _is_custom(node: Node) -> bool:
    return "." in node.op and not node.op.startswith(("higher_order.", "torch.", "aten."))


def _keep_as_cuda_does(stage: Stage, recording: Recording) -> None:
    kept: list[SavedTensor] = []
    left_out = False
    for one in stage.kept:
        node = recording.by_id[one.node_id]
        whole, is_fused = _whole_op(node), node.short_op.startswith("_scaled_dot_product")
        may_be_mask = whole == "dropout" or (whole == _ATTENTION and node.listed and one.shape)
        count = math.prod(size for size in one.shape if isinstance(size, int))
        if may_be_mask and node.short_op == "mul" and count:
            kept.append(replace(one, dtype="bool", nbytes=count))
        elif whole == _ATTENTION and not (is_fused or node.listed):
            left_out = True
        elif not (is_fused and one.shape == ()):  # The imitation's random state.
            kept.append(one)
    stage.kept = kept
    if left_out:
        stage.notes.append(
            "Attention took the CPU's unfused path, which saves far more than a fused kernel. "
            "What it saved is left out of the bytes saved for backward."
        )
