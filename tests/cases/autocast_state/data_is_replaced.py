"""`weight.data` is replaced within a region, and the next call uses the cached cast."""
import torch
from torch import nn

CHECK = "stale-weight-cache"
SETTINGS = dict(dtype="float16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    conv, other = nn.Conv1d(2, 2, 1), torch.randn(2, 2, 1)
    def run(x):
        before = conv(x)
        conv.weight.data = other  # culprit
        if fixed:
            torch.clear_autocast_cache()
        return before, conv(x)  # culprit
    return run, (torch.randn(1, 2, 5),)
