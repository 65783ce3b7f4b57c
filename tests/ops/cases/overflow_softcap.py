"""Triton logit soft-capping, with tanh built from exponentials.

exp(x / cap) overflows float32 past 88 times the cap, and inf / inf is NaN.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(X, TANH, n, cap, BLOCK: tl.constexpr, MENDED: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    z = tl.load(X + at, mask=at < n, other=0.0).to(tl.float32) / cap
    if MENDED:
        t = 2 * tl.sigmoid(2 * z) - 1
    else:
        up, down = tl.exp(z), tl.exp(-z)
        t = (up - down) / (up + down)
    tl.store(TANH + at, t, mask=at < n)


class SoftCap(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, cap, mended):
        t = torch.empty(x.shape)
        kernel[(triton.cdiv(x.numel(), 1024),)](x.contiguous(), t, x.numel(), cap, 1024, mended)
        ctx.save_for_backward(t)
        return (t * cap).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        return (dy.float() * (1 - ctx.saved_tensors[0].square())).to(dy.dtype), None, None


def op(x, cap):
    return SoftCap.apply(x, cap, False)


def fixed(x, cap):
    return SoftCap.apply(x, cap, True)


def reference(x, cap):
    return cap * torch.tanh(x / cap)


def example(scale=5.0):
    g = torch.Generator().manual_seed(0)
    return (torch.randn(4, 48, generator=g) * scale).half().requires_grad_(), 30.0


CHECK, PHASE = "op-range", "forward"
