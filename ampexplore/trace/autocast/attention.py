"""CUDA's memory-efficient attention, on the CPU.

Where the CPU has no fused kernel, above all with dropout, it takes a path of float32 matmuls that
saves every attention weight. CUDA runs one op and saves little. That op gets a CPU kernel here, so
that its dtypes, its derivative and what it saves are torch's own in every stage.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
SDPA = aten.scaled_dot_product_attention.default
_STATISTICS_ALIGNMENT = 32


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """`scaled_dot_product_attention`, once autocast has cast its operands."""
    mask_learns = attn_mask is not None and attn_mask.requires_grad
    cpu_is_unfused = dropout_p > 0 or mask_learns or query.shape[-1:] != value.shape[-1:]
    if not (cpu_is_unfused and _cuda_is_fused(query, key, value, attn_mask, is_causal, options.get("enable_gqa"))):
        return SDPA(query, key, value, attn_mask, dropout_p, is_causal, **options)
    _register_kernels()
    if attn_mask is not None:
        if attn_mask.dtype is torch.bool:
            attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -math.inf)
        attn_mask = attn_mask.expand(*query.shape[:3], key.size(2))
    for_backward = torch.is_grad_enabled() and (mask_learns or any(t.requires_grad for t in (query, key, value)))
    return aten._scaled_dot_product_efficient_attention(
        query, key, value, attn_mask, for_backward, dropout_p, is_causal, scale=options.get("scale")
    )[0]


def _cuda_is_fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, grouped: Any) -> bool:
    """Calls that are wrong in any way go to torch, to get its errors."""
    backends = torch.backends.cuda
    if not (backends.mem_efficient_sdp_enabled() or (backends.flash_sdp_enabled() and mask is None)):
        return False
    if any(t.is_nested or t.dim() != 4 or t.dtype is not query.dtype or not t.numel() for t in (query, key, value)):
        return False
    if mask is not None and (causal or mask.dtype not in (torch.bool, query.dtype)):
        return False
    heads_fit = query.size(1) == key.size(1) or (grouped and mask is None and query.size(1) % key.size(1) == 0)
    sizes_fit = key.shape[:3] == value.shape[:3] and query.shape[::3] == key.shape[::3]
    return bool(heads_fit and sizes_fit) and query.dtype is not torch.float64


@cache
def _register_kernels() -> torch.library.Library:
    """These ops have no CPU kernel otherwise. They stay: a recorded forward may be differentiated later."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_scaled_dot_product_efficient_attention", torch._disable_dynamo(_forward), "CPU")
    library.impl("_scaled_dot_product_efficient_attention_backward", torch._disable_dynamo(_backward), "CPU")
    return library


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    for_backward: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    # The seed is a lone zero, and the generator's state lies behind it in the same memory.
    seed = torch.cat([torch.zeros(1, dtype=torch.int64), torch.get_rng_state().view(torch.int64)])[0]
    weights, totals = _softmax(query, key, bias, is_causal, scale)
    if dropout_p:
        weights *= _noise(weights, dropout_p, None)
    output = _like_cuda(weights @ _per_query_head(value, query), query)
    padded = torch.nn.functional.pad(totals, (0, -totals.size(-1) % _STATISTICS_ALIGNMENT))
    return output, padded if for_backward else padded[..., :0], seed, torch.zeros((), dtype=torch.int64)


def _backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    output: Tensor,
    totals: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout_p: float,
    wanted: list[bool],
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    weights, gradient = _softmax(query, key, bias, is_causal, scale)[0], gradient.float()
    noise = _noise(weights, dropout_p, _generator_behind(seed)) if dropout_p else 1.0
    of_weights = gradient @ _per_query_head(value, query).mT * noise
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
    scaled = of_scores * _scale(query, scale)
    return (
        _like_cuda(scaled @ _per_query_head(key, query), query),
        _like_cuda((scaled.mT @ query.float()).unflatten(1, (key.size(1), -1)).sum(2), key),
        _like_cuda(((weights * noise).mT @ gradient).unflatten(1, (key.size(1), -1)).sum(2), value),
        of_scores.to(bias.dtype) if bias is not None and wanted[3] else None,
    )


def _softmax(query: Tensor, key: Tensor, bias: Tensor | None, causal: bool, scale: float | None) -> tuple[Tensor, ...]:
    """The weights, and the logarithm of each row's total. A row that is wholly masked attends to nothing."""
    scores = (query.float() * _scale(query, scale)) @ _per_query_head(key, query).mT
    if bias is not None:
        scores += bias
    if causal:
        scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu_(1), -math.inf)
    weights = aten._safe_softmax(scores, -1)
    totals = scores.amax(-1) - weights.amax(-1).log()
    return weights, totals.nan_to_num(0.0, 0.0, 0.0)


def _noise(weights: Tensor, dropout_p: float, generator: torch.Generator | None) -> Tensor:
    """Drawn as the CPU's own path draws it, so that a float32 run drops the same weights."""
    if dropout_p == 1:
        return torch.zeros_like(weights)
    return torch.empty_like(weights).bernoulli_(1 - dropout_p, generator=generator).div_(1 - dropout_p)


def _generator_behind(seed: Tensor) -> torch.Generator:
    count = seed.untyped_storage().nbytes() // seed.itemsize - 1
    if not count:
        raise RuntimeError(
            "Imitated attention cannot redraw its dropout mask after a saved-tensor hook copied its seed."
        )
    return torch.Generator().set_state(seed.as_strided((count,), (1,), 1).clone().view(torch.uint8))


def _scale(query: Tensor, scale: float | None) -> float:
    return query.size(-1) ** -0.5 if scale is None else scale


def _per_query_head(tensor: Tensor, query: Tensor) -> Tensor:
    groups = query.size(1) // tensor.size(1)
    return tensor.float() if groups == 1 else tensor.float().repeat_interleave(groups, 1)


def _like_cuda(result: Tensor, like: Tensor) -> Tensor:
    """Rounded once, with positions before heads in memory."""
    return torch.empty_permuted(result.shape, (0, 2, 1, 3), dtype=like.dtype).copy_(result)
