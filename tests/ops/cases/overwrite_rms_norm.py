"""RMS norm whose Triton backward saves a buffer.

dx is written over the incoming gradient, which a residual branch may still need.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(X, W, RSTD, DY, DX, n, BLOCK: tl.constexpr):
    row, col = tl.program_id(0), tl.arange(0, BLOCK)
    rstd = tl.load(RSTD + row)
    unit = tl.load(X + row * n + col, mask=col < n, other=0.0).to(tl.float32) * rstd
    d = tl.load(DY + row * n + col, mask=col < n, other=0.0).to(tl.float32)
    d *= tl.load(W + col, mask=col < n, other=0.0).to(tl.float32)
    tl.store(DX + row * n + col, (d - unit * tl.sum(d * unit, 0) / n) * rstd, mask=col < n)


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, mended):
        x, ctx.mended = x.contiguous(), mended
        rstd = (x.float().square().mean(-1, True) + 1e-6).rsqrt()
        ctx.save_for_backward(x, w.contiguous(), rstd)
        return (x.float() * rstd * w.float()).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        (x, w, rstd), dy = ctx.saved_tensors, dy.contiguous()
        dw = (dy.float() * x.float() * rstd).sum(0).to(w.dtype)
        dx = torch.empty_like(dy) if ctx.mended else dy
        kernel[(len(x),)](x, w, rstd, dy, dx, x.shape[1], triton.next_power_of_2(x.shape[1]))
        return dx, dw, None


def op(x, w):
    return RMSNorm.apply(x, w, False)


def fixed(x, w):
    return RMSNorm.apply(x, w, True)


def reference(x, w):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return w * (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def example():
    g = torch.Generator().manual_seed(0)
    return tuple(torch.randn(s, generator=g).half().requires_grad_() for s in [(4, 32), (32,)])


CHECK, PHASE = "op-overwrites", "backward"
