"""The coarsest format that a run computed in, which sets how far from float32 healthy results may be."""

from __future__ import annotations

from ..model.graph import WEIGHT_ROLES, Node
from ..model.recording import Recording
from .words import listing

_FLOAT8 = ("float8_e4m3", "float8_e5m2")
_BIT_OPS = frozenset("__lshift__ __rshift__ bitwise_left_shift bitwise_right_shift".split())


def judged_as(recording: Recording) -> str:
    """The key of `THRESHOLDS` for a diagnosis. A run that has no narrow tensor goes by the dtype that it was given."""
    if recording.coarsest is None:
        recording.coarsest = _narrow_format(recording.stages["eager"].nodes)
    return recording.coarsest or recording.settings.dtype


def compared_as(recording: Recording) -> str:
    """The key of `THRESHOLDS` for a comparison with another run, which must know if a side is exact.

    So a run that rounds to nothing narrower is "float32", whatever it was given, and also if it views narrow tensors.
    """
    nodes = [node for node in recording.stages["eager"].nodes if node.kind != "view"]
    if narrow := _narrow_format(nodes):
        return narrow
    if any(node.math_mode == "tf32" for node in nodes):
        return "float16"  # TF32 has as many bits.
    return "float32"


def _narrow_format(nodes: list[Node]) -> str:
    """The coarsest format below float32 that these nodes give, or ""."""
    dtypes = {value.dtype for node in nodes for value in node.outputs}
    has_float8 = any(dtype.startswith(_FLOAT8) for dtype in dtypes)
    has_scales = has_float8 or "float8_e8m0fnu" in dtypes
    if any(dtype.startswith("float4") for dtype in dtypes) or (has_scales and any(map(_packs_bytes, nodes))):
        return "float4"
    if has_float8:
        return "float8"
    return next((half for half in ("bfloat16", "float16") if half in dtypes), "")


def _packs_bytes(node: Node) -> bool:
    """Four-bit numbers are mostly packed into bytes by hand."""
    return node.short_op in _BIT_OPS and bool(node.outputs) and node.outputs[0].dtype == "uint8"


def can_undo_float8(recording: Recording) -> bool:
    """Whether its casts to float8 can be left out, as they cannot where the code reads bits or has block scales."""
    if judged_as(recording) != "float8":
        return False
    for node in recording.stages["eager"].nodes:
        dtypes = {value.dtype for value in (*node.inputs, *node.outputs)}
        reads_bits = node.op == "aten.view.dtype" and any(dtype.startswith("float8") for dtype in dtypes)
        if reads_bits or "float8_e8m0fnu" in dtypes:
            return False
    return True


def breaks_in_a_kernel(recording: Recording) -> bool:
    """Whether inf or NaN arises where the float32 run changes nothing: in a kernel, a custom op, or outside torch."""
    for node in recording.stages["eager"].nodes:
        spoilt = [value for value in node.inputs if value.nonfinite]
        if any(value.producer is None and not value.role for value in spoilt):
            return True
        is_custom_op = node.kind == "group" and not node.op.endswith((".forward", ".backward"))
        is_out_of_sight = node.kind == "opaque" or is_custom_op or node.short_op == "lift_fresh"
        if is_out_of_sight and not spoilt and any(value.nonfinite for value in node.outputs):
            return True
    return False


def limits_of_reference(recording: Recording) -> list[str]:
    """Sentences on the quantisation that the float32 run has too."""
    said = []
    if judged_as(recording) in ("float8", "float4") and not can_undo_float8(recording):
        said.append("The error of this code's block formats: it works on their bits, so the float32 run rounds alike.")
    values = (value for node in recording.stages["eager"].nodes for value in node.inputs if value.role in WEIGHT_ROLES)
    few_bits = [
        v.name for v in values if v.dtype.startswith(("float8", "float4", "int8", "uint8")) and len(v.shape) > 1
    ]
    if few_bits:
        said.append(f"What {listing(few_bits)} lost by being stored in few bits: the float32 run starts from that too.")
    return said
