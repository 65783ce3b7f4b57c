"""A home-made activation checkpoint trains in fp32, but under autocast backward fails inside a Linear that ran fine in
forward.

The block is recomputed in backward with autocast off, on a saved bf16 input. Fix: add custom_fwd/custom_bwd, or use
torch.utils.checkpoint.
"""
import torch
from torch import nn

CHECK = "function-backward-autocast"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="train")

class Replay(torch.autograd.Function):  # culprit
    @staticmethod
    def forward(ctx, block, h):
        ctx.block = block
        ctx.save_for_backward(h)
        return block(h)

    @staticmethod
    def backward(ctx, g):  # culprit
        h = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            again = ctx.block(h)  # culprit
        again.backward(g)
        return None, h.grad

class ReplayFixed(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, block, h):
        ctx.block = block
        ctx.save_for_backward(h)
        return block(h)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, g):
        h = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            again = ctx.block(h)
        again.backward(g)
        return None, h.grad

class Net(nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op, self.stem = op, nn.Linear(8, 16)
        self.block = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 4))

    def forward(self, x):
        return self.op.apply(self.block, self.stem(x))

def build(fixed=False):
    torch.manual_seed(0)
    op = ReplayFixed if fixed else Replay
    return Net(op), (torch.randn(6, 8),)
