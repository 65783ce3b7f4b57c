"""A merged adapter gives slightly other answers."""
import copy

import torch
from torch import nn

A = B = dict(dtype="bfloat16", mode="no_grad", autocast=False)


class Adapted(nn.Module):
    def __init__(self, d):
        super().__init__()
        self.base, self.down, self.up = nn.Linear(d, d), nn.Linear(d, 4, bias=False), nn.Linear(4, d, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x)) * 0.25

    def merged(self, scale):
        layer = copy.deepcopy(self.base)
        layer.weight.data += self.up.weight @ self.down.weight * scale
        return layer


def build():
    torch.manual_seed(4)
    a = nn.Sequential(Adapted(32), nn.GELU(), Adapted(32), nn.GELU(), Adapted(32)).bfloat16()
    b = nn.Sequential(a[0].merged(0.25), nn.GELU(), a[2].merged(0.3125), nn.GELU(), a[4].merged(0.25))
    x = torch.randn(12, 32).bfloat16()
    return (a, (x,)), (b, (x,))


TRUTH = dict(verdict="differs", cause="weights", also=("logic",), modules=["2", "2.base"], why="One adapter is merged with 1.25 times its scale.")
