"""The last terms of a series change nothing, and need not."""
import torch
from torch import nn

SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build():
    torch.manual_seed(0)
    fc = nn.Linear(4, 8)
    def run(x):
        h = fc(x).sigmoid()
        total = term = torch.ones_like(h)
        for k in range(1, 25):
            term = term * h / k
            total = total + term
        return total
    return run, (torch.randn(3, 4),)
