"""Indices up to 1,900 are packed into one tensor with bfloat16 scores."""
import torch
from torch import nn

CHECK = "positions-in-half"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc, table = nn.Linear(4, 1), torch.randn(2000, 3)
    def run(x, ids):
        score = fc(x).float() if fixed else fc(x)
        packed = torch.cat([score, ids[:, None].to(score.dtype)], -1)  # culprit
        return table[packed[:, 1].long()]
    return run, (torch.randn(20, 4), torch.randint(1900, (20,)))
