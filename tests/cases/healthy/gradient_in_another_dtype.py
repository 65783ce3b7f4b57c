"""A backward returns float32 for a bfloat16 input, which autograd casts."""
import torch
from torch import nn

SETTINGS = dict(dtype="bfloat16", mode="train")

def build():
    torch.manual_seed(0)
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor, name):
            ctx.factor = factor
            return x * factor

        @staticmethod
        def backward(ctx, g):
            return g.float() * ctx.factor, None, None
    fc = nn.Linear(4, 4)
    return lambda x: Scale.apply(fc(x), 0.5, "half"), (torch.randn(3, 4),)
