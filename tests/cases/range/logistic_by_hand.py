"""`exp` overflows in a hand-written sigmoid, whose gradient is then NaN."""
import torch
from torch import nn

CHECK = "overflow"
SETTINGS = dict(dtype="float16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(8, 8)
    def run(x):
        h = fc(x)
        return h.sigmoid() if fixed else 1 / (1 + torch.exp(-h))  # culprit
    return run, (torch.randn(6, 8) * 12,)
