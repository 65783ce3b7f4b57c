"""A variance is the difference of two large bfloat16 means."""
import torch
from torch import nn

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(8, 64)
    def run(x):
        h = fc(x) + 12
        h = h.float() if fixed else h
        return (h * h).mean(-1) - h.mean(-1) ** 2  # culprit
    return run, (torch.randn(16, 8) * 2,)
