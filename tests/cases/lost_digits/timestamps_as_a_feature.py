"""Timestamps are rounded to bfloat16 before their gaps are taken."""
import torch
from torch import nn

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(4, 1)
    def run(x, seconds):
        h = fc(x)
        seconds = seconds if fixed else seconds.to(h)  # culprit
        gaps = seconds.diff(dim=0)  # culprit
        return h[1:] * gaps
    return run, (torch.randn(30, 4), 86400 + torch.rand(30, 1).cumsum(0) * 60)
