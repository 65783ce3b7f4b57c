"""The gap between a policy and its reference is exactly zero under autocast when the reference weights are swapped in
place.

The second call reuses the cached cast; the write went through .data, so the version counter did not move either.
Fix: call torch.clear_autocast_cache() after each swap, or give each pass its own region.
"""
import torch
from torch import nn

CHECK = "stale-weight-cache"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

class Drift(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 4, bias=False)
        self.register_buffer("reference", torch.randn(4, 8))

    def forward(self, x):
        now, keep = self.fc(x), self.fc.weight.detach().clone()
        self.fc.weight.data.copy_(self.reference)  # culprit
        then = self.fc(x)  # culprit
        self.fc.weight.data.copy_(keep)
        return (now - then).abs().mean()

class DriftFixed(Drift):
    def forward(self, x):
        now, keep = self.fc(x), self.fc.weight.detach().clone()
        self.fc.weight.data.copy_(self.reference)
        torch.clear_autocast_cache()
        then = self.fc(x)
        self.fc.weight.data.copy_(keep)
        torch.clear_autocast_cache()
        return (now - then).abs().mean()

def build(fixed=False):
    torch.manual_seed(0)
    cls = DriftFixed if fixed else Drift
    return cls(), (torch.randn(6, 8),)
