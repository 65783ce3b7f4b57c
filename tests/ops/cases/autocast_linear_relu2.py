"""A fused linear layer and squared ReLU, as an autograd.Function.

Without custom_bwd the backward multiplies a half gradient by the float32 weight, and raises after an autocast
forward.
"""

import torch


def forward(ctx, x, w):
    hidden = (x @ w.T).relu()
    ctx.save_for_backward(x, w, hidden)
    return hidden * hidden


def backward(ctx, dy):
    x, w, hidden = ctx.saved_tensors
    d = 2 * hidden * dy
    return d @ w, d.T @ x


class Plain(torch.autograd.Function):
    forward, backward = staticmethod(forward), staticmethod(backward)


class Decorated(torch.autograd.Function):
    forward = staticmethod(torch.amp.custom_fwd(forward, device_type="cpu"))
    backward = staticmethod(torch.amp.custom_bwd(backward, device_type="cpu"))


def op(x, w):
    return Plain.apply(x, w)


def fixed(x, w):
    return Decorated.apply(x, w)


def reference(x, w):
    return torch.nn.functional.linear(x, w).relu().square()


def example():
    g = torch.Generator().manual_seed(0)
    return torch.randn(8, 16, generator=g).requires_grad_(), (torch.randn(12, 16, generator=g) / 4).requires_grad_()


CHECK, PHASE = "op-autocast", "backward"
