"""A table that was cached under autocast is used without it."""
import torch
from torch import nn

CHECK = "half-outside-autocast"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="no_grad", autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    class Cached(nn.Module):
        table = None
        def forward(self, x, w):
            if self.table is None:
                with torch.autocast("cpu", enabled=not fixed):
                    self.table = w @ w.T  # culprit
            return x @ self.table  # culprit
    return Cached(), (torch.randn(3, 4), torch.randn(4, 4))
