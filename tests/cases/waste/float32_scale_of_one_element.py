"""A float32 parameter of shape (1,) promotes a whole activation."""
import torch
import torch.nn.functional as F
from torch import nn

CHECK = "promotion"
SETTINGS = dict(dtype="float16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    conv, gamma = nn.Conv2d(4, 4, 1), nn.Parameter(torch.ones(1))
    def run(x):
        h = conv(x)
        h = h * (gamma.to(h.dtype) if fixed else gamma)  # culprit
        return conv(F.silu(h)).float().mean()
    return run, (torch.randn(2, 4, 16, 16),)
