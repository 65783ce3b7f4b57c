"""Backward runs within the region, so a float32 block is differentiated in bfloat16."""
import torch
from torch import nn

CHECK = "backward-inside-autocast"
SETTINGS = dict(dtype="bfloat16", mode="train", backward_in_autocast=True)
FIXED_SETTINGS = dict(backward_in_autocast=False)

def build(fixed=False):
    torch.manual_seed(0)
    body, head = nn.Linear(4, 4), nn.Linear(4, 2)
    def run(x):
        h = body(x)
        with torch.autocast("cpu", enabled=False):
            return head(h.float())  # culprit
    return run, (torch.randn(3, 4),)
