"""A plan as source that converts the model with torchao."""

from __future__ import annotations

import textwrap

from ..analysis.words import listing
from ..model.plan import Layer, SavedPlan

_HEAD = """\
import dataclasses
import torch

def has_gpu(model, capability):  # Elsewhere torchao emulates the format, if it can.
    device = next(model.parameters()).device
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= capability
"""
_FLOAT8 = """
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
config = Float8LinearConfig.from_recipe_name("{recipe}")
config = dataclasses.replace(config, emulate=not has_gpu(model, (8, 9)))
model = convert_to_float8_training(model, config=config, module_filter_fn=lambda _, path: path in layers)
"""
_BLOCKS = """
from torchao.prototype.mx_formats import {config}
from torchao.quantization import quantize_
{setup}
model.to(torch.bfloat16)  # These conversions take only bfloat16, so give the model inputs in it too.
quantize_(model, config, filter_fn=lambda _, path: path in layers)
"""
_MX = """\
from torchao.quantization.quantize_.common import KernelPreference
kernels = KernelPreference.AUTO if has_gpu(model, (10, 0)) else KernelPreference.EMULATED
config = MXDynamicActivationMXWeightConfig(32, torch.{dtype}, torch.{dtype}, kernels)"""
_NVFP4 = "config = NVFP4DynamicActivationNVFP4WeightConfig()  # Its kernels need a Blackwell GPU."
_CONVERSIONS = {
    "fp8": _FLOAT8.format(recipe="tensorwise"),
    "fp8-rowwise": _FLOAT8.format(recipe="rowwise"),
    "mxfp8": _BLOCKS.format(config="MXDynamicActivationMXWeightConfig", setup=_MX.format(dtype="float8_e4m3fn")),
    "mxfp4": _BLOCKS.format(config="MXDynamicActivationMXWeightConfig", setup=_MX.format(dtype="float4_e2m1fn_x2")),
    "nvfp4": _BLOCKS.format(config="NVFP4DynamicActivationNVFP4WeightConfig", setup=_NVFP4),
}


def source(plan: SavedPlan, is_training: bool) -> str:
    """The block formats come first, since they change the model's dtype."""
    parts, left_out = [], []
    for name in reversed(_CONVERSIONS):
        chosen = [layer for layer in plan.layers if plan.formats.get(layer.module) == name]
        left_out += [layer.module for layer in chosen if not _can_convert(layer, name)]
        if paths := [layer.module for layer in chosen if _can_convert(layer, name)]:
            listed = textwrap.fill(", ".join(map(repr, paths)), 110, break_long_words=False, break_on_hyphens=False)
            only_inference = " This conversion is for inference: these weights will not train."
            remark = only_inference * (is_training and not name.startswith("fp8"))
            parts.append(
                f"\n# In {name}.{remark}\nlayers = {{\n{textwrap.indent(listed, '    ')}\n}}{_CONVERSIONS[name]}"
            )
    if left_out:
        why = f"torchao converts only nn.Linear, in sizes that its blocks divide. Left out: {listing(left_out)!r}."
        parts.insert(0, "\n" + textwrap.fill(why, 110, initial_indent="# ", subsequent_indent="# ") + "\n")
    return _HEAD + "".join(parts) if parts else "# Nothing to convert.\n"


def _can_convert(layer: Layer, format: str) -> bool:
    """Its float8 conversion takes any size, although a GPU's kernels then want multiples of 16."""
    outputs, inputs = layer.shape
    fits = {"mxfp8": inputs % 32 == 0, "mxfp4": inputs % 32 == 0, "nvfp4": inputs % 16 == outputs % 16 == 0}
    return layer.is_linear and fits.get(format, True)
