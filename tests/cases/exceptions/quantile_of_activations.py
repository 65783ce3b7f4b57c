"""`quantile` has no kernel for bfloat16."""
import torch
from torch import nn

CHECK = "no-half-kernel"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="no_grad", rules="cuda")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(4, 8)
    def run(x):
        q = fc(x).view(-1, 4, 2)
        return torch.quantile(q.float() if fixed else q, 0.9)  # culprit
    return run, (torch.randn(5, 4),)
