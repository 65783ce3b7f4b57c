"""L2 normalisation whose backward recomputes the norm to save memory.

The backward leaves eps out of the norm, so an all-zero row gets a NaN gradient.
"""

import torch

EPS = 1e-6


class Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, mended):
        ctx.save_for_backward(x)
        ctx.eps = EPS if mended else 0.0
        return (x.float() * (x.float().square().sum(-1, True) + EPS).rsqrt()).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        x, d = ctx.saved_tensors[0].float(), dy.float()
        inverse = (x.square().sum(-1, True) + ctx.eps).rsqrt()
        unit = x * inverse
        return ((d - unit * (d * unit).sum(-1, True)) * inverse).to(dy.dtype), None


def op(x):
    return Normalise.apply(x, False)


def fixed(x):
    return Normalise.apply(x, True)


def reference(x):
    return x / (x.square().sum(-1, keepdim=True) + EPS).sqrt()


def example():
    g = torch.Generator().manual_seed(0)
    return (torch.randn(2, 5, 32, generator=g).bfloat16().requires_grad_(),)


CHECK, PHASE = "op-range", "backward"
