"""A fused feed-forward layer takes the two halves of its projection in the other order."""
import torch
import torch.nn.functional as F
from torch import nn

A = dict(dtype="bfloat16", mode="no_grad")
B = dict(dtype="bfloat16", mode="no_grad")


class Separate(nn.Module):
    def __init__(self, d):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(d, 96), nn.Linear(d, 96), nn.Linear(96, d)

    def forward(self, x):
        return x + self.down(F.silu(self.gate(x)) * self.up(x))  # culprit


class Fused(nn.Module):
    def __init__(self, old, swapped):
        super().__init__()
        self.w13, self.w2, self.swapped = nn.Linear(32, 192), old.down, swapped
        self.w13.weight.data = torch.cat([old.gate.weight, old.up.weight]).detach()
        self.w13.bias.data = torch.cat([old.gate.bias, old.up.bias]).detach()

    def forward(self, x):
        one, two = self.w13(x).chunk(2, -1)
        if self.swapped:
            one, two = two, one
        return x + self.w2(F.silu(one) * two)  # culprit


def build():
    torch.manual_seed(1)
    a = nn.Sequential(*(Separate(32) for _ in range(4)))
    b = nn.Sequential(*(Fused(old, swapped=index == 1) for index, old in enumerate(a)))
    x = torch.randn(3, 7, 32)
    return (a, (x,)), (b, (x,))


TRUTH = dict(verdict="differs", cause="logic", modules=["1"])
