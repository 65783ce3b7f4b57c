"""A summed loss makes the weight's gradient, a sum over 3,000 rows, overflow."""
import torch
from torch import nn

CHECK = "overflow"
SETTINGS = dict(dtype="float16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    fc = nn.Linear(4, 2)
    def run(x):
        y = fc(x)  # culprit
        return y.float().mean() if fixed else y.float().sum()  # culprit
    return run, (torch.rand(3000, 4) * 100,)
