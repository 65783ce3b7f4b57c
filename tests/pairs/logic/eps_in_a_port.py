"""A hand-written norm of a port has another eps, and a deep residual stream hides it."""
import copy

import torch
import torch.nn.functional as F
from torch import nn

A = B = dict(dtype="bfloat16", mode="no_grad")


class Norm(nn.Module):
    def __init__(self, eps):
        super().__init__()
        self.eps = eps

    def forward(self, x):
        return x / (x.square().mean(-1, keepdim=True) + self.eps).sqrt()  # culprit


class Block(nn.Module):
    def __init__(self, d):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(d, 1e-5, elementwise_affine=False), nn.Linear(d, d), nn.Linear(d, d)

    def forward(self, x):
        return x + self.down(F.silu(self.up(self.norm(x))))


def build():
    torch.manual_seed(7)
    a = nn.Sequential(*(Block(48) for _ in range(4)))
    b, x = copy.deepcopy(a), torch.randn(2, 10, 48)
    for index, block in enumerate(b):
        block.norm = Norm(1e-6 if index == 2 else 1e-5)
    return (a, (x,)), (b, (x,))


TRUTH = dict(verdict="differs", cause="logic", modules=["2.norm"], why="The third norm has 1e-6.")
