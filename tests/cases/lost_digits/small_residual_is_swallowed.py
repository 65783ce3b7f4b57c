"""A small update is added to a large bfloat16 value, which is then subtracted."""
import torch
from torch import nn

CHECK = "ruinous-rounding"
SETTINGS = dict(dtype="bfloat16", mode="no_grad")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(4, 4)
    def run(x):
        start = x if fixed else x.bfloat16()  # culprit
        moved = start + 0.01 * fc(x / 100)  # culprit
        return moved.float() - start.float()
    return run, (torch.randn(6, 4) * 100,)
