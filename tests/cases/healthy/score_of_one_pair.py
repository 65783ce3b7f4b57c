"""A single score, whose terms partly cancel."""
import torch
from torch import nn

SETTINGS = dict(dtype="bfloat16", mode="train")

def build():
    torch.manual_seed(0)
    fc = nn.Linear(16, 16)
    return lambda a, b: (fc(a) * fc(b)).sum() - fc(a).mean(), (torch.randn(16), torch.randn(16))
