"""The batch holds a NaN."""
import math
import torch
from torch import nn

CHECK = "nonfinite-input"
SETTINGS = dict(dtype="bfloat16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    fc, x = nn.Linear(4, 2), torch.randn(5, 4)
    x[2, 1] = 0 if fixed else math.nan
    def run(x):
        return fc(x).pow(2).mean()  # culprit
    return run, (x,)
