"""Triton LayerScale with a residual: skip + x * gamma.

Every pointer takes the activation's type, so a float32 gamma is read as pairs of float16.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(X, SKIP, GAMMA, Y, total, n, BLOCK: tl.constexpr, MENDED: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if not MENDED:
        GAMMA = GAMMA.to(tl.pointer_type(X.dtype.element_ty))
    gamma = tl.load(GAMMA + at % n, mask=at < total, other=0.0).to(tl.float32)
    x = tl.load(X + at, mask=at < total, other=0.0).to(tl.float32)
    tl.store(Y + at, tl.load(SKIP + at, mask=at < total, other=0.0).to(tl.float32) + x * gamma, mask=at < total)


class LayerScale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, skip, gamma, mended):
        y, operands = x.new_empty(x.shape), [t.contiguous() for t in (x, skip, gamma)]
        kernel[(triton.cdiv(x.numel(), 1024),)](*operands, y, x.numel(), len(gamma), 1024, mended)
        ctx.save_for_backward(x, gamma)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, gamma = ctx.saved_tensors
        return (dy.float() * gamma.float()).to(x.dtype), dy, (dy.float() * x.float()).sum(0).to(gamma.dtype), None


def op(x, skip, gamma):
    return LayerScale.apply(x, skip, gamma, False)


def fixed(x, skip, gamma):
    return LayerScale.apply(x, skip, gamma, True)


def reference(x, skip, gamma):
    return (skip + x * gamma).to(x.dtype)


def example():
    g = torch.Generator().manual_seed(0)
    return tuple(torch.randn(s, generator=g).half().requires_grad_() for s in [(6, 32), (6, 32), (32,)])


CHECK, PHASE = "op-mixed-dtypes", "forward"
