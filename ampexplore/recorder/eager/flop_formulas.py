"""The FLOPs of matrix products, convolutions and attention: by torch's formulas, and by ours where it has none.

A formula is called as torch calls it: with the op's arguments, and its result as `out_val`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

Formula = Callable[..., int]
_OWN: dict[str, Formula] = {}
_WRONG_IN_TORCH = ("convolution_backward",)  # It counts the weight's gradient once for each group.


def formula_for(op: str) -> Formula | None:
    """For an op such as "aten.mm.default". Torch's registry also holds the formulas that users give their own ops."""
    namespace, name, *_ = *op.split("."), ""
    if namespace == "aten" and name in _WRONG_IN_TORCH:
        return _OWN[name]
    if namespace == "aten":
        # An in-place form costs as much as the plain one.
        return _torchs(getattr(torch.ops.aten, name.removesuffix("_"), None)) or _OWN.get(name.removesuffix("_"))
    return next((formula for target, formula in flop_registry.items() if str(target) == f"{namespace}.{name}"), None)


def _torchs(packet: Any) -> Formula | None:
    return flop_registry.get(packet) if packet is not None else None


def _counts(names: str) -> Callable[[Formula], Formula]:
    def register(formula: Formula) -> Formula:
        _OWN.update(dict.fromkeys(names.split(), formula))
        return formula

    return register


@_counts("mv dot vdot")
def _with_a_vector(left: Tensor, *_: Any, **__: Any) -> int:
    return 2 * left.numel()


@_counts("addmv")
def _added_with_a_vector(bias: Tensor, left: Tensor, *_: Any, **__: Any) -> int:
    return 2 * left.numel()


@_counts("_scaled_mm_v2 _grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2")
def _product(left: Tensor, right: Tensor, *_: Any, **__: Any) -> int:
    """In a grouped product, an operand of two dimensions is cut up among the groups, so each part is used once."""
    rows, inner = left.shape[-2:]
    groups = left.shape[0] if left.dim() == right.dim() == 3 else 1
    return 2 * groups * rows * inner * right.shape[-1]


@_counts("addbmm _addmm_activation")
def _added_product(bias: Tensor, left: Tensor, right: Tensor, *_: Any, **__: Any) -> int:
    return _product(left, right)


@_counts("convolution_backward")
def _convolution_backward(gradient: Tensor, images: Tensor, weight: Tensor, *options: Any, **_: Any) -> int:
    """The gradients of the input and of the weight each cost as much as forward, with any number of groups."""
    *_sizes, is_transposed, _output_padding, _groups, wanted = options
    batch, _channels, *positions = (images if is_transposed else gradient).shape
    return 2 * batch * math.prod(positions) * weight.numel() * sum(wanted[:2])


@_counts("_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_fused_attention_overrideable")
def _attention(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> int:
    """Two products: the scores, and the mixing of the values."""
    return 2 * _scores(query, key) * (query.shape[-1] + value.shape[-1])


@_counts(
    "_scaled_dot_product_flash_attention_for_cpu_backward _scaled_dot_product_fused_attention_overrideable_backward"
)
def _attention_backward(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> int:
    """As torch counts CUDA's kernels: the scores once more, and two gradients for each of forward's products."""
    return 2 * _scores(query, key) * (3 * query.shape[-1] + 2 * value.shape[-1])


def _scores(query: Tensor, key: Tensor) -> int:
    return query.shape[:-1].numel() * key.shape[-2]


@_counts("mkldnn_rnn_layer")
def _recurrent_layer(steps: Tensor, input_weight: Tensor, hidden_weight: Tensor, *_: Any, **__: Any) -> int:
    return _recurrent(steps, [input_weight, hidden_weight])


@_counts("mkldnn_rnn_layer_backward")
def _recurrent_layer_backward(*args: Any, **_: Any) -> int:
    return 2 * _recurrent_layer(*args)


@_counts("_cudnn_rnn miopen_rnn")
def _recurrent(steps: Tensor, weights: list[Tensor], *_: Any, **__: Any) -> int:
    """Each weight matrix meets each position of each sequence once."""
    return 2 * steps.shape[:-1].numel() * sum(weight.numel() for weight in weights if weight.dim() == 2)


@_counts("_cudnn_rnn_backward miopen_rnn_backward")
def _recurrent_backward(*args: Any, **_: Any) -> int:
    return 2 * _recurrent(*args)
