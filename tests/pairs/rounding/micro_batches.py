"""One batch is split into four micro-batches whose losses are averaged."""
import torch
import torch.nn.functional as F
from torch import nn

A = dict(dtype="bfloat16")
B = dict(dtype="bfloat16")


def build():
    torch.manual_seed(11)
    model = nn.Sequential(nn.Linear(30, 64), nn.LayerNorm(64), nn.Mish(), nn.Linear(64, 7))
    x, y = torch.randn(32, 30), torch.randint(7, (32,))

    def whole(x, y):
        return F.cross_entropy(model(x), y)

    def in_parts(x, y):
        return sum(F.cross_entropy(model(rows), labels) for rows, labels in zip(x.chunk(4), y.chunk(4))) / 4

    return (whole, (x, y)), (in_parts, (x, y))


TRUTH = dict(verdict="rounding", cause=None, modules=[])
