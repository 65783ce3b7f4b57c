"""The sum of a softmax has a gradient of zero, in any dtype."""
import torch
from torch import nn

SETTINGS = dict(dtype="float16", mode="train", rules="cuda")

def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 5), nn.Softmax(-1)), (torch.randn(4, 8),)
