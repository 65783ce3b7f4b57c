"""Sines of learned features, which are no positions."""
import torch
from torch import nn

SETTINGS = dict(dtype="bfloat16", mode="train")

def build():
    torch.manual_seed(0)
    first, second = nn.Linear(2, 32), nn.Linear(32, 3)
    return lambda x: second(torch.sin(6 * first(x))), (torch.rand(64, 2),)
