"""Counts and comparisons of bfloat16 logits."""
import torch
from torch import nn

SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build():
    torch.manual_seed(0)
    fc = nn.Linear(8, 3)
    def run(x, y):
        right = fc(x).argmax(-1) == y
        return right.sum(), right.float().mean().item(), fc(x) > 0
    return run, (torch.randn(300, 8), torch.randint(3, (300,)))
