"""Overflows that `tanh` and a reciprocal turn into the right values."""
import torch
from torch import nn

SETTINGS = dict(dtype="float16", mode="no_grad")

def build():
    torch.manual_seed(0)
    fc = nn.Linear(8, 8)
    def run(x):
        h = fc(x)
        return torch.tanh(h**3) + 1 / (1 + torch.exp(-h * 4))
    return run, (torch.randn(16, 8) * 60,)
