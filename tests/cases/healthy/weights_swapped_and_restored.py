"""The weights are changed and put back within a region, so their cached casts still hold."""
import torch
from torch import nn

SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build():
    torch.manual_seed(0)
    fc = nn.Linear(4, 4)
    def run(x):
        first, keep = fc(x), fc.weight.detach().clone()
        fc.weight.data.zero_()
        fc.weight.data.copy_(keep)
        return first + fc(x)
    return run, (torch.randn(3, 4),)
