"""An undecorated backward converts its own operands."""
import torch

SETTINGS = dict(dtype="float16", mode="train", rules="cuda")

def build():
    torch.manual_seed(0)
    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x @ w

        @staticmethod
        def backward(ctx, g):
            x, w = ctx.saved_tensors
            return g @ w.T.to(g.dtype), x.T.to(g.dtype) @ g
    return Linear.apply, (torch.randn(3, 4, requires_grad=True), torch.randn(4, 5, requires_grad=True))
