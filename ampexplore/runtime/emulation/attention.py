"""CUDA's choice among its attention kernels, and its memory-efficient one, on the CPU.

Where the CPU has no fused kernel, above all with dropout, it takes a path of float32 matmuls that
saves every attention weight. CUDA runs one op and saves little. That op gets a CPU kernel here, so
that its dtypes, its derivative and what it saves are torch's own in every stage.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..internals.compat import HALF_DTYPES
from ..internals.compiler import uncompiled
from ..internals.dispatcher import wrapped_composite
from . import emulated_devices

aten = torch.ops.aten
SDPA = aten.scaled_dot_product_attention.default
_STATISTICS_ALIGNMENT = 32
_CPU_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
_keeps_dropout: list[bool] = []  # One for each `intercepted` block that is open.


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
    is_wellformed = _is_wellformed(query, key, value, attn_mask, is_causal, options.get("enable_gqa"))
    if not is_wellformed or not _cuda_is_fused(query, key, value, attn_mask, is_causal):
        if not (torch.backends.cuda.math_sdp_enabled() or query.is_nested):
            raise RuntimeError(
                "No available kernel. sdpa_kernel() allows only fused kernels here, and on CUDA none of them takes "
                "these dtypes, shapes and mask. Allow SDPBackend.MATH too."
            )
        with sdpa_kernel([SDPBackend.MATH] if is_wellformed else _CPU_BACKENDS):
            return SDPA(query, key, value, attn_mask, dropout_p, is_causal, **options)
    mask_learns = attn_mask is not None and attn_mask.requires_grad
    if not (dropout_p > 0 or mask_learns or query.size(-1) != value.size(-1)):
        with sdpa_kernel(_CPU_BACKENDS):
            return SDPA(query, key, value, attn_mask, dropout_p, is_causal, **options)
    _register_kernels()
    if attn_mask is not None:
        if attn_mask.dtype is torch.bool:
            attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -math.inf)
        attn_mask = attn_mask.expand(*query.shape[:3], key.size(2))
    for_backward = torch.is_grad_enabled() and (mask_learns or any(t.requires_grad for t in (query, key, value)))
    dropout_p = dropout_p if all(_keeps_dropout) else 0.0
    return aten._scaled_dot_product_efficient_attention(
        query, key, value, attn_mask, for_backward, dropout_p, is_causal, scale=options.get("scale")
    )[0]


def _is_wellformed(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, grouped: Any) -> bool:
    """Other calls go to torch, to get its errors or its broadcasting."""
    if any(t.is_nested or t.dim() != 4 or t.dtype is not query.dtype or not t.numel() for t in (query, key, value)):
        return False
    if mask is not None and (causal or mask.dtype not in (torch.bool, query.dtype)):
        return False
    heads_fit = query.size(1) == key.size(1) or (grouped and query.size(1) % key.size(1) == 0)
    return bool(heads_fit and key.shape[:3] == value.shape[:3] and query.shape[::3] == key.shape[::3])


def _cuda_is_fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool) -> bool:
    """Whether an enabled kernel takes the call, by the conditions of torch's `sdp_utils.cpp` for an A100."""
    backends, is_half, sizes = torch.backends.cuda, query.dtype in HALF_DTYPES, (query.size(-1), value.size(-1))
    if not (is_half or query.dtype is torch.float32):
        return False
    if any(t.stride(-1) != 1 and t.size(-1) != 1 for t in (query, key, value)):
        return False
    is_aligned = all(size * query.itemsize % 16 == 0 for size in sizes)
    if backends.mem_efficient_sdp_enabled() and is_aligned and query.size(1) == key.size(1):
        return True
    if not is_half:
        return False
    suits_flash = mask is None and sizes[0] == sizes[1] <= 256 and not (causal and query.size(2) != key.size(2))
    if backends.flash_sdp_enabled() and suits_flash:
        return True
    suits_cudnn = is_aligned and max(sizes) <= 128 and not (mask is not None and mask.requires_grad)
    return bool(backends.cudnn_sdp_enabled() and suits_cudnn and not backends.math_sdp_enabled())  # It comes last.


@contextmanager
def intercepted(keeps_dropout: bool = True) -> Iterator[None]:
    """Also meet the calls that are outside autocast. Under imitation, these too may name a kernel of CUDA's."""
    with ExitStack() as stack:
        if not _keeps_dropout:
            stack.enter_context(wrapped_composite(SDPA, _intercept))
        _keeps_dropout.append(keeps_dropout)
        stack.callback(_keeps_dropout.pop)
        yield


def _intercept(stock: Callable[..., Tensor], *args: Any, **options: Any) -> Tensor:
    if "cuda" in emulated_devices and not torch.backends.cuda.math_sdp_enabled():
        return attend(*args, **options)  # It allows the math kernel before it comes here again.
    if not all(_keeps_dropout) and len(args) > 4:
        args = (*args[:4], 0.0, *args[5:])
    return stock(*args, **options)


@cache
def _register_kernels() -> torch.library.Library:
    """These ops have no CPU kernel otherwise. They stay: a recorded forward may be differentiated later."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_scaled_dot_product_efficient_attention", uncompiled(_forward), "CPU")
    library.impl("_scaled_dot_product_efficient_attention_backward", uncompiled(_backward), "CPU")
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
    padded = torch.nn.functional.pad(totals, (0, -totals.size(-1) % _STATISTICS_ALIGNMENT), value=math.inf)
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
