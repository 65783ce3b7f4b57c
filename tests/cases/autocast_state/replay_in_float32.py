"""A home-made checkpoint recomputes its block with autocast off."""
import torch
from torch import nn
from torch.amp import custom_bwd, custom_fwd

CHECK = "recompute-differs"
SETTINGS = dict(dtype="bfloat16", mode="train")

def maybe(decorator, on):
    return decorator if on else lambda method: method

def build(fixed=False):
    torch.manual_seed(0)
    class Replay(torch.autograd.Function):
        @staticmethod
        @maybe(custom_fwd(device_type="cpu"), fixed)
        def forward(ctx, block, x):
            ctx.block, ctx.x = block, x
            return block(x)

        @staticmethod
        @maybe(custom_bwd(device_type="cpu"), fixed)
        def backward(ctx, g):  # culprit
            x = ctx.x.detach().requires_grad_()
            with torch.enable_grad():
                y = ctx.block(x)  # culprit
            torch.autograd.backward(y, g.to(y.dtype))
            return None, x.grad
    block = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
    return lambda x: Replay.apply(block, x), (torch.randn(4, 8, requires_grad=True),)
