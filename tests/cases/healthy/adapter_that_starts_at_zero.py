"""An adapter that starts at zero gives its first layer no gradient, in any dtype."""
import torch
from torch import nn

SETTINGS = dict(dtype="float16", mode="train")

def build():
    torch.manual_seed(0)
    base, down, up = nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 2), nn.Linear(2, 8)
    nn.init.zeros_(up.weight)
    return lambda x: (base(x) + up(down(x))).pow(2).mean(), (torch.randn(4, 8),)
