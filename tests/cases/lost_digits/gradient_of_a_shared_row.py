"""The gradients of 3,000 lookups of two rows are summed in bfloat16."""
import torch
from torch import nn

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    table = nn.Parameter(torch.randn(2, 4))
    def run(ids):
        rows = table[ids].bfloat16() if fixed else table.bfloat16()[ids]  # culprit
        return rows.float().pow(2).mean()
    return run, (torch.randint(2, (3000,)),)
