"""Triton layer norm with one power-of-two block for each row.

The padding lanes hold minus the mean and are counted in the variance.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(X, W, B, Y, MEAN, RSTD, n, BLOCK: tl.constexpr, MENDED: tl.constexpr):
    row, col = tl.program_id(0), tl.arange(0, BLOCK)
    live = col < n
    x = tl.load(X + row * n + col, mask=live, other=0.0).to(tl.float32)
    mean = tl.sum(x, 0) / n
    centred = x - mean
    if MENDED:
        centred = tl.where(live, centred, 0.0)
    rstd = 1 / tl.sqrt(tl.sum(centred * centred, 0) / n + 1e-5)
    w, b = tl.load(W + col, mask=live).to(tl.float32), tl.load(B + col, mask=live).to(tl.float32)
    tl.store(Y + row * n + col, centred * rstd * w + b, mask=live)
    tl.store(MEAN + row, mean)
    tl.store(RSTD + row, rstd)


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, b, mended):
        x, (rows, n) = x.contiguous(), x.shape
        y, mean, rstd = torch.empty_like(x), torch.empty(rows, 1), torch.empty(rows, 1)
        kernel[(rows,)](x, w.contiguous(), b.contiguous(), y, mean, rstd, n, triton.next_power_of_2(n), mended)
        ctx.save_for_backward(x, w, mean, rstd)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, w, mean, rstd = ctx.saved_tensors
        unit, dy = (x.float() - mean) * rstd, dy.float()
        d = dy * w.float()
        dx = (d - d.mean(-1, True) - unit * (d * unit).mean(-1, True)) * rstd
        return dx.to(x.dtype), (dy * unit).sum(0).to(w.dtype), dy.sum(0).to(w.dtype), None


def op(x, w, b):
    return LayerNorm.apply(x, w, b, False)


def fixed(x, w, b):
    return LayerNorm.apply(x, w, b, True)


def reference(x, w, b):
    return torch.nn.functional.layer_norm(x, x.shape[-1:], w, b, 1e-5)


def example(n=64, shift=0.0):
    g = torch.Generator().manual_seed(0)
    return tuple((torch.randn(s, generator=g) + shift).half().requires_grad_() for s in [(4, n), (n,), (n,)])


CHECK, PHASE = "op-size", "forward"
