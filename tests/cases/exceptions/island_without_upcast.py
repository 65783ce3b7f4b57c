"""Switching autocast off around a sensitive layer makes that layer raise a dtype error.

Disabling autocast does not upcast tensors made before; a bf16 activation meets fp32 weights. Fix: call .float() on
what enters the region.
"""
import torch
from torch import nn

CHECK = "half-outside-autocast"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="train")

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.gate = nn.Linear(8, 16), nn.Linear(16, 4)

    def forward(self, x):
        h = self.body(x).tanh()
        with torch.autocast("cpu", enabled=False):  # culprit
            return self.gate(h).logsumexp(-1)  # culprit

class NetFixed(Net):
    def forward(self, x):
        h = self.body(x).tanh()
        with torch.autocast("cpu", enabled=False):
            return self.gate(h.float()).logsumexp(-1)

def build(fixed=False):
    torch.manual_seed(0)
    cls = NetFixed if fixed else Net
    return cls(), (torch.randn(4, 8),)
