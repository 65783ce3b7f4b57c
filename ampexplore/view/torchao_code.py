"""A plan as source that converts its layers with torchao, and leaves the rest of the model as it is."""

from __future__ import annotations

import textwrap

from ..analysis.words import count, listing, percent
from ..model.plan import Layer, SavedPlan, flop_shares

_HEAD = """\
# This needs torch and torchao 0.18.
import dataclasses
import functools
import torch
import torch.nn.functional as F

def has_gpu(model, capability):  # Elsewhere the format is emulated, where that is possible.
    device = next(model.parameters()).device
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= capability
"""

_FLOAT8 = """\
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
config = Float8LinearConfig.from_recipe_name("{recipe}")
# Backward sums over the batch, and CUDA's kernel wants a multiple of 16 there.
config = dataclasses.replace(config, emulate=not has_gpu(model, (8, 9)), pad_inner_dim=True)
model = convert_to_float8_training(model, config=config, module_filter_fn=lambda layer, _: layer in layers)
"""

_BLOCK_LINEAR = """
def block_linear(product, layer, x):  # The block formats take bfloat16. All that is around the layer keeps its dtype.
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    with torch.autocast(device, enabled=False):
        y = product(x.reshape(-1, layer.in_features).bfloat16(), layer.weight)
    y = y.to(dtype).reshape(*x.shape[:-1], layer.out_features)
    return y if layer.bias is None else y + layer.bias.to(dtype)
"""

# torchao's conversions to the block formats pass no gradient on.
_BLOCK_PRODUCTS = """
def block_product(quantize, is_native, a, b):  # a @ b.T, padded to the sizes that CUDA's kernel wants.
    inner, outputs = -a.shape[1] % 32, b.shape[0]
    a, b = F.pad(a.bfloat16(), (0, inner)), F.pad(b.bfloat16(), (0, inner, 0, -outputs % 16))
    a, b = quantize(a.contiguous()), quantize(b.contiguous())
    if not is_native:
        a, b = a.dequantize(torch.bfloat16), b.dequantize(torch.bfloat16)
    with torch.autocast(a.device.type, enabled=False):
        return torch.mm(a, b.t())[:, :outputs].contiguous()

class BlockProducts(torch.autograd.Function):
    @staticmethod
    def forward(ctx, product, x, weight):
        ctx.product = product
        ctx.save_for_backward(x, weight)
        return product(x, weight)

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        for_weight = ctx.product(gradient.t(), x.t()) if ctx.needs_input_grad[2] else None
        return None, ctx.product(gradient, weight.t()), for_weight
"""

_TO_TRAIN = """\
{quantize}
product = functools.partial(block_product, quantize, has_gpu(model, (10, 0)))
for layer in layers:
    layer.forward = functools.partial(block_linear, functools.partial(BlockProducts.apply, product), layer)
"""
_MX_QUANTIZE = """\
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.quantization.quantize_.common import KernelPreference
def quantize(x):
    options = dict(kernel_preference=KernelPreference.AUTO, is_swizzled_scales=True)
    return MXTensor.to_mx(x, torch.{dtype}, 32, ScaleCalculationMode.RCEIL, **options)"""
_NVFP4_QUANTIZE = """\
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
def quantize(x):
    scale = per_tensor_amax_to_scale(x.abs().max().clamp(min=1e-12))
    return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale, is_swizzled_scales=True)"""

_TO_SERVE = """\
from torchao.quantization import quantize_
{config}
for layer in layers:
    layer.weight = torch.nn.Parameter(layer.weight.detach().bfloat16())  # A weight that is tied to it stays as it is.
    quantize_(layer, config)
    layer.forward = functools.partial(block_linear, F.linear, layer)
"""
_MX_CONFIG = """\
from torchao.prototype.mx_formats import MXDynamicActivationMXWeightConfig
from torchao.quantization.quantize_.common import KernelPreference
kernels = KernelPreference.AUTO if has_gpu(model, (10, 0)) else KernelPreference.EMULATED
config = MXDynamicActivationMXWeightConfig(32, torch.{dtype}, torch.{dtype}, kernels)"""
_NVFP4_CONFIG = """\
from torchao.prototype.mx_formats import NVFP4DynamicActivationNVFP4WeightConfig
# It needs a Blackwell GPU. Its Triton kernel is faster, and needs the package MSLK too.
config = NVFP4DynamicActivationNVFP4WeightConfig(use_triton_kernel=False)"""

