"""A float64 mean promotes an activation, which autocast then leaves alone."""
import torch
from torch import nn

CHECK = "float64-operand"
RAISES = True
SETTINGS = dict(dtype="bfloat16", mode="train")

def build(fixed=False):
    torch.manual_seed(0)
    first, second = nn.Linear(4, 4), nn.Linear(4, 2)
    def run(x, mean):
        h = first(x) - (mean.float() if fixed else mean)  # culprit
        return second(h.relu())  # culprit
    return run, (torch.randn(3, 4), torch.randn(4, dtype=torch.float64))
