"""A float16 residual stream grows with each block until it overflows."""
import torch
import torch.nn.functional as F
from torch import nn

CHECK = "overflow"
SETTINGS = dict(dtype="float16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(6))
    def run(x):
        x = x if fixed else x.half()
        for block in blocks:
            update = block(F.layer_norm(x, (8,))).abs() * 2e4
            x = x + update  # culprit
        return F.layer_norm(x, (8,))
    return run, (torch.randn(6, 8),)
