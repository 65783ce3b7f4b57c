"""`1 + 1e-6 - p` is zero in bfloat16 where `p` saturates."""
import torch
from torch import nn

CHECK = "eps-lost"
SETTINGS = dict(dtype="bfloat16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(8, 1)
    def run(x):
        p = (fc(x).float() if fixed else fc(x)).sigmoid()  # culprit
        return -torch.log(1 + 1e-6 - p).mean()  # culprit
    return run, (torch.randn(30, 8) * 8,)
