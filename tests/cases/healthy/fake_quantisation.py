"""Activations are rounded to integers on purpose, with a straight-through gradient."""
import torch
from torch import nn

SETTINGS = dict(dtype="bfloat16", mode="train")

def build():
    torch.manual_seed(0)
    fc, head = nn.Linear(8, 32), nn.Linear(32, 4)
    def run(x):
        h = fc(x)
        scale = 127 / h.abs().amax(-1, keepdim=True).clamp(min=1e-5)
        return head(h + ((h * scale).round().to(torch.int32) / scale - h).detach())
    return run, (torch.randn(16, 8),)
