"""Undecorated custom Functions that do only elementwise work, including a mixed-dtype addcmul in backward. They need no
decorators.
"""
import torch
from torch import nn

SETTINGS = dict(dtype="float16", mode="train")

class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h.view_as(h)

    @staticmethod
    def backward(ctx, g):
        return -g

class Gain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, gain):
        ctx.save_for_backward(gain)
        return (h * (1 + gain)).to(h.dtype)

    @staticmethod
    def backward(ctx, g):
        return g.addcmul(g, ctx.saved_tensors[0]), None

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(8, 8), nn.Linear(8, 2)

    def forward(self, x, gain):
        return self.fc2(Reverse.apply(Gain.apply(self.fc1(x), gain)))

def build():
    torch.manual_seed(0)
    return Net(), (torch.randn(6, 8), torch.rand(8))
