"""Triton root mean square of each row, with the block capped at 1024 lanes.

Only the first block is read, so columns past 1024 never reach the sum.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(X, OUT, n, END: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    acc = tl.zeros([BLOCK], tl.float32)
    for start in range(0, END, BLOCK):
        col = start + tl.arange(0, BLOCK)
        x = tl.load(X + row * n + col, mask=col < n, other=0.0).to(tl.float32)
        acc += x * x
    tl.store(OUT + row, tl.sqrt(tl.sum(acc, 0) / n + 1e-6))


class Energy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, mended):
        x, (rows, n) = x.contiguous(), x.shape
        block, rms = min(triton.next_power_of_2(n), 1024), torch.empty(rows)
        kernel[(rows,)](x, rms, n, n if mended else block, block)
        ctx.save_for_backward(x, rms)
        return rms.to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        x, rms = ctx.saved_tensors
        return (x.float() * (dy.float() / rms / x.shape[1])[:, None]).to(x.dtype), None


def op(x):
    return Energy.apply(x, False)


def fixed(x):
    return Energy.apply(x, True)


def reference(x):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide.square().mean(-1) + 1e-6).sqrt().to(x.dtype)


def example(n=96):
    g = torch.Generator().manual_seed(0)
    return (torch.randn(4, n, generator=g).half().requires_grad_(),)


CHECK, PHASE = "op-size", "forward"
