"""Illegal moves are -inf in the output, on purpose."""
import torch
from torch import nn

SETTINGS = dict(dtype="bfloat16", mode="train")

def build():
    torch.manual_seed(0)
    fc = nn.Linear(8, 5)
    def run(x, legal):
        return (fc(x) + legal.log()).log_softmax(-1)
    return run, (torch.randn(4, 8), torch.tensor([1.0, 0, 1, 1, 0]))
