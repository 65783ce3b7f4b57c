"""Sixty checkpointed steps of one recurrent cell."""
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

SETTINGS = dict(dtype="float16", mode="train")

def build():
    torch.manual_seed(0)
    cell = nn.RNNCell(4, 8)
    def run(xs):
        h = None
        for x in xs:
            h = checkpoint(cell, x, h, use_reentrant=False)
        return h.float().pow(2).sum()
    return run, (torch.randn(60, 2, 4),)
