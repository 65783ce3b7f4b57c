"""A sigmoid gate on attention heads, as a custom op that returns a contiguous result.

The fake kernel keeps a permuted input's strides, while the real one returns a contiguous tensor.
"""

import torch


def define(namespace, mended):
    @torch.library.custom_op(f"{namespace}::gate", mutates_args=())
    def gate(heads: torch.Tensor, logit: torch.Tensor) -> torch.Tensor:
        return (heads.float() * logit.float().sigmoid()[:, None, None]).to(heads.dtype).contiguous()

    @gate.register_fake
    def _(heads, logit):
        return heads.new_empty(heads.shape) if mended else torch.empty_like(heads)

    def backward(ctx, dy):
        heads, logit = ctx.saved_tensors
        s, d = logit.float().sigmoid(), dy.float()
        return (d * s[:, None, None]).to(heads.dtype), ((d * heads.float()).sum((1, 2)) * s * (1 - s)).to(logit.dtype)

    gate.register_autograd(backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
    return gate


op, fixed = define("axops_head_gate", False), define("axops_head_gate_fixed", True)


def reference(heads, logit):
    return heads * logit.sigmoid()[:, None, None]


def example():
    g = torch.Generator().manual_seed(0)
    return tuple(torch.randn(s, generator=g).bfloat16().requires_grad_() for s in [(4, 6, 8), (4,)])


CHECK, PHASE = "op-fake", "forward"