_ONLY_PLAIN = (
    "This converts only a plain nn.Linear, in sizes that CUDA's kernels take. A subclass, a layer with hooks, and for "
    "inference one whose weight other code reads, stay as they are."
)
_KEEP_CALLED = """
# Torch's encoder layers would give the weights to one fused kernel, and not call the converted layers.
for block in model.modules():
    if isinstance(block, torch.nn.TransformerEncoderLayer):
        block.activation_relu_or_gelu = 0
    if isinstance(block, torch.nn.TransformerEncoder):
        block.use_nested_tensor = False
"""
_RECIPES = {"fp8": "tensorwise", "fp8-rowwise": "rowwise"}
_MX_ELEMENTS = {"mxfp8": "float8_e4m3fn", "mxfp4": "float4_e2m1fn_x2"}


def source(plan: SavedPlan, is_training: bool) -> str:
    """Source that converts a module named `model`, and names the layers that it leaves out."""
    parts = []
    converted = set()
    left_out = list(_left_out(plan, is_training))
    for format in (*_RECIPES, *_MX_ELEMENTS, "nvfp4"):
        chosen = [layer.module for layer in plan.layers if plan.formats.get(layer.module) == format]
        paths = [path for path in chosen if path not in left_out]
        if paths:
            converted.add(format)
            parts.append(f"\n# In {format}.\n{_layers(paths)}{_conversion(format, is_training)}")
    if any(layer.is_in_encoder for layer in plan.layers if plan.formats.get(layer.module) in converted):
        parts.append(_KEEP_CALLED)
    if converted - _RECIPES.keys():
        parts.insert(0, _BLOCK_LINEAR + (_BLOCK_PRODUCTS if is_training else ""))
    if left_out:
        why = f"{_ONLY_PLAIN} Left out: {listing(left_out, len(left_out))!r}."
        parts.insert(0, "\n" + textwrap.fill(why, 110, initial_indent="# ", subsequent_indent="# ") + "\n")
    return _HEAD + "".join(parts) if parts else "# Nothing to convert.\n"


def about_left_out(plan: SavedPlan, is_training: bool) -> str:
    """Say which of the cheap layers the source does not convert. It is empty if there is none."""
    left_out = _left_out(plan, is_training)
    if not left_out:
        return ""
    names = listing([module or "the top module" for module in left_out])
    share = percent(sum(flop_shares(plan.layers, left_out).values()))
    return (
        f"`code` leaves out {count(len(left_out), 'layer')} that this counts as cheap, with {share} of the FLOPs: "
        f"{names}. It converts only a plain nn.Linear in sizes that CUDA's kernels take, and a comment in it says more."
    )


def _left_out(plan: SavedPlan, is_training: bool) -> dict[str, str]:
    """The part of the plan's `formats` that cannot be converted."""
    found = {}
    for layer in plan.layers:
        format = plan.formats.get(layer.module)
        if format and not _can_convert(layer, format, is_training):
            found[layer.module] = format
    return found


def _layers(paths: list[str]) -> str:
    """`get_submodule` raises for another model, where a filter of paths would convert nothing in silence."""
    listed = textwrap.fill(", ".join(map(repr, paths)), 110, break_long_words=False, break_on_hyphens=False)
    return f"layers = [model.get_submodule(path) for path in [\n{textwrap.indent(listed, '    ')}\n]]\n"


def _conversion(format: str, is_training: bool) -> str:
    if format in _RECIPES:
        return _FLOAT8.format(recipe=_RECIPES[format])
    element = _MX_ELEMENTS.get(format)
    if is_training:
        return _TO_TRAIN.format(quantize=_MX_QUANTIZE.format(dtype=element) if element else _NVFP4_QUANTIZE)
    return _TO_SERVE.format(config=_MX_CONFIG.format(dtype=element) if element else _NVFP4_CONFIG)


def _can_convert(layer: Layer, format: str, is_training: bool) -> bool:
    """CUDA's `_scaled_mm` wants both sizes of its second operand in multiples of 16, counted in bytes."""
    outputs, inputs = layer.shape
    if not layer.is_linear:
        return False
    if format in _RECIPES:
        return inputs % 16 == 0 and outputs % 16 == 0
    is_padded = is_training
    return is_padded or (inputs % 32 == 0 and outputs % 16 == 0 and not layer.lends_weight)
