"""Triton log-softmax that refuses all but contiguous float16 or float32 rows whose width is a power of two."""

import torch
import triton
import triton.language as tl


@triton.jit
def kernel(X, Y, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    x = tl.load(X + at).to(tl.float32)
    x -= tl.max(x, 0)
    tl.store(Y + at, x - tl.log(tl.sum(tl.exp(x), 0)))


class LogSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        rows, n = x.shape
        assert x.is_contiguous(), "x must be contiguous"
        if n & (n - 1):
            raise ValueError(f"the width must be a power of two, not {n}")
        torch._check(x.dtype in (torch.float16, torch.float32), lambda: "x must be float16 or float32")
        y = torch.empty_like(x)
        kernel[(rows,)](x, y, n)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, dy):
        return (dy.float() - ctx.saved_tensors[0].float().exp() * dy.float().sum(-1, True)).to(dy.dtype)


def op(x):
    return LogSoftmax.apply(x)


def reference(x):
    return x.log_softmax(-1)


def example():
    g = torch.Generator().manual_seed(0)
    return (torch.randn(4, 32, generator=g).half().requires_grad_(),)


CHECK = None
