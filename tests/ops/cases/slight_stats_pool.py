"""Statistics pooling: a weighted sum of the mean and the unbiased variance over time.

The variance's gradient divides by n where the forward divides by n - 1, which is 1.5% off at n = 64.
"""

import torch


class Stats(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain, mended):
        mean = x.float().mean(1, keepdim=True)
        var = (x.float() - mean).square().sum(1) / (x.shape[1] - 1)
        ctx.save_for_backward(x, gain, mean, var)
        ctx.count = x.shape[1] - 1 if mended else x.shape[1]
        return (mean[:, 0] + gain.float() * var).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        x, gain, mean, var = ctx.saved_tensors
        d = dy.float()
        dx = d[:, None] / x.shape[1] + (d * gain.float())[:, None] * 2 * (x.float() - mean) / ctx.count
        return dx.to(x.dtype), (d * var).sum(0).to(gain.dtype), None


def op(x, gain):
    return Stats.apply(x, gain, False)


def fixed(x, gain):
    return Stats.apply(x, gain, True)


def reference(x, gain):
    return x.mean(1) + gain * x.var(1)


def example():
    g = torch.Generator().manual_seed(0)
    return tuple(torch.randn(s, generator=g).bfloat16().requires_grad_() for s in [(3, 64, 8), (8,)])


CHECK, PHASE = "op-values", "backward"
