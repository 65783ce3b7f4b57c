"""Colours are rounded to integers up to 255."""
import torch
from torch import nn

SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build():
    torch.manual_seed(0)
    conv = nn.Conv2d(3, 3, 1)
    return lambda x: (conv(x).sigmoid() * 255).round().to(torch.int64), (torch.randn(1, 3, 8, 8),)
