"""A linear layer whose backward walks the tokens in chunks of 8 to save memory.

The weight's gradient is summed over chunks in the weight's own half dtype.
"""

import torch


class Linear(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x, w, mended):
        ctx.save_for_backward(x, w)
        ctx.mended = mended
        return x @ w.T

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, dy):
        x, w = ctx.saved_tensors
        dw = torch.zeros(w.shape, dtype=torch.float32 if ctx.mended else w.dtype)
        for rows, d in zip(x.split(8), dy.split(8), strict=True):
            dw += d.T @ rows
        return dy @ w, dw.to(w.dtype), None


def op(x, w):
    return Linear.apply(x, w, False)


def fixed(x, w):
    return Linear.apply(x, w, True)


def reference(x, w):
    return torch.nn.functional.linear(x, w)


def example(tokens=16):
    g = torch.Generator().manual_seed(0)
    x, w = torch.randn(tokens, 32, generator=g), torch.randn(24, 32, generator=g) / 6
    return x.bfloat16().requires_grad_(), w.bfloat16().requires_grad_()


CHECK, PHASE = "op-size", "backward"
