"""A mean near zero has a large relative error, which means nothing."""
import torch
from torch import nn

SETTINGS = dict(dtype="bfloat16", mode="train")

def build():
    torch.manual_seed(0)
    fc = nn.Linear(8, 32)
    x = torch.randn(16, 8)
    fc.bias.data -= fc(x).mean().detach() - 1e-5
    return lambda x: fc(x).mean(), (x,)
