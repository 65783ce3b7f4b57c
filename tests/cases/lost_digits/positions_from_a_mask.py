"""Positions are a bfloat16 running sum of a mask."""
import torch
from torch import nn

CHECK = "positions-in-half"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc, table = nn.Linear(4, 3), nn.Embedding(800, 3)
    def run(x, mask):
        h = fc(x)
        positions = (mask if fixed else mask.to(h.dtype)).cumsum(0)  # culprit
        return h + table(positions.long())
    return run, (torch.randn(700, 4), torch.ones(700))
