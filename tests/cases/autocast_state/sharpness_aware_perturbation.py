"""The weights are perturbed within a region, and the second pass uses their cached casts."""
import torch
from torch import nn

CHECK = "stale-weight-cache"
SETTINGS = dict(dtype="bfloat16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(4, 4)
    def run(x):
        clean = fc(x).pow(2).mean()
        with torch.no_grad():
            torch._foreach_add_(list(fc.parameters()), 0.05)  # culprit
        if fixed:
            torch.clear_autocast_cache()
        return fc(x).pow(2).mean() + clean.detach()  # culprit
    return run, (torch.randn(6, 4),)
