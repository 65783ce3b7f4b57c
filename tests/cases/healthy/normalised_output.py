"""Outputs of which one is a mean that is zero but for rounding."""
import torch
from torch import nn

SETTINGS = dict(dtype="bfloat16", mode="train")

def build():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 16), nn.GroupNorm(2, 16, affine=False))
    return lambda x: {"features": net(x), "peak": net(x).max(), "drift": net(x).mean()}, (torch.randn(6, 8),)
