"""A bfloat16 activation meets a float32 sparse matrix with autocast off."""
import torch
from torch import nn

CHECK = "half-outside-autocast"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    fc, adjacency = nn.Linear(4, 4), torch.eye(5).to_sparse()
    def run(x):
        h = fc(x)
        with torch.autocast("cpu", enabled=False):  # culprit
            return torch.sparse.mm(adjacency, h.float() if fixed else h)  # culprit
    return run, (torch.randn(5, 4),)
