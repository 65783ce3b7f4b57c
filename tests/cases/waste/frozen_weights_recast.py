"""Step-by-step decoding with a frozen model spends its time in casts: the whole weight matrix is converted at every
step.

Autocast caches only leaves that require grad, so frozen fp32 weights are cast on each use. Fix: store frozen weights
in the low-precision dtype.
"""
import torch
from torch import nn

CHECK = "repeated-cast"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(64, 64)

    def forward(self, h):
        for _ in range(12):
            h = self.cell(h).tanh()  # culprit
        return h

def build(fixed=False):
    torch.manual_seed(0)
    if fixed:
        return Decoder().requires_grad_(False).bfloat16(), (torch.randn(1, 64).bfloat16(),)
    return Decoder().requires_grad_(False), (torch.randn(1, 64),)  # culprit
