"""A variance that is a difference goes negative in bfloat16, before `rsqrt`."""
import torch
from torch import nn

CHECK = "cancellation"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(8, 16)
    def run(x):
        h = fc(x) + 30
        h = h.float() if fixed else h
        variance = (h * h).mean(-1, keepdim=True) - h.mean(-1, keepdim=True) ** 2  # culprit
        return torch.rsqrt(variance + 1e-5)
    return run, (torch.randn(16, 8) * 2,)
