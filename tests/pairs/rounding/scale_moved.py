"""One attention scales its queries, and the other its scores, and they mask with other numbers."""
import copy

import torch
from torch import nn

A = B = dict(dtype="bfloat16", mode="train")


class Attention(nn.Module):
    def __init__(self, d):
        super().__init__()
        self.qkv, self.out, self.before, self.after, self.fill = nn.Linear(d, 3 * d), nn.Linear(d, d), d**-0.5, 1.0, -1e9

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = (q * self.before) @ k.mT * self.after
        return x + self.out(scores.masked_fill(torch.ones(10, 10, dtype=torch.bool).triu(1), self.fill).softmax(-1) @ v)


def build():
    torch.manual_seed(8)
    a = nn.Sequential(*(Attention(24) for _ in range(3)))
    b, x = copy.deepcopy(a), torch.randn(4, 10, 24)
    for layer in b:
        layer.before, layer.after, layer.fill = 1.0, 24**-0.5, -torch.inf
    return (a, (x,)), (b, (x,))


TRUTH = dict(verdict="rounding", cause=None, modules=[], why="Both are the same function.")
