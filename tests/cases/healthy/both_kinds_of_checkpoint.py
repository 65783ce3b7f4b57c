"""A reentrant and a non-reentrant checkpoint, with dropout."""
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

SETTINGS = dict(dtype="float16", mode="train", rules="cuda")

def build():
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Dropout(0.2), nn.Linear(4, 4))
    def run(x):
        return checkpoint(block, checkpoint(block, x, use_reentrant=True), use_reentrant=False)
    return run, (torch.randn(9, 4, requires_grad=True),)
